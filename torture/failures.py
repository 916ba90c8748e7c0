"""No space, an I/O error, no permission or too many open files, at each operation of a save that can meet them.

The save must succeed, or raise an error that names the cause. The last acknowledged checkpoint or a newer one must
then restore, and so must the next save of the same process, which has no more descriptors open than before.
"""

import errno
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torture.harness.contenders import Contender, Setup, Tensorkeep
from torture.harness.job import Job, Reader
from torture.harness.processes import Died, Hung, Raised, spread
from torture.harness.rows import Outcome, Plan, Row, Trial
from torture.harness.tap import Kind, Tap

_OPENING = {Kind.OPEN, Kind.CREATE}
_NAMING = {Kind.CREATE, Kind.MKDIR, Kind.RENAME, Kind.LINK}
# By error: where it can come. A network file system may report a failed write only when the file is closed.
_KINDS = {
    errno.ENOSPC: {*_NAMING, Kind.WRITE, Kind.TRUNCATE, Kind.ALLOCATE, Kind.WRITEBACK, Kind.SYNC, Kind.CLOSE},
    errno.EIO: set(Kind) - {Kind.MARK},
    errno.EACCES: {*_OPENING, *_NAMING, Kind.STAT, Kind.UNLINK, Kind.RMDIR},
    errno.EMFILE: _OPENING,
}


@dataclass(frozen=True)
class Case:
    setup: Setup
    # Whether the save is the first after a restore, which also takes the lock and tidies the root.
    is_first: bool = False
    # At full scale, one in this many of its faults is tried.
    thinning: int = 1

    def __str__(self) -> str:
        return f"{self.setup}, first save" if self.is_first and not self.setup.copy else str(self.setup)


CASES = [
    Case(Setup()),
    Case(Setup(), is_first=True),
    Case(Setup(replaces="path")),
    Case(Setup(3), thinning=4),
    Case(Setup(copy="mirror"), is_first=True, thinning=4),
]


@dataclass(frozen=True)
class Fault:
    error: int
    # Among the operations that can meet the error, counted from 1.
    number: int
    lasts: bool

    def __str__(self) -> str:
        return f"{errno.errorcode[self.error]} {'from' if self.lasts else 'at'} operation {self.number}"


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    # Where an error stays on one rank, the job ends there, and that is a kill.
    pairs = [(c, one) for c in CASES for one in c.setup.able(contenders) if one.shares_errors or c.setup.ranks == 1]
    return spread(partial(_run_case, plan), pairs)


def _run_case(plan: Plan, pair: tuple[Case, Contender]) -> Row:
    case, contender = pair
    with plan.folder() as folder, ExitStack() as stack:
        series = _Series(contender, case, folder, stack)
        faults = [
            Fault(error, number, lasts)
            for error in _KINDS
            for number in range(1, series.count(error) + 1)
            for lasts in (False, True)
        ]
        chosen = plan.sample(faults, "failures", str(case), share=1 / case.thinning)
        trials = [series.try_fault(fault).after(str(fault)) for fault in chosen]
        trials += series.try_syncs() if case == CASES[0] and contender is Tensorkeep else []
    return Row.of(f"failing operations: {case}", contender.name, trials, f"{series.raised} saves raised")


class _Series:
    """One job meets one fault after another, and is replaced only when a trial has gone wrong."""

    def __init__(self, contender: Contender, case: Case, folder: Path, stack: ExitStack) -> None:
        self.raised = 0
        self._contender, self._case, self._folder, self._tap = contender, case, folder, Tap(folder)
        self._reader = stack.enter_context(Reader(contender, case.setup))
        self._start()
        stack.callback(lambda: self._job.end())

    def _start(self) -> None:
        self._job, self._step = Job(self._contender, self._case.setup, self._tap), 1
        self._job.call("resume", self._folder)
        self._job.call("save_and_close" if self._case.is_first else "save", self._step)
        self._descriptors = self._job.call("descriptors")

    def count(self, error: int) -> int:
        """How many operations of a save can meet that error."""
        if self._case.is_first:
            self._job.call("resume", self._folder)
        self._tap.watch(_KINDS[error])
        self._save()
        count = self._tap.stop()
        if self._case.is_first:
            self._job.call("close")
        return count

    def try_fault(self, fault: Fault) -> Trial:
        job = self._job
        trial = job.go_on("resume", self._folder) if self._case.is_first else Trial(Outcome.RIGHT)
        trial = trial and self._suffer(fault) and self._save_again() and self._check()
        if trial and (now := job.call("descriptors")) != self._descriptors:
            trial = Trial(Outcome.LEAK, f"by rank, {self._descriptors} descriptors have become {now}")
        if not trial:
            job.end()
            shutil.rmtree(self._folder)
            self._folder.mkdir()
            self._start()
        return trial

    def try_syncs(self) -> list[Trial]:
        """A restore reads from the cache, so only an error can tell of a sync that has failed before the commit."""
        self._tap.record()
        self._save()
        done = self._tap.operations()
        commit = next(at for at, one in enumerate(done) if one.target.name == "manifest.json")
        trials = []
        # The commit has a sync of its own.
        for number in range(1, sum(one.kind is Kind.SYNC for one in done[:commit]) + 2):
            self._tap.fail({Kind.SYNC}, number, errno.EIO, lasts=False)
            try:
                self._save()
                trials.append(Trial(Outcome.UNNOTICED, f"sync {number} fails, and the save is acknowledged"))
            except Raised:
                trials.append(Trial(Outcome.RIGHT))
            self._tap.stop()
            self._save()
        return trials

    def _save(self) -> None:
        self._step += 1
        self._job.call("save_and_close" if self._case.setup.copy else "save", self._step)

    def _suffer(self, fault: Fault) -> Trial:
        """A loss counts for more than the wording of the error."""
        verdict = Trial(Outcome.RIGHT)
        self._tap.fail(_KINDS[fault.error], fault.number, fault.error, lasts=fault.lasts)
        try:
            self._save()
        except Raised as error:
            self.raised += 1
            # Only the error that the caller gets, and not those that led to it.
            last = [printed.rpartition("Traceback (most recent call last):")[2] for printed in error.args]
            named = sum(os.strerror(fault.error) in printed for printed in last)
            if named < self._case.setup.ranks:
                verdict = Trial(Outcome.UNCLEAR, f"{named} ranks name the cause, and the save says: {error}")
        except (Died, Hung) as error:
            verdict = Trial(Outcome.HANG if isinstance(error, Hung) else Outcome.UNCLEAR, f"in the save, {error}")
        self._tap.stop()
        return self._check() and verdict

    def _check(self) -> Trial:
        board, setup, folder = self._job.board, self._case.setup, self._folder
        if not setup.copy:
            return self._reader.check(folder, max(board.acknowledged))
        trial = self._reader.check_copy(folder, setup.root(folder), max(board.acknowledged))
        return trial and self._reader.check_copy(folder, setup.mirror(folder), max(board.closed))

    def _save_again(self) -> Trial:
        self._step += 1
        trial = self._job.go_on("resume", self._folder) if self._case.setup.copy else Trial(Outcome.RIGHT)
        return trial and self._job.go_on("save_and_close" if self._case.is_first else "save", self._step)
