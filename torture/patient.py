"""A training process that is disturbed again and again, and must go on each time with nothing lost or leaked."""

import gc
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torture import vitals
from torture.harness.contenders import Contender, Setup
from torture.harness.processes import Died, Hung, Ranks
from torture.harness.rows import Outcome, Plan, Trial
from torture.harness.state import State
from torture.vitals import Usage

# Less than any one large tensor of the state.
_LEAKED_MEMORY = 1 << 20
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Finding(Exception):
    """`args` has the outcome and what was seen."""


class Training:
    """One run in one folder, over many trials."""

    def __init__(self, contender: Contender, folder: Path) -> None:
        self.contender, self.folder, self.root = contender, folder, Setup().root(folder)
        self.step = self.acknowledged = 0

    def advance(self, state: State) -> int:
        self.step += 1
        state.set(self.step)
        return self.step

    def check(self, state: State, restore: Callable[[], object]) -> None:
        """Restore, and hold the result to what has been acknowledged."""
        try:
            found = state.step() if restore() else 0
        except Exception as error:
            raise Finding(Outcome.ERROR, describe(error)) from None
        if found is None:
            raise Finding(Outcome.WRONG, "the restore returned, and the state is that of no step")
        if found < self.acknowledged:
            raise Finding(Outcome.ROLLED_BACK, f"step {self.acknowledged} was acknowledged, and {found} is restored")

    def restart(self) -> None:
        """With new objects: the acknowledged checkpoint restores, and a later save works."""
        if self.root.exists() and vitals.is_locked(self.root):
            raise Finding(Outcome.LEAK, "the root is still locked")
        run = self.contender(self.folder, state := State(), Setup())
        self.check(state, run.restore)
        run.save(self.advance(state))
        self.acknowledged = self.step
        run.close()


def describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} from {Path(frame.filename).name}:{frame.lineno}: {str(error)[:200]}"


class Patient:
    """Lives in the process. A trial is a function of the `Training`, which returns what it has done."""

    def __init__(self, contender: Contender, folder: Path) -> None:
        self._training = Training(contender, folder)
        self._training.restart()
        self._usage = Usage.now()

    def do(self, work: Callable[[Training], Any]) -> Any:
        result = work(self._training)
        self._usage = Usage.now()
        return result

    def suffer(self, trial: Callable[[Training], None]) -> Trial | None:
        """`None` if the trial has not come about."""
        try:
            # What grows only once, such as a cache, is no leak.
            for _ in range(3):
                before = self._usage
                self._once(trial)
                if (grown := self._usage.memory - before.memory) < _LEAKED_MEMORY:
                    return Trial(Outcome.RIGHT)
            return Trial(Outcome.LEAK, f"each time, the process grows by {grown / 1e6:.1f} MB")
        except Missed:
            self._usage = Usage.now()
            return None
        except Finding as finding:
            return Trial(*finding.args)
        except BaseException as error:
            return Trial(Outcome.STUCK, describe(error))

    def _once(self, trial: Callable[[Training], None]) -> None:
        handlers = [signal.getsignal(number) for number in _SIGNALS]
        trial(self._training)
        self._training.restart()
        before, self._usage = self._usage, Usage.now()
        leaks = self._usage.leaks_since(before)
        if not gc.isenabled():
            leaks.append("the garbage collector stays off")
        if handlers != [signal.getsignal(number) for number in _SIGNALS]:
            leaks.append("a signal handler stays")
        if leaks:
            raise Finding(Outcome.LEAK, ", ".join(leaks))


class Missed(Exception):
    """The moment that a trial aims at has not come, and all is in order."""


def admit(plan: Plan, contender: Contender) -> Ranks:
    folder = Path(tempfile.mkdtemp(dir=plan.scratch))
    return Ranks(1, lambda _: Patient(contender, folder))


def treat(plan: Plan, contender: Contender, trials: Iterable[Callable[[Training], None]]) -> list[Trial]:
    """The trials that came about, each named by its `str`. A process serves until one goes wrong."""
    found, process = [], admit(plan, contender)
    try:
        for trial in trials:
            try:
                verdict = vitals.call(process, "suffer", trial)
            except (Hung, Died) as error:
                verdict = Trial(Outcome.HANG if isinstance(error, Hung) else Outcome.STUCK, str(error))
            if verdict is not None:
                found.append(verdict.after(str(trial)))
                if not verdict:
                    process.end()
                    process = admit(plan, contender)
    finally:
        process.end()
    return found
