"""Ctrl-C is held back during a call, and raised where that is safe.

Python raises `KeyboardInterrupt` almost anywhere, also inside `threading` between taking a lock and the `with` that
would release it, and no `try` can make up for that. A second Ctrl-C is raised at once, wherever it lands.
The first waits for any request to a bucket or a peer that is under way.
"""

import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from tensorkeep.runtime import forks

Handler = Callable[[int, FrameType | None], object]

# How long a wait leaves Ctrl-C unanswered.
_TICK = 0.05
# More than any system's `struct sigaction`, which is only handed back as it came.
_ACTION_SIZE = 512
_sigaction: Callable[..., object] = (lambda *_: None) if sys.platform == "win32" else ctypes.PyDLL(None).sigaction


class _Hold:
    """The SIGINT handler during a call. Only the main thread touches it."""

    def __init__(self, earlier: Handler) -> None:
        self.earlier = earlier
        self.owner: forks.Owner | None = forks.Owner()
        # Where the Ctrl-C that is held back has landed.
        self.owed: list[FrameType | None] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A forked child keeps this handler, and so may one that was installed during the call.
        if self.owner and self.owner.is_here and not self.owed:
            self.owed.append(frame)
        else:
            self.deliver()
            self.earlier(number, frame)

    def deliver(self) -> None:
        owed, self.owed = self.owed, []
        if owed:
            self.earlier(signal.SIGINT, owed.pop())


_hold: _Hold | None = None


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _install(handler: Handler) -> None:
    """Change Python's handler alone. `signal.signal` also drops one in C that comes first, such as faulthandler's."""
    action = ctypes.create_string_buffer(_ACTION_SIZE)
    _sigaction(signal.SIGINT, None, action)
    signal.signal(signal.SIGINT, handler)
    _sigaction(signal.SIGINT, action, None)


@contextmanager
def held() -> Iterator[None]:
    """Until the next `deliver`, or the end of the outermost block."""
    global _hold
    if _hold or not on_main_thread() or not callable(earlier := signal.getsignal(signal.SIGINT)):
        yield
        return
    hold = _Hold(earlier)
    try:
        _hold = hold
        _install(hold)
        yield
    finally:
        _hold = None
        if signal.getsignal(signal.SIGINT) is hold:
            _install(earlier)
        hold.owner = None
        hold.deliver()


def deliver() -> None:
    """A place that is safe for Ctrl-C. Whatever can take long calls this now and then."""
    if _hold and on_main_thread():
        _hold.deliver()


def wait(is_over: Callable[[float], object], timeout: float | None = None) -> None:
    """Call `is_over`, which waits for up to the seconds that it is given, until it says so or the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    with held():
        while not is_over(min(max(left := deadline - time.monotonic(), 0), _TICK)) and left > _TICK:
            deliver()


def sleep(seconds: float) -> None:
    wait(time.sleep, seconds)


@forks.in_child
def _forget_in_child() -> None:
    """A Ctrl-C that came before the fork is the parent's."""
    if _hold:
        _hold.owed.clear()
