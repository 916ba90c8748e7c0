"""A training job on real ranks, driven from outside, and the verdict on what a restart restores."""

import gc
import itertools
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from torture.harness.contenders import Contender, Run, Setup
from torture.harness.interpreters import ForkedModule
from torture.harness.processes import Died, Hung, Raised, Ranks
from torture.harness.rows import Outcome, Trial
from torture.harness.state import State
from torture.harness.tap import Tap


class Board:
    """What the ranks have been told, by rank, in memory that outlasts them."""

    def __init__(self, ranks: int) -> None:
        cells = memoryview(mmap.mmap(-1, 3 * ranks * 8)).cast("q")
        # The last step whose save has begun, has been acknowledged, and was followed by a `close` that returned.
        self.begun, self.acknowledged, self.closed = (cells[at * ranks : (at + 1) * ranks] for at in range(3))


class Trainer:
    """One rank. A `Job` calls its methods by name."""

    _state: State
    _run: Run

    def __init__(self, rank: int, contender: Contender, setup: Setup, board: Board, tap: Tap | None) -> None:
        self._rank, self._contender, self._setup, self._board, self._tap = rank, contender, setup, board, tap
        if tap:
            tap.attach()
        if setup.copy == "replicas":
            subprocess.Popen = ForkedModule  # type: ignore[misc]

    def make_root(self, folder: Path) -> None:
        self._setup.root(folder).mkdir(parents=True, exist_ok=True)

    def resume(self, folder: Path) -> int | None:
        """Start with new objects. The step that they hold then: 0 if there was no checkpoint, `None` for wrong bits."""
        self._state, self._saved = State(), 0
        self._run = self._contender(folder, self._state, self._setup)
        return self._state.step() if self._run.restore() else 0

    def save(self, step: int) -> None:
        self._state.set(step)
        self._board.begun[self._rank] = step
        self._run.save(step)
        self._board.acknowledged[self._rank] = self._saved = step
        self._mark("acknowledged")

    def keep_saving(self, first: int) -> None:
        for step in itertools.count(first):
            self.save(step)

    def close(self) -> None:
        saved, self._saved = self._saved, 0
        self._run.close()
        if saved:
            self._board.closed[self._rank] = saved
            self._mark("closed")

    def save_and_close(self, step: int) -> None:
        try:
            self.save(step)
        finally:
            self.close()

    def descriptors(self) -> int:
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    def _mark(self, word: str) -> None:
        if self._tap:
            self._tap.mark(word, self._board.acknowledged[self._rank])


class Job(Ranks):
    def __init__(self, contender: Contender, setup: Setup, tap: Tap | None = None) -> None:
        self.board = Board(setup.ranks)
        super().__init__(setup.ranks, lambda rank: Trainer(rank, contender, setup, self.board, tap))

    def restart(self, folder: Path, acknowledged: int) -> tuple[Trial, int]:
        """Resume from `folder`, where that step or a later one is due. Returns the verdict and the step restored."""
        due = f"step {acknowledged} was acknowledged" if acknowledged else "no step was acknowledged"
        try:
            steps = self.call("resume", folder)
        except Hung as error:
            return Trial(Outcome.HANG, f"in the restore, {error}"), 0
        except (Raised, Died) as error:
            return Trial(Outcome.ERROR, f"{due}, and the restore says: {error}"), 0
        if None in steps or len(set(steps)) > 1:
            return Trial(Outcome.WRONG, f"the restore returned, and by rank the state is that of steps {steps}"), 0
        if steps[0] < acknowledged:
            found = f"step {steps[0]}" if steps[0] else "nothing"
            return Trial(Outcome.ROLLED_BACK, f"{due}, and {found} is restored"), 0
        return Trial(Outcome.RIGHT), steps[0]

    def go_on(self, method: str, *arguments: object) -> Trial:
        """A call that must work, since the fault is over."""
        try:
            self.call(method, *arguments)
        except Hung as error:
            return Trial(Outcome.HANG, f"after the fault, {error}")
        except (Raised, Died) as error:
            return Trial(Outcome.STUCK, f"after the fault, {method} says: {error}")
        return Trial(Outcome.RIGHT)


class Reader:
    """One process that restores many folders, each into new objects, whatever number of ranks has written them."""

    def __init__(self, contender: Contender, setup: Setup) -> None:
        self._contender, self._setup = contender, Setup(1, setup.replaces, "mirror" if setup.copy == "mirror" else None)
        self._job = Job(contender, self._setup)

    def check(self, folder: Path, acknowledged: int, *, then_save: bool = False) -> Trial:
        trial, step = self._job.restart(folder, acknowledged)
        if trial:
            trial = self._job.go_on("save_and_close", step + 1) if then_save else self._job.go_on("close")
        if not trial:
            self._job.end()
            self._job = Job(self._contender, self._setup)
        return trial

    def check_copy(self, folder: Path, part: Path, acknowledged: int) -> Trial:
        """As if all but `part` of the folder were lost. A restore may start to mirror, so it gets a copy."""
        with tempfile.TemporaryDirectory(dir=folder.parent) as copy:
            if part.exists():
                shutil.copytree(part, copy / part.relative_to(folder), copy_function=os.link)
            return self.check(Path(copy), acknowledged).after(f"with only {part.relative_to(folder)} left")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._job.end()
