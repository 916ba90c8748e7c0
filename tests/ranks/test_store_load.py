"""What many ranks ask of the rendezvous store and of storage. The ranks are threads, and the stores are real."""

import threading
import time
from collections import Counter

import pytest
import torch
from torch import nn

import tensorkeep as tk
from benchmarks import indexes
from benchmarks.harness import ranks
from benchmarks.rendezvous import LightClient
from tensorkeep.engine.write import job as jobs
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.format.manifest import Label
from tensorkeep.ranks import exchange
from tensorkeep.session import pacing
from tensorkeep.session.destinations import Folder
from tensorkeep.session.schedule import cadence
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.storage.local import LocalStore
from tests.training import flip

SIZE = 20


def rows(group):
    return {"w": tk.Sharded(torch.full((1, 4), float(group.rank)), (group.size, 4), (group.rank, 0))}


@pytest.fixture
def server():
    return ranks.serve(ranks.listen())


@pytest.fixture
def job(server):
    return ranks.Job(server.port, SIZE, timeout=120)


def test_a_save_takes_a_rank_the_same_few_requests_however_late_another_is(job, server, tmp_path, monkeypatch):
    sessions = [Session(SaveOptions(), lambda group=group: group) for group in job.ranks]

    def save(step, delay=0):
        def work(group):
            time.sleep(delay * (group.rank == 7))
            # Buffers and values that differ by rank, and two stages with other keys.
            state = {"mean": torch.full((2,), step + group.rank), f"stage{group.rank % 2}": [step, group.rank]}
            sessions[group.rank].save(state, Folder(place_at(tmp_path / str(step))), Label, blocking=True)

        job.run(work)
        return [len(made) for made in job.requests[1:]]

    save(1)
    prompt, keys = save(2), server.num_keys()
    monkeypatch.setattr(exchange, "WARN_AFTER", 0.5)
    with pytest.warns(match="Still waiting for .*rank 7"):
        late = save(3, delay=1.5)
    # The last to come to a round wakes the leader, and some ranks look up who is late.
    assert max(sum(prompt), sum(late)) <= 18 * len(late)
    assert min(prompt) == min(late) == 17
    assert server.num_keys() <= keys + 1
    assert tk.load(tmp_path / "3", only="stage*") == {"stage0": [3, 0], "stage1": [3, 1]}

    clients = [LightClient(group) for group in job.ranks]
    for _ in range(2):
        job.run(lambda group: clients[group.rank].save())
    assert min(len(made) for made in job.requests) == 17


def test_more_ranks_exchange_their_flags_less_often(job, monkeypatch):
    monkeypatch.setattr(pacing, "_PERIOD", 1e6)

    def idle(group):
        pacer = pacing.Pacer(cadence("1h"), group, lambda: (None, False))
        assert not any(pacer.poll(step).is_due for step in range(400))
        pacer.close()

    def exchanges(full_rate):
        monkeypatch.setattr(pacing, "_FULL_RATE_RANKS", full_rate)
        job.run(idle)
        return job.requests[1].count("add") / 2

    assert exchanges(SIZE) >= 400 / 32
    assert exchanges(SIZE / 10) <= 5


def test_ranks_that_are_not_sent_the_seals_read_their_checkpoint(job, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_MOST_SEALS", SIZE - 1)

    def save(group):
        session = Session(SaveOptions(), lambda: group)
        return session.save(rows(group), Folder(place_at(tmp_path)), Label, blocking=True).result()

    readers = job.run(save)
    assert not readers[3].manifest.indexes
    assert readers[3].load("w")[:, 0].tolist() == list(range(SIZE))
    tk.save({"w": 0}, tmp_path)
    with pytest.raises(tk.CorruptError, match="replaced"):
        readers[4].load("w")


@pytest.fixture
def gets(monkeypatch):
    """How often each index is read, and the most reads that were under way at once."""
    counts, running, get = Counter(), set(), LocalStore.get

    def slow_get(store, name, limit):
        if name.endswith(".index"):
            running.add(threading.current_thread())
            counts.update([int(name.removesuffix(".index").split("-")[1])])
            time.sleep(0.05)
            counts["at once"] = max(counts["at once"], len(running))
            running.discard(threading.current_thread())
        return get(store, name, limit)

    monkeypatch.setattr(LocalStore, "get", slow_get)
    return counts


def trained(group, steps=1):
    model = nn.ParameterList(torch.full((4,), float(n * steps)) for n in range(group.size))
    optim = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        sum(parameter.sum() for parameter in model).backward()
        optim.step()
    return {"model": model, "optim": optim}


def test_each_index_is_read_once_though_every_rank_needs_them_all(job, server, tmp_path, gets):
    indexes.save(job, trained, tmp_path)
    assert len({file.name.split("-")[1] for file in tmp_path.glob("*.safetensors")}) == SIZE
    gets.clear()
    keys = server.num_keys()
    states = indexes.restore(job, lambda group: trained(group, steps=0), tmp_path)
    # Rank 0's has the catalog.
    assert [gets[rank] for rank in range(SIZE)] == [SIZE] + [1] * (SIZE - 1)
    assert max(made.count("multi_get") / 2 for made in job.requests) <= 6
    assert server.num_keys() <= keys + 1
    expected = trained(job.ranks[0])
    for state in states:
        torch.testing.assert_close(state["model"].state_dict(), expected["model"].state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(state["optim"].state_dict()["state"], expected["optim"].state_dict()["state"])


@pytest.mark.parametrize("pattern", ["*-7.index", "*-7-0.safetensors"])
def test_damage_that_one_rank_finds_for_all_fails_only_a_restore_that_needs_the_file(server, job, tmp_path, pattern):
    indexes.save(job, rows, tmp_path)
    file = next(tmp_path.glob(pattern))
    flip(file) if "index" in pattern else file.write_bytes(file.read_bytes().replace(b"shape", b"shapE"))
    fewer = ranks.Job(server.port, 2)

    def first(count):
        return lambda _: {"w": tk.Sharded(torch.empty(count, 4), (SIZE, 4), (0, 0))}

    assert indexes.restore(fewer, first(7), tmp_path)[1]["w"].tensor[:, 0].tolist() == list(range(7))
    with pytest.raises(tk.CorruptError, match=file.name):
        indexes.restore(fewer, first(8), tmp_path)


@pytest.mark.parametrize("state_of", [rows, indexes.copies, lambda group: {"at": {f"dp_rank_{group.rank}": 1}}])
def test_one_process_reads_many_indexes_side_by_side(job, tmp_path, gets, state_of):
    indexes.save(job, state_of, tmp_path)
    gets.clear()
    tk.load(tmp_path)
    assert [gets[rank] for rank in range(SIZE)] == [1] * SIZE
    assert gets["at once"] >= 4


def test_a_lookup_reads_only_its_own_index(job, tmp_path, gets):
    indexes.save(job, indexes.copies, tmp_path)
    gets.clear()
    assert tk.open(tmp_path)["w9"].tolist() == [9] * 4
    assert len(gets.keys() - {"at once"}) == 2
