"""How a script's loop treats a pass, and whether a restore should go on with that pass or begin the next."""

import gc
import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from tensorkeep.compat import frames

AfterBreak = Literal["continue", "restart"] | None


@dataclass(frozen=True)
class LoopRecord:
    """What is known of one loop, and of those before it. It is stored with these field names."""

    taken: int = 0
    is_left: bool = False
    is_whole: bool = False
    """It has taken `len(loader)` batches, and has not seen the end."""
    is_zipped: bool = False
    """A loader that was started along with this one has ended."""
    by_next: bool = False
    """It calls `next`, and is not ready for the pass to end."""
    left_at: int | None = None
    """After how many batches a pass was last left. One look at the first batch is no habit, and counts as 0."""
    ran_out: bool = False
    """The pass before ran to its end."""

    def is_over(self, after_break: AfterBreak) -> bool:
        """Whether the script would take no more batches from this pass."""
        as_before = self.taken == self.left_at != 0
        if after_break == "continue":
            return False
        if self.by_next and (as_before or (self.is_whole and not self.ran_out)):
            return True
        has_habit = as_before or ((self.left_at or 0) > 1 and not self.ran_out)
        return self.is_left and (after_break == "restart" or self.is_zipped or has_habit)

    def is_in_doubt(self, after_break: AfterBreak) -> bool:
        return after_break is None and self.is_left and not self.ran_out and not self.is_over(None)

    def counts_as_epoch(self, after_break: AfterBreak) -> bool:
        if after_break == "restart" and self.taken > 1:
            return self.is_over(after_break)
        return self.is_whole and (self.is_zipped or self.by_next) and self.is_over(after_break)

    def next_after_leaving(self) -> "LoopRecord":
        """The record with which the next loop starts, if this one has not seen the end of its pass."""
        if not self.taken:
            return LoopRecord(left_at=self.left_at, ran_out=self.ran_out)
        return LoopRecord(left_at=0 if self.taken == 1 and self.left_at is None else self.taken)

    def next_after_end(self) -> "LoopRecord":
        return LoopRecord(left_at=self.left_at, ran_out=True)


@dataclass
class _Siblings:
    """Loops that were started with no batch between, as `zip` starts them."""

    ends: int = 0


class Loop:
    """Follows one loop. It does not keep the loop's iterator alive. Only the iterating thread uses it."""

    _starting: ClassVar[_Siblings | None] = None

    def __init__(self, iterator: object, start: LoopRecord) -> None:
        self.taken = start.taken
        self._iterator, self._start = weakref.ref(iterator), start
        self._siblings = Loop._starting = Loop._starting or _Siblings()
        self._ends_seen = self._siblings.ends
        self._taker: frames.Instruction | None = None

    def note_batch(self, taker: frames.Instruction | None) -> None:
        Loop._starting = None
        self.taken += 1
        self._taker, self._ends_seen = taker, self._siblings.ends

    def note_end(self) -> LoopRecord:
        Loop._starting = None
        self._siblings.ends += 1
        return self._start.next_after_end()

    def record(self, length: Callable[[], int | None]) -> LoopRecord:
        # An exception drops the iterator too, but the script has not chosen to leave.
        is_left = self._iterator() is None and sys.exception() is None
        by_next = frames.is_unguarded_next(*self._taker) if self._taker else self._start.by_next
        return replace(
            self._start,
            taken=self.taken,
            is_left=is_left,
            is_whole=(is_left or by_next) and self.taken == length(),
            is_zipped=self._siblings.ends > self._ends_seen,
            by_next=by_next,
        )


def is_cycled(iterator: object) -> bool:
    """Whether `itertools.cycle` reads from `iterator`. This walks the whole heap."""
    return any(type(holder) is itertools.cycle for holder in gc.get_referrers(iterator))
