"""A resume into a loader that cuts up the pass in another way."""

import multiprocessing
from itertools import islice

import pytest
from torch.utils.data import DataLoader, Sampler

import tensorkeep as tk
from tests.data.parts import (
    SIZE,
    Flow,
    Marked,
    Noisy,
    Reshuffling,
    augmented,
    bits,
    indices_in,
    seed_all,
)


def moved(root, old, new, reason):
    """`new`, restored from `old` with a warning that gives `reason`."""
    tk.save({"data": old}, root / "ckpt")
    with pytest.warns(UserWarning, match=reason):
        assert tk.restore({"data": new}, root / "ckpt").inexact == ["data"]
    return new


MAKERS = {
    "shuffle": lambda size, workers: DataLoader(Noisy(), size, shuffle=True, num_workers=workers),
    "sampler": lambda size, workers: DataLoader(Noisy(), size, sampler=Reshuffling(), num_workers=workers),
    "iterable": lambda size, workers: DataLoader(Flow(), size, num_workers=workers),
    "marked": lambda size, workers: DataLoader(Marked(), size, num_workers=workers),
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize(
    ("layouts", "reason"),
    [
        ([(2, 0), (3, 0), (1, 0)], "batch_size was"),
        ([(3, 2), (2, 2), (None, 2)], "batch_size was"),
        ([(2, 2), (2, 0), (2, 2)], "num_workers was"),
        ([(2, 0), (3, 2), (2, 0)], "batch_size was . and is .; num_workers was"),
    ],
)
def test_another_batch_size_or_worker_count_loses_and_repeats_no_sample(tmp_path, name, layouts, reason):
    seed_all(0)
    first, second, third = (tk.resumable(MAKERS[name](*layout)) for layout in layouts)

    seen = indices_in(islice(first, 2))
    seen += indices_in(islice(moved(tmp_path, first, second, reason), 1))
    seen += indices_in(moved(tmp_path, second, third, reason))

    assert sorted(seen) == sorted(indices_in(third)) == list(range(SIZE))
    assert third.epoch == 2


def test_batches_have_the_new_size_at_once(tmp_path):
    old, new = (tk.resumable(DataLoader(range(12), size, drop_last=True)) for size in (2, 3))
    next(iter(old))

    batches = moved(tmp_path, old, new, "batch_size was 2 and is 3")

    assert [batch.tolist() for batch in batches] == [[2, 3, 4], [5, 6, 7], [8, 9, 10]]


class Runs(Sampler):
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def __iter__(self):
        return (list(range(SIZE))[i : i + self.batch_size] for i in range(0, SIZE, self.batch_size))


def test_a_batch_sampler_of_another_size_is_entered_in_the_middle_of_a_batch(tmp_path):
    old, new = (tk.resumable(DataLoader(range(SIZE), batch_sampler=Runs(size))) for size in (5, 4))
    next(iter(old))

    assert [batch.tolist() for batch in moved(tmp_path, old, new, "batch_size")] == [[5, 6, 7], [8, 9, 10]]


def test_new_workers_do_not_repeat_the_augmentation_of_the_old(tmp_path):
    old, new = (tk.resumable(DataLoader(Noisy(), num_workers=workers)) for workers in (2, 1))
    batches = list(islice(old, 4))

    batches += moved(tmp_path, old, new, "num_workers was 2 and is 1")

    assert len(set(bits(batch[:, 1:] for batch in batches))) == SIZE


class HeldUp(Noisy):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def __getitem__(self, index):
        if index == 0:
            self.gate.wait(60)
        return augmented(index)


def test_batches_that_came_out_of_turn_are_not_repeated(tmp_path):
    gate = multiprocessing.Event()
    old, new = (tk.resumable(DataLoader(HeldUp(gate), num_workers=2, in_order=False)) for _ in "12")
    batches = iter(old)
    seen = indices_in(islice(batches, 3))
    assert 0 not in seen
    gate.set()

    seen += indices_in(moved(tmp_path, old, new, "in_order=False"))

    assert sorted(seen) == list(range(SIZE))


@pytest.mark.parametrize(
    ("dataset", "message"), [(range(12), "11 samples, and this one has 12"), (Flow(), "map-style data")]
)
def test_another_dataset_is_an_error_that_names_skip_and_changes_nothing(tmp_path, dataset, message):
    old, new = tk.resumable(DataLoader(range(SIZE))), tk.resumable(DataLoader(dataset))
    list(old)
    tk.save({"data": old, "other": 1}, tmp_path / "ckpt")
    state = {"other": 0, "data": new}

    with pytest.raises(tk.MismatchError, match=f"(?s){message}.*skip"):
        tk.restore(state, tmp_path / "ckpt")

    assert (state["other"], new.epoch) == (0, 0)
    tk.restore(state, tmp_path / "ckpt", skip="data")
    assert (state["other"], new.epoch) == (1, 0)
