"""A fork while a save is in flight. The peers' saves block, so there is no such moment for them."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

import tensorkeep as tk
from torture import vitals
from torture.harness.contenders import Contender, Tensorkeep
from torture.harness.rows import Outcome, Plan, Row
from torture.harness.state import State
from torture.patient import Finding, Missed, Training, describe, treat

_TRIALS = 100
_AIMS = 8


@contextmanager
def _loader(training: Training, state: State, checkpointer: tk.Checkpointer) -> Iterator[None]:
    numbers = torch.arange(16)
    batches = iter(DataLoader(TensorDataset(numbers), 4, num_workers=2, multiprocessing_context="fork"))
    yield
    if not torch.equal(torch.cat([batch for (batch,) in batches]), numbers):
        raise Finding(Outcome.WRONG, "the loader's batches are wrong")


@contextmanager
def _child(work: Callable[..., None], *arguments: object) -> Iterator[None]:
    """A bare fork, which does `work` at once, and stays until the parent is through."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        try:
            work(*arguments)
            theirs.send(None)
        except BaseException as error:
            theirs.send(describe(error))
        finally:
            ours.close()
            theirs.poll(None)
            os._exit(0)
    theirs.close()
    with ours:
        yield
        failure = ours.recv()
    os.waitpid(pid, 0)
    if failure:
        raise Finding(Outcome.STUCK, f"in the child, {failure}")


def _idle(training: Training, state: State, checkpointer: tk.Checkpointer) -> None:
    pass


def _go_own_way(training: Training, state: State, checkpointer: tk.Checkpointer) -> None:
    """Nothing here may wait for a thread that only the parent has, or touch the parent's save."""
    state.optimizer.step()
    checkpointer.close()
    tk.save(state.entries(), training.folder / "child")
    tk.restore((restored := State()).entries(), training.folder / "child")
    assert restored.step() == training.step, "its own checkpoint has wrong bits"


_CHILDREN: dict[str, Callable[[Training, State, tk.Checkpointer], AbstractContextManager[None]]] = {
    "a loader's workers": _loader,
    "a child that idles": partial(_child, _idle),
    "a child that steps, closes, and saves elsewhere": partial(_child, _go_own_way),
}


@dataclass(frozen=True)
class Fork:
    child: str
    # When it comes, as a share of the time that a save is in flight.
    moment: float

    def __call__(self, training: Training) -> None:
        state = State()
        with tk.Checkpointer(training.root, state.entries(), keep=1) as checkpointer:
            checkpointer.restore()
            saving, started = checkpointer.save(training.advance(state)), time.perf_counter()
            saving.result()
            delay = (time.perf_counter() - started) * self.moment
            for _ in range(_AIMS):
                saving = checkpointer.save(training.advance(state))
                time.sleep(delay)
                if not saving.done():
                    break
                delay /= 2
            else:
                raise Missed
            with _CHILDREN[self.child](training, state, checkpointer):
                checkpointer.close()
                training.acknowledged = training.step
                if vitals.is_locked(training.root):
                    raise Finding(Outcome.LEAK, "the child keeps the root locked")


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    if Tensorkeep not in contenders:
        return []
    children, count = list(_CHILDREN), max(plan.count(_TRIALS), len(_CHILDREN))
    forks = [Fork(children[number % len(children)], plan.random("fork", number).random()) for number in range(count)]
    return [Row.of("fork while a save is in flight", Tensorkeep.name, treat(plan, Tensorkeep, forks))]
