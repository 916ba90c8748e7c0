"""A long life and a large root: nothing may pile up, and a save may not grow slow."""

import itertools
import operator
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import tensorkeep as tk
from torture.harness.contenders import Contender, Setup, Tensorkeep
from torture.harness.processes import Ranks, spread
from torture.harness.rows import Outcome, Plan, Row, Trial
from torture.harness.state import State
from torture.vitals import Usage

_SAVES, _CHECKPOINTS = 2000, 10_000
# The saves at a full root, and those that are timed.
_SAVES_WHEN_FULL, _TIMED = 500, 50
_STRETCHES = 10
# For the median stretch, so that memory which is taken once does not count.
_MOST_GROWTH = 1 << 17
_MOST_SLOWDOWN = 2


class Saving:
    """Lives in the process. `prepare(step)` changes the state, and returns the call that saves it."""

    def __init__(self, prepare: Callable[[int], Callable[[], object]], step: int = 0) -> None:
        self._prepare, self._step = prepare, step

    def save(self, count: int) -> float:
        """The seconds that the last one has taken until it was acknowledged."""
        for _ in range(count):
            self._step += 1
            save, started = self._prepare(self._step), time.perf_counter()
            save()
        return time.perf_counter() - started

    def usage(self) -> Usage:
        return Usage.now()


def _training(contender: Contender, folder: Path, rank: int) -> Saving:
    run = contender(folder, state := State(), Setup())

    def prepare(step: int) -> Callable[[], object]:
        state.set(step)
        return partial(run.save, step)

    return Saving(prepare)


def _small(root: Path, keep: int | None, rank: int) -> Saving:
    """With next to no bytes to write, whatever depends on the size of the root shows."""
    checkpointer = tk.Checkpointer(root, {"step": (number := torch.zeros(()))}, keep=keep)
    restored = checkpointer.restore()
    assert restored.step == number.item(), f"step {restored.step} is restored with the value of {number.item()}"

    def prepare(step: int) -> Callable[[], object]:
        number.fill_(step)
        return lambda: checkpointer.save(step).result()

    return Saving(prepare, restored.step)


def _save(process: Ranks, count: int) -> None:
    """A few at a time, so that many saves on a slow disk are not taken for a hang."""
    for first in range(0, count, 50):
        process.call("save", min(50, count - first))


def _endure(
    plan: Plan,
    fault: str,
    name: str,
    saves: int,
    old: Ranks,
    make_new: Callable[[int], Saving],
    *,
    is_time_promised: bool = True,
) -> Row:
    usages = []
    for _ in range(_STRETCHES):
        _save(old, plan.count(saves // _STRETCHES))
        usages += old.call("usage")
    growth = statistics.median(after.memory - before.memory for before, after in itertools.pairwise(usages))
    leaks = usages[-1].leaks_since(usages[0])
    if growth > _MOST_GROWTH:
        leaks.append(f"{growth / 1e3:,.0f} kB more memory with each tenth of the saves")
    trial = Trial(Outcome.LEAK, ", ".join(leaks)) if leaks else Trial(Outcome.RIGHT)
    note = f"memory {(usages[-1].memory - usages[0].memory) / 1e6:+.1f} MB"
    if plan.scale == 1:
        # In turns with the first saves of a new process in a new root, so that a noisy disk slows both alike.
        with Ranks(1, make_new) as new:
            pairs = [old.call("save", 1) + new.call("save", 1) for _ in range(_TIMED)]
        late, first = map(statistics.median, zip(*pairs, strict=True))
        timing = f"a save takes {late * 1e3:.1f} ms, {late / first:.2f}x the first ones"
        note += f"; {timing}" if is_time_promised else f"; {timing}, which is a stated limit and not judged"
        if is_time_promised and late > _MOST_SLOWDOWN * first and not leaks:
            trial = Trial(Outcome.SLOW, timing)
    return Row.of(fault, name, [trial], note)


def _long_life(plan: Plan, contender: Contender) -> list[Row]:
    folder, saves = plan.scratch / contender.name, plan.count(_SAVES // _STRETCHES) * _STRETCHES
    with Ranks(1, partial(_training, contender, folder / "old")) as old:
        make_new = partial(_training, contender, folder / "new")
        return [_endure(plan, f"{saves:,} saves in one process", contender.name, _SAVES, old, make_new)]


def _large_root(plan: Plan) -> list[Row]:
    """Real saves fill it. Other processes resume from it: one that prunes with each save, and one that does not."""
    root, count, rows = plan.scratch / "large", plan.count(_CHECKPOINTS), []
    with Ranks(1, partial(_small, root, None)) as filler:
        _save(filler, count)
    assert len(tk.checkpoints(root)) == count, "the root is not full"
    for keep in (count, None):
        with Ranks(1, partial(_small, root, keep)) as old, plan.folder() as empty:
            fault = f"a root with {count:,} checkpoints, `keep={keep}`"
            make_new = partial(_small, empty, keep and 1)
            # Before it prunes, a save must see that all of those which `keep` counts are still there.
            rows.append(
                _endure(plan, fault, Tensorkeep.name, _SAVES_WHEN_FULL, old, make_new, is_time_promised=not keep)
            )
    return rows


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    """The large root is tensorkeep's alone: what a peer's save does with older checkpoints is its caller's code."""
    large = [partial(_large_root, plan)] if Tensorkeep in contenders else []
    found = spread(operator.call, [*large, *(partial(_long_life, plan, contender) for contender in contenders)])
    return [row for rows in found for row in rows]
