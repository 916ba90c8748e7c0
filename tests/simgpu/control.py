"""What a test can ask of the simulator, in a process that has it."""

import ctypes
import functools
import os
from contextlib import contextmanager

from tests.simgpu import build

KIND = os.environ.get("SIMGPU")
_COUNTS = [
    "kernels",
    "syncs",
    "d2h_async",
    "d2h_blocking",
    "h2d_async",
    "h2d_blocking",
    "d2h_bytes",
    "h2d_bytes",
    "pins",
]
_KNOBS = ["kernel_us", "copy_us", "fail_pinning"]


@functools.cache
def _library():
    return ctypes.PyDLL(build.library(KIND))


def call(name, *args):
    function = getattr(_library(), f"sim_{name}")
    function.restype = ctypes.c_int64
    return function(*map(ctypes.c_int64, args))


def counts():
    """What has happened on any thread since the last call. `pins` leaves out small allocations."""
    return {name: call("count", at) for at, name in enumerate(_COUNTS)}


def configure(**knobs):
    for name, value in knobs.items():
        call("knob", _KNOBS.index(name), int(value))


def lag(seconds):
    """Occupy the current stream."""
    call("sleep", int(seconds * 1e6))


@contextmanager
def stopped():
    """The current stream stands still within."""
    call("stop")
    try:
        yield
    finally:
        call("go")


class Graph:
    """Captures the current stream's work, which `replay` launches again with no Python involved."""

    def __enter__(self):
        call("capture")
        return self

    def __exit__(self, *_):
        self._graph = call("end_capture")
        if not self._graph:
            raise RuntimeError("The capture was spoilt by a call that is not allowed while it lasts.")

    def replay(self):
        call("replay", self._graph)
