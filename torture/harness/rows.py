"""What a fault is given, and what it reports. Each fault's module has `run(plan, contenders) -> list[Row]`."""

import math
import random
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Plan:
    seed: int
    # The fraction of the full counts that is run.
    scale: float
    # An existing folder on the disk under test.
    scratch: Path

    def count(self, full: float) -> int:
        return math.ceil(full * self.scale)

    def random(self, *purpose: object) -> random.Random:
        """A generator of its own for each purpose, so that no trial depends on which others are run."""
        return random.Random(repr((self.seed, *purpose)))

    def sample(self, items: Sequence[Item], *purpose: object, share: float = 1) -> list[Item]:
        """That `share` of them at full scale, and otherwise fewer, in order."""
        chosen = self.random(*purpose).sample(range(len(items)), min(self.count(len(items) * share), len(items)))
        return [items[at] for at in sorted(chosen)]

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            yield Path(name).resolve()


class Outcome(Enum):
    RIGHT = "right"
    LOST = "lost"
    ERROR = "restore fails"
    ROLLED_BACK = "rolled back"
    WRONG = "wrong bits"
    UNCLEAR = "unclear error"
    STUCK = "next save fails"
    LEAK = "leak"
    HANG = "hang"
    UNNOTICED = "unnoticed"
    SLOW = "slow"


@dataclass(frozen=True)
class Trial:
    """True if it went right, so that `first() and second()` is the first check that fails."""

    outcome: Outcome
    # What was done, exactly enough to do it again, and what was seen.
    story: str = ""

    def __bool__(self) -> bool:
        return self.outcome is Outcome.RIGHT

    def after(self, cause: str) -> "Trial":
        return self if self else Trial(self.outcome, f"{cause}: {self.story}")


@dataclass(frozen=True)
class Row:
    fault: str
    contender: str
    counts: Mapping[Outcome, int]
    # The trials that did not go right.
    failures: tuple[Trial, ...] = ()
    # Something else that was counted or measured.
    note: str = ""

    @classmethod
    def of(cls, fault: str, contender: str, trials: Iterable[Trial], note: str = "") -> "Row":
        trials = list(trials)
        failures = tuple(trial for trial in trials if not trial)
        return cls(fault, contender, Counter(trial.outcome for trial in trials), failures, note)

    @property
    def trials(self) -> int:
        return sum(self.counts.values())
