"""Other people's datasets, stopped in the first and in a later epoch."""

import logging
import random
import re
from functools import partial
from itertools import islice

import datasets
import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.data.shuffle import matches_installed
from tests.data.libraries import sources
from tests.data.libraries.sources import SOURCES
from tests.data.parts import seed_all

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")

EPOCHS = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sources.write(made := tmp_path_factory.mktemp("sources"))
    return made


def plain(batch):
    if hasattr(batch, "items"):
        return {key: plain(value) for key, value in batch.items()}
    return list(map(plain, batch)) if isinstance(batch, list | tuple) else torch.as_tensor(batch).tolist()


def events(loader):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        if isinstance(getattr(loader, "dataset", None), datasets.IterableDataset):
            loader.dataset.set_epoch(epoch)
        for batch in loader:
            yield plain(batch), torch.rand(()).item()
        yield "end"


def stop_and_resume(root, make, *, is_quick=False, saving=None, view=list, **options):
    """For several stops: what the restore listed as inexact, and whether the rest is that of the bare loader."""
    seed_all(0)
    wanted = list(events(make()))
    end = wanted.index("end")
    stops = [end * 2 // 3, end + 1 + end // 2] + ([] if is_quick else [1, end, end + 1])
    seed_all(0)
    loader = tk.resumable(make(), **(options if saving is None else saving))
    with tk.Checkpointer(root, {"data": loader}) as ckpt:
        for step, event in enumerate(events(loader), 1):
            assert event == wanted[step - 1]
            if step in stops:
                ckpt.save(step)
    assert step == len(wanted)
    results = set()
    for step in stops:
        seed_all(step)
        loader = tk.resumable(make(), **options)
        with tk.Checkpointer(root, {"data": loader}) as ckpt:
            results.add((*ckpt.restore(step).inexact, view(events(loader)) == view(wanted[step:])))
    return results


def samples_read_again(caplog):
    return [int(count) for count in re.findall(r"Read (\d+) samples again .* in \d+\.\d s", caplog.text)]


EXACT = {(True,)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_resumes_exactly(root, folder, name, workers):
    assert stop_and_resume(root, partial(SOURCES[name], folder, num_workers=workers), is_quick=workers) == EXACT


@pytest.mark.parametrize("name", ["shuffled", "seeded masking"])
def test_persistent_workers_resume_exactly(root, folder, name):
    make = partial(SOURCES[name], folder, num_workers=2, persistent_workers=True)
    assert stop_and_resume(root, make) == EXACT


@pytest.mark.parametrize("workers", [0, 2])
def test_litdatas_loader_is_told_to_be_inexact_has_the_right_samples_and_is_exact_with_replay(root, folder, workers):
    def samples(log):
        return [event[0] for event in log]

    make = partial(sources.lit_loader, folder, num_workers=workers)
    with pytest.warns(tk.CheckpointWarning, match="replay=True"):
        assert stop_and_resume(root / "own", make, view=samples) == {("data", True), (True,)}
    assert stop_and_resume(root / "replay", make, is_quick=workers, replay=True) == EXACT


def test_a_shuffle_of_webdataset_with_no_seed_is_told(folder):
    loader = tk.resumable(DataLoader(sources.shards(folder, shardshuffle=False).shuffle(10), None))
    assert "use detshuffle" in loader.review(loader.state_dict())


def deep_in_a_stream(**options):
    rows = datasets.Dataset.from_dict({"n": range(20_000)}).to_iterable_dataset(num_shards=2)
    return tk.resumable(DataLoader(rows.shuffle(seed=0, buffer_size=100), 500), **options)


@pytest.mark.parametrize(
    ("saving", "restoring", "read"),
    [(False, False, 500), (True, True, 15_000), (False, True, 15_000), (True, False, 15_000)],
)
def test_a_deep_resume_reads_one_batch_again_unless_it_replays_and_the_log_tells(caplog, saving, restoring, read):
    assert matches_installed()
    old, new = deep_in_a_stream(replay=saving), deep_in_a_stream(replay=restoring)
    batches = iter(old)
    list(islice(batches, 30))
    new.load_state_dict(old.state_dict())

    with caplog.at_level(logging.INFO, "tensorkeep"):
        assert plain(list(new)) == plain(list(batches))

    assert samples_read_again(caplog) == [read]


def test_the_rows_that_a_deep_resume_reads_from_the_source_do_not_grow_with_the_depth():
    read = []

    def make():
        rows = datasets.Dataset.from_dict({"n": range(20_000)}).to_iterable_dataset(num_shards=2)
        counted = rows.map(lambda row: read.append(row["n"]) or row)
        return tk.resumable(DataLoader(counted.shuffle(seed=0, buffer_size=100, max_buffer_input_shards=1), 50))

    old, new = make(), make()
    batches = iter(old)
    list(islice(batches, 300))
    new.load_state_dict(old.state_dict())
    wanted = plain(next(batches))
    read.clear()

    assert plain(next(iter(new))) == wanted
    assert 100 < len(read) < 2_500


def test_another_shuffle_than_the_known_one_is_replayed(root, folder, monkeypatch, caplog):
    monkeypatch.setattr("tensorkeep.data.streams.matches_installed", lambda: False)
    with caplog.at_level(logging.INFO, "tensorkeep"):
        assert stop_and_resume(root, partial(SOURCES["shuffled"], folder), is_quick=True) == EXACT
    assert samples_read_again(caplog) == [160, 112]


@pytest.mark.parametrize("replay", [False, True])
def test_a_stream_with_another_seed_is_told(replay):
    old, new = (
        tk.resumable(DataLoader(sources.stream().shuffle(seed=seed, buffer_size=10), 8), replay=replay)
        for seed in (1, 2)
    )
    list(islice(old, 1))
    new.load_state_dict(old.state_dict())
    with pytest.warns(tk.CheckpointWarning, match="other samples than in the saved run"):
        next(iter(new))


def test_a_generator_whose_draws_cannot_be_made_again_is_told():
    def walk():
        place = 0
        while True:
            yield {"n": (place := place + random.random())}

    old, new = (tk.resumable(DataLoader(datasets.IterableDataset.from_generator(walk), 4)) for _ in range(2))
    for _ in islice(old, 3):
        random.random()
    new.load_state_dict(old.state_dict())
    with pytest.warns(tk.CheckpointWarning, match="other samples than in the saved run"):
        next(iter(new))
