"""Ctrl-C is held back during a call, and raised where that is safe.

Python raises `KeyboardInterrupt` almost anywhere, also inside `threading` between taking a lock and the `with` that
would release it, and no `try` can make up for that. A second Ctrl-C is raised at once, wherever it lands.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

# How long a wait leaves Ctrl-C unanswered.
_TICK = 0.05


class _Hold:
    def __init__(self, earlier: Handler) -> None:
        self.earlier, self.is_owed = earlier, False
        self.process: int | None = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A forked child keeps this handler, and so may one that was installed during the call.
        self.is_owed = not self.is_owed and self.process == os.getpid()
        if not self.is_owed:
            self.earlier(number, frame)

    def deliver(self) -> None:
        if self.is_owed:
            self.is_owed = False
            self.earlier(signal.SIGINT, None)


_hold: _Hold | None = None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def held() -> Iterator[None]:
    """Until the next `deliver`, or the end of the outermost block."""
    global _hold
    if _hold or not _on_main_thread() or not callable(earlier := signal.getsignal(signal.SIGINT)):
        yield
        return
    hold = _Hold(earlier)
    try:
        _hold = hold
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        _hold = None
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, earlier)
        hold.process = None
        hold.deliver()


def deliver() -> None:
    """A place that is safe for Ctrl-C. Whatever can take long calls this now and then."""
    if _hold and _on_main_thread():
        _hold.deliver()


def wait(is_over: Callable[[float], object], timeout: float | None = None) -> None:
    """Call `is_over`, which waits for up to the seconds that it is given, until it says so or the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with held():
        while not is_over(min(max(left := deadline - time.monotonic(), 0), _TICK)) and left > _TICK:
            deliver()
