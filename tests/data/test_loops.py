"""The loops that people write, stopped at every step. Each is a generator that yields wherever it may be saved."""

import itertools
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.data.parts import LOADERS, WORKERS, Noisy, seed_all

EPOCHS = 3


def epochs(count):
    while count["epoch"] < EPOCHS:
        yield count["epoch"]


def end_epoch(count):
    count["epoch"], count["step"] = count["epoch"] + 1, 0
    return ()


def forever(loader):
    while True:
        yield from loader


def zipped(first, second, count):
    for _ in epochs(count):
        yield from zip(first, second, strict=False)
        yield end_epoch(count)


def zipped_by_epoch(first, second, count):
    for _ in range(max(first.epoch, second.epoch) if hasattr(first, "epoch") else 0, EPOCHS):
        yield from zip(first, second, strict=False)
        yield ()


def zipped_with_endless(first, second, count):
    others = forever(second)
    for _ in epochs(count):
        yield from zip(first, others, strict=False)
        yield end_epoch(count)


def by_next(first, _, count):
    for _ in epochs(count):
        batches = iter(first)
        while count["step"] < len(first):
            count["step"] += 1
            yield (next(batches),)
        yield end_epoch(count)


def by_guarded_next(first, _, count):
    batches = iter(first)
    while count["step"] < 10:
        count["step"] += 1
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(first)
            batch = next(batches)
        yield (batch,)


def by_next_with_default(first, _, count):
    for _ in epochs(count):
        batches = iter(first)
        while (batch := next(batches, None)) is not None:
            yield (batch,)
        yield end_epoch(count)


def sliced(first, _, count):
    for _ in epochs(count):
        for batch in itertools.islice(first, 3 - count["step"]):
            count["step"] += 1
            yield (batch,)
        yield end_epoch(count)


def broken_off(first, _, count):
    for _ in epochs(count):
        for batch in first:
            count["step"] += 1
            if count["step"] == 3:
                break
            yield (batch,)
        yield (batch, *end_epoch(count))


def endless(first, second, count):
    for batches in zip(forever(first), forever(second), strict=False):
        if count["step"] == 10:
            return
        count["step"] += 1
        yield batches


def one_after_another(first, second, count):
    for _ in epochs(count):
        for loader in (first, second)[count["step"] :]:
            yield from zip(loader)
            count["step"] += 1
        yield end_epoch(count)


def one_inside_another(first, second, count):
    for _ in epochs(count):
        for batch in first:
            yield (batch, *second)
        yield end_epoch(count)


def with_new_weights(first, _, count):
    for _ in epochs(count):
        for batch in first:
            first.sampler.weights[batch[:, 0].long()] *= 0.1
            yield (batch,)
        yield end_epoch(count)


def with_new_attributes(first, _, count):
    for _ in epochs(count):
        for batch in first:
            first.dataset.passes += 2
            first.dataset.mood = getattr(first.dataset, "mood", 0) + 1
            yield (batch, torch.tensor(first.dataset.mood))
        yield end_epoch(count)


class LateCollate:
    """Makes its generator for the first batch."""

    def __call__(self, samples):
        if not hasattr(self, "generator"):
            self.generator = torch.Generator().manual_seed(7)
        return torch.stack(samples) + torch.rand((), generator=self.generator)


OTHERS = {
    "short": lambda **w: DataLoader(Noisy(7), 3, shuffle=True, **w),
    "late": lambda **w: DataLoader(Noisy(), 3, shuffle=True, collate_fn=LateCollate(), **w),
    "late iterable": lambda **w: DataLoader(LOADERS["iterable"]().dataset, 3, collate_fn=LateCollate(), **w),
}


def start(loop, names, workers, seed, wrap):
    seed_all(seed)
    first, second = (wrap((LOADERS | OTHERS)[name](**WORKERS[workers])) for name in (names[0], names[-1]))
    state = {"first": first, "second": second, "count": {"epoch": 0, "step": 0}}
    log = (([batch.tolist() for batch in event], torch.rand(()).item()) for event in loop(*state.values()))
    return state, log


CASES = [
    *((zipped, names, "none", None) for names in ("shuffle", "shuffle, short", "short, shuffle", "iterable, marked")),
    (zipped, "shuffle", "persistent", None),
    (zipped_by_epoch, "shuffle", "none", None),
    (zipped_with_endless, "shuffle, short", "none", None),
    *((loop, "shuffle", "none", None) for loop in (by_next, by_guarded_next, by_next_with_default)),
    (by_guarded_next, "iterable", "none", None),
    *((loop, name, "none", "restart") for loop in (sliced, broken_off) for name in ("shuffle", "iterable")),
    (by_next, "shuffle", "none", "restart"),
    (broken_off, "lazy", "persistent", "restart"),
    (endless, "shuffle, short", "none", None),
    (one_after_another, "shuffle, iterable", "none", None),
    (one_inside_another, "shuffle, short", "none", None),
    (with_new_weights, "weighted", "none", None),
    (with_new_attributes, "iterable", "none", None),
    *((by_next_with_default, name, "none", None) for name in ("late", "late iterable")),
    (by_next_with_default, "late", "persistent", None),
]


@pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")
@pytest.mark.parametrize(("loop", "names", "workers", "after_break"), CASES)
def test_a_loop_resumed_at_any_step_is_that_of_the_bare_loaders(root, loop, names, workers, after_break):
    def run(seed, wrap=lambda loader: tk.resumable(loader, after_break=after_break)):
        return start(loop, names.split(", "), workers, seed, wrap)

    wanted = list(run(0, lambda loader: loader)[1])
    state, log = run(0)
    with tk.Checkpointer(root, state) as ckpt:
        for step, event in enumerate(log, 1):
            assert event == wanted[step - 1]
            ckpt.save(step)
    assert step == len(wanted) > 8

    for step in range(1, len(wanted), 1 if workers == "none" else 5):
        state, log = run(step)
        with tk.Checkpointer(root, state) as ckpt:
            assert ckpt.restore(step).inexact == []
        assert list(log) == wanted[step:], f"resumed at {step}"


def numbers(saved=None, **options):
    loader = tk.resumable(DataLoader(range(4), None), **options)
    if saved:
        loader.load_state_dict(saved.state_dict())
    return loader


def three(loader):
    return list(itertools.islice(loader, 3))


def test_with_nothing_to_go_by_a_pass_that_was_left_goes_on_and_a_habit_of_leaving_warns():
    old = numbers()
    three(old)
    new = numbers(old)

    assert three(new) == [3]
    with pytest.warns(tk.CheckpointWarning, match='after_break="restart"'):
        three(new), three(new)
    assert three(numbers(old, after_break="restart")) == [0, 1, 2]


@pytest.mark.filterwarnings("error")
def test_a_run_that_has_left_its_passes_before_gets_a_new_one_unless_it_says_otherwise():
    old = numbers()
    three(old), three(old)

    assert three(numbers(old)) == [0, 1, 2]
    assert three(numbers(old, after_break="continue")) == [3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("passes", [0, 1])
def test_a_run_that_left_its_loop_only_to_stop_goes_on_in_silence(passes):
    old = numbers()
    for _ in range(passes):
        list(old)
    three(old)
    new = numbers(old)

    assert (list(new), list(new), new.epoch) == ([3], [0, 1, 2, 3], passes + 2)


def test_with_restart_a_pass_that_was_left_counts_as_an_epoch():
    old = numbers(after_break="restart")
    three(old), three(old)

    assert (old.epoch, numbers(old, after_break="restart").epoch) == (2, 2)


def test_cycle_warns_after_a_restore_and_the_generator_that_it_names_is_exact():
    old = numbers()
    batches = itertools.cycle(old)
    assert three(batches) == [0, 1, 2]

    with pytest.warns(tk.CheckpointWarning, match="yield from loader"):
        next(itertools.cycle(numbers(old)))
    with warnings.catch_warnings(action="error"):
        assert list(itertools.islice(forever(numbers(old)), 4)) == [3, 0, 1, 2]


def test_other_values_of_the_options_are_refused():
    with pytest.raises(ValueError, match="not 'stop'"):
        numbers(after_break="stop")
