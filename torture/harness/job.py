"""A training job on real ranks, driven from outside, and the verdict on what a restart restores."""

import gc
import itertools
import mmap
import os
from pathlib import Path

from torture.harness.contenders import Contender, Run, Setup
from torture.harness.processes import Died, Hung, Raised, Ranks
from torture.harness.rows import Outcome, Trial
from torture.harness.state import State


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

    def __init__(self, rank: int, contender: Contender, setup: Setup, board: Board) -> None:
        self._rank, self._contender, self._setup, self._board = rank, contender, setup, board

    def resume(self, folder: Path) -> int | None:
        """Start with new objects. The step that they hold then: 0 if there was no checkpoint, `None` for wrong bits."""
        self._state = State()
        self._run = self._contender(folder, self._state, self._setup)
        return self._state.step() if self._run.restore() else 0

    def save(self, step: int) -> None:
        self._state.set(step)
        self._board.begun[self._rank] = step
        self._run.save(step)
        self._board.acknowledged[self._rank] = step

    def keep_saving(self, first: int) -> None:
        for step in itertools.count(first):
            self.save(step)

    def close(self) -> None:
        self._run.close()
        self._board.closed[self._rank] = self._board.acknowledged[self._rank]

    def descriptors(self) -> int:
        gc.collect()
        return len(os.listdir("/proc/self/fd"))


class Job(Ranks):
    def __init__(self, contender: Contender, setup: Setup) -> None:
        self.board = Board(setup.ranks)
        super().__init__(setup.ranks, lambda rank: Trainer(rank, contender, setup, self.board))

    def restart(self, folder: Path, acknowledged: int) -> tuple[Trial, int]:
        """Resume from `folder`, where that step or a later one is due. Returns the verdict and the step restored."""
        try:
            steps = self.call("resume", folder)
        except Hung as error:
            return Trial(Outcome.HANG, f"in the restore, {error}"), 0
        except (Raised, Died) as error:
            return Trial(Outcome.ERROR, f"step {acknowledged} was acknowledged, and the restore says: {error}"), 0
        if None in steps or len(set(steps)) > 1:
            return Trial(Outcome.WRONG, f"the restore returned, and by rank the state is that of steps {steps}"), 0
        if steps[0] < acknowledged:
            found = f"step {steps[0]}" if steps[0] else "nothing"
            return Trial(Outcome.ROLLED_BACK, f"step {acknowledged} was acknowledged, and {found} is restored"), 0
        return Trial(Outcome.RIGHT), steps[0]
