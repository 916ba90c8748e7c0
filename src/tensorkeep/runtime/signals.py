"""Preemption signals. They only raise a flag: a save from inside a handler would catch a step half done."""

import signal
from types import FrameType
from typing import Any

from tensorkeep.runtime import forks
from tensorkeep.runtime.interrupts import on_main_thread

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Signals:
    """The handler of SIGTERM and SIGUSR1, in front of those that were there. It runs on the main thread."""

    def __init__(self) -> None:
        self.received = False
        # What the next signal raises. Another thread sets it, once there is nothing left to save.
        self.ending: SystemExit | None = None
        self._owner: forks.Owner | None = forks.Owner()
        self.earlier: dict[int, Any] = {}
        # The signals that the earlier handlers have yet to hear of, and those that they have heard of.
        self.owed: dict[int, FrameType | None] = {}
        self.passed: set[int] = set()
        for number in _SIGNALS if on_main_thread() else ():
            earlier = self.earlier[number] = _skip_closed(signal.getsignal(number) or signal.SIG_DFL, number)
            if isinstance(earlier, Signals):
                self.owed, self.passed = earlier.owed, earlier.passed
            signal.signal(number, self)

    @property
    def is_open(self) -> bool:
        return self._owner is not None and self._owner.is_here

    def __call__(self, number: int, frame: FrameType | None) -> None:
        earlier = _skip_closed(self.earlier[number], number)
        if self.is_open:
            self.received = True
            if number not in self.passed:
                self.owed.setdefault(number, frame)
            # Either of two Checkpointers may be the one whose `maybe_save` is called.
            if isinstance(earlier, Signals):
                earlier(number, frame)
            if ending := self.ending:
                self.ending = None
                raise ending
        elif signal.getsignal(number) is self:
            # Closed off the main thread, where no handler can be put back.
            signal.signal(number, earlier)
            signal.raise_signal(number)
        elif callable(earlier):
            # Closed behind a later handler, which calls the one that it found.
            earlier(number, frame)

    def pass_on(self) -> None:
        """Run the handlers that were there before, once however often a signal came. They may exit."""
        self.received = False
        for number in list(self.owed):
            self.passed.add(number)
            frame, earlier = self.owed.pop(number), self.earlier[number]
            while isinstance(earlier, Signals):
                earlier = earlier.earlier[number]
            if callable(earlier):
                earlier(number, frame)

    def close(self) -> None:
        self._owner = None
        for number in self.earlier if on_main_thread() else ():
            if signal.getsignal(number) is self:
                signal.signal(number, _skip_closed(self, number))


def _skip_closed(handler: Any, number: int) -> Any:
    while isinstance(handler, Signals) and not handler.is_open:
        handler = handler.earlier[number]
    return handler


@forks.in_child
def _uninstall_in_child() -> None:
    for number in _SIGNALS:
        if isinstance(handler := signal.getsignal(number), Signals):
            signal.signal(number, _skip_closed(handler, number))
