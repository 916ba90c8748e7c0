"""Preemption signals. They only raise a flag: a save from inside a handler would catch a step half done."""

import os
import signal
import sys
from types import FrameType
from typing import Any

from tensorkeep.interrupts import on_main_thread

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Signals:
    def __init__(self) -> None:
        self.received = False
        self._process: int | None = os.getpid()
        self._earlier: dict[int, Any] = {}
        # The signals that the earlier handlers have yet to hear of, and those that they have heard of.
        self._owed: dict[int, FrameType | None] = {}
        self._passed: set[int] = set()
        for number in _SIGNALS if on_main_thread() else ():
            earlier = self._earlier[number] = _skip_closed(signal.getsignal(number) or signal.SIG_DFL, number)
            if isinstance(earlier, Signals):
                self._owed, self._passed = earlier._owed, earlier._passed
            signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        earlier = _skip_closed(self._earlier[number], number)
        if self._process == os.getpid():
            self.received = True
            if number not in self._passed:
                self._owed.setdefault(number, frame)
            # Either of two Checkpointers may be the one whose `maybe_save` is called.
            if isinstance(earlier, Signals):
                earlier(number, frame)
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
        for number in list(self._owed):
            self._passed.add(number)
            frame, earlier = self._owed.pop(number), self._earlier[number]
            while isinstance(earlier, Signals):
                earlier = earlier._earlier[number]
            if callable(earlier):
                earlier(number, frame)

    def close(self) -> None:
        self._process = None
        for number in self._earlier if on_main_thread() else ():
            if signal.getsignal(number) is self:
                signal.signal(number, _skip_closed(self, number))


def _skip_closed(handler: Any, number: int) -> Any:
    while isinstance(handler, Signals) and handler._process != os.getpid():
        handler = handler._earlier[number]
    return handler


def _uninstall_in_child() -> None:
    for number in _SIGNALS:
        if isinstance(handler := signal.getsignal(number), Signals):
            signal.signal(number, _skip_closed(handler, number))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_uninstall_in_child)
