"""Two ways to get a real SIGINT into one call: from a timer of the kernel, and at a chosen place in the code."""

import concurrent.futures
import contextlib
import ctypes
import dis
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import tensorkeep

Action = Callable[[], object]
# Yields a list, to which it adds something if it is sure to have sent the signal during the call.
Aim = contextlib.AbstractContextManager[list[object]]

_libc = ctypes.CDLL(None)
_OURS = os.path.dirname(tensorkeep.__file__) + os.sep
# These hold locks and run cleanups for their caller. To tensorkeep, any other library is a call that raises.
_HELPERS = {module.__file__ for module in (threading, concurrent.futures._base, contextlib, weakref)}


def _call(action: Action) -> None:
    """A signal that is handled while this is not on the stack has missed."""
    action()


def _line(frame: FrameType) -> str:
    name = frame.f_code.co_filename
    return f"{name.removeprefix(_OURS) if name.startswith(_OURS) else os.path.basename(name)}:{frame.f_lineno}"


class Shot:
    """One try at interrupting one call."""

    def __init__(self, action: Action, aim: Aim) -> None:
        # The innermost lines at which `KeyboardInterrupt` was raised, if it was.
        self.landed = ""
        # Whether the call has returned as if nothing had come.
        self.is_swallowed = False
        earlier = signal.signal(signal.SIGINT, self._interrupt)
        # Python itself drops what is raised in a finalizer.
        dropped: list[None] = []
        hook, sys.unraisablehook = sys.unraisablehook, lambda _: dropped.append(None)
        try:
            with aim as sent:
                _call(action)
            self.is_swallowed = bool(sent or self.landed) and not dropped
        except BaseException as error:
            if not self.landed:
                raise
            # A loop that catches ordinary errors would go on.
            self.is_swallowed = isinstance(error, Exception)
        finally:
            sys.unraisablehook = hook
            # Any other is one that the call has left behind, for the search for leaks to find.
            if signal.getsignal(signal.SIGINT) == self._interrupt:
                signal.signal(signal.SIGINT, earlier)

    def _interrupt(self, *_: object) -> None:
        if any(frame.f_code is _call.__code__ for frame, _ in traceback.walk_stack(sys._getframe())):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            self.landed = " < ".join([_line(frame) for frame in frames if frame.f_code.co_filename != __file__][:4])
            raise KeyboardInterrupt


@contextlib.contextmanager
def after(seconds: float) -> Iterator[list[object]]:
    """A thread that sent the signal would need the GIL, and so would only ever hit where that is let go."""
    # A `struct sigevent` and a `struct itimerspec`.
    event = (ctypes.c_int * 16)(0, 0, signal.SIGINT)
    when = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9) + 1, 10**9))
    timer = ctypes.c_void_p()
    if _libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) or _libc.timer_settime(
        timer, 0, when, None
    ):
        raise OSError("The timer for SIGINT could not be set.")
    try:
        yield []
    finally:
        _libc.timer_delete(timer)


class Place(NamedTuple):
    """Where Python looks for signals: as a function begins or resumes, and after a built-in one has returned."""

    line: str
    function: str
    instruction: int
    # In one of the helpers: the line of tensorkeep that has called it.
    caller: str

    def __str__(self) -> str:
        caller = f", from {self.caller}" if self.caller else ""
        return f"{self.line} in {self.function}, offset {self.instruction}{caller}"


def _place(frame: FrameType, event: str) -> Place | None:
    code = frame.f_code
    # A generator that has an error thrown into it is also reported as a call.
    if not (event == "c_return" or (event == "call" and dis.opname[code.co_code[frame.f_lasti]] == "RESUME")):
        return None
    caller: FrameType | None = frame
    while caller and caller.f_code.co_filename in _HELPERS:
        caller = caller.f_back
    if not caller or not caller.f_code.co_filename.startswith(_OURS):
        return None
    return Place(_line(frame), code.co_qualname, frame.f_lasti, "" if caller is frame else _line(caller))


@contextlib.contextmanager
def watching(visit: Callable[[Place], None]) -> Iterator[None]:
    """Call `visit` at every place that this thread passes. Lines would include places that no signal can reach."""

    def profile(frame: FrameType, event: str, _: Any) -> None:
        if place := _place(frame, event):
            visit(place)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def on_reaching(wanted: Place) -> Iterator[list[object]]:
    sent: list[object] = []

    def visit(place: Place) -> None:
        if place == wanted:
            sys.setprofile(None)
            sent.append(place)
            signal.raise_signal(signal.SIGINT)

    with watching(visit):
        yield sent
