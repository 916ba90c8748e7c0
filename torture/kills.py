"""SIGKILL at random moments of a job that only saves, and after each file operation of one save.

The job that restarts after a kill must restore and save. It is then the next to be killed, so what kills leave
behind adds up.
"""

import os
import shutil
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torture.harness.contenders import Contender, Setup
from torture.harness.job import Job, Reader
from torture.harness.processes import Died, Hung, Raised, spread
from torture.harness.rows import Outcome, Plan, Row, Trial
from torture.harness.tap import CHANGES, Tap

# Seconds that the other ranks outlive a killed one: torchrun looks at its workers this often.
_GRACE = 0.1


@dataclass(frozen=True)
class Case:
    setup: Setup
    # Its share of the 1,000 kills at random.
    at_random: int
    # With replicas, the one rank's node is lost with it.
    kills_one: bool = False
    # The first operation that is killed after, and the distance to the next.
    operations: tuple[int, int] = (1, 1)

    def __str__(self) -> str:
        if self.setup.ranks == 1:
            return str(self.setup)
        lost = " with its disk" if self.setup.copy == "replicas" else ""
        return f"{self.setup}, {f'one killed{lost}' if self.kills_one else 'all killed'}"


# The slowest first, so that the cores finish together. A restart with replicas is so slow that its cases take turns.
CASES = [
    Case(Setup(3, copy="replicas"), 25, kills_one=True, operations=(1, 2)),
    Case(Setup(3, copy="replicas"), 25, operations=(2, 2)),
    Case(Setup(3, copy="mirror"), 50),
    Case(Setup(3), 100, kills_one=True),
    Case(Setup(3), 100),
    Case(Setup(copy="mirror"), 200),
    Case(Setup(), 500),
]


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    pairs = [(case, contender) for case in CASES for contender in case.setup.able(contenders)]
    at_random, at_each = zip(*spread(partial(_run_case, plan), pairs), strict=True)
    return [*reversed(at_random), *reversed(at_each)]


def _run_case(plan: Plan, pair: tuple[Case, Contender]) -> tuple[Row, Row]:
    case, contender = pair
    chance = plan.random("kills", str(case))

    def victim() -> int | None:
        return chance.randrange(case.setup.ranks) if case.kills_one else None

    def row(fault: str, results: list[tuple[Trial, bool]], inside: str) -> Row:
        note = f"{sum(was_inside for _, was_inside in results)} {inside}"
        return Row.of(f"{fault}: {case}", contender.name, [trial for trial, _ in results], note)

    with plan.folder() as folder, ExitStack() as stack:
        series = _Series(contender, case.setup, folder, stack)
        count, seconds = series.measure()
        # Within the next three saves, of which a mirror skips some.
        delays = [chance.uniform(0, 3 * seconds) for _ in range(plan.count(case.at_random))]
        at_random = [series.kill_in(delay, victim()) for delay in delays]
        first, stride = case.operations
        numbers = plan.sample(range(first, count + 1, stride), "kills", str(case), "numbers")
        at_each = [series.kill_after(number, victim()) for number in numbers]
    return (
        row("SIGKILL at random", at_random, "inside a save"),
        row("SIGKILL after each operation", at_each, f"reached, of {count} operations"),
    )


class _Series:
    """One job after another in one folder. Between two kills, a job is waiting that has made one save."""

    def __init__(self, contender: Contender, setup: Setup, folder: Path, stack: ExitStack) -> None:
        self._contender, self._setup, self._folder, self._tap = contender, setup, folder, Tap(folder)
        self._reader = stack.enter_context(Reader(contender, setup)) if setup.copy == "mirror" else None
        stack.callback(lambda: self._job.end())
        self._require(self._launch(0))

    def measure(self) -> tuple[int, float]:
        """How many changes one save makes, with its pruning and its copies, and how long they take."""
        self._tap.watch(CHANGES)
        started = time.monotonic()
        self._job.call("save_and_close", self._step + 1)
        measured = self._tap.stop(), time.monotonic() - started
        self._require(self._restart(None))
        return measured

    def kill_in(self, seconds: float, rank: int | None) -> tuple[Trial, bool]:
        """Kill that rank, or all. Also returns whether a save had begun there, and was not yet acknowledged."""
        job, board = self._job, self._job.board
        job.start("keep_saving", self._step + 1)
        time.sleep(seconds)
        os.kill(self._victim(rank), signal.SIGKILL)
        self._end(rank)
        ranks = range(self._setup.ranks) if rank is None else [rank]
        was_inside = any(board.begun[one] > board.acknowledged[one] for one in ranks)
        return self._restart(rank).after(f"{_who(rank)} killed {seconds * 1000:.1f} ms into the saves"), was_inside

    def kill_after(self, number: int, rank: int | None) -> tuple[Trial, bool]:
        """Also returns whether the save came to that operation: threads make their number vary a little."""
        self._tap.kill_after(number, self._victim(rank))
        trouble = None
        try:
            with suppress(Died):
                self._job.call("save_and_close", self._step + 1)
        except (Hung, Raised) as error:
            trouble = Trial(Outcome.HANG if isinstance(error, Hung) else Outcome.STUCK, f"before the kill: {error}")
        self._end(rank)
        was_reached = self._tap.stop() >= number
        trial = self._restart(rank)
        return (trial if trouble is None else trouble).after(
            f"{_who(rank)} killed after operation {number}"
        ), was_reached

    def _victim(self, rank: int | None) -> int:
        return -self._job.pids[0] if rank is None else self._job.pids[rank]

    def _end(self, rank: int | None) -> None:
        if rank is not None:
            time.sleep(_GRACE)
        self._job.end()

    def _restart(self, killed: int | None) -> Trial:
        self._job.end()
        board, setup = self._job.board, self._setup
        if setup.copy == "replicas" and killed is not None:
            shutil.rmtree(setup.root(self._folder, killed))
        trial = Trial(Outcome.RIGHT)
        if self._reader:
            trial = self._reader.check_copy(self._folder, setup.mirror(self._folder), max(board.closed))
        if not (trial := trial and self._launch(max(board.acknowledged))):
            self._job.end()
            shutil.rmtree(self._folder)
            self._folder.mkdir()
            self._require(self._launch(0))
        return trial

    def _require(self, trial: Trial) -> None:
        if not trial:
            raise RuntimeError(f"{self._contender.name} fails with no fault: {trial.story}")

    def _launch(self, acknowledged: int) -> Trial:
        job = self._job = Job(self._contender, self._setup, self._tap)
        trial, step = job.restart(self._folder, acknowledged)
        self._step = step + 1
        trial = trial and job.go_on("save", self._step)
        if self._reader:
            # Only `close` says that the mirror has a checkpoint.
            trial = trial and job.go_on("close") and job.go_on("resume", self._folder)
        return trial


def _who(rank: int | None) -> str:
    return "every process" if rank is None else f"rank {rank}"
