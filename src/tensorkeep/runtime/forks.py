"""Fork safety. A forked child has its parent's objects, but none of its threads, locks or saves."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Owner:
    """The process that made this object. Any thread, and a signal handler, may ask."""

    def __init__(self) -> None:
        self.pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return self.pid == os.getpid()


class PerProcess(Generic[Value]):
    """A value that each process makes for itself, at its first use. Any thread may ask for it.

    A child keeps its parent's value alive and never touches it, so nothing of the parent's is finalized there.
    """

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._values: dict[int, Value] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return PerProcess, (self._make,)

    def get(self) -> Value:
        if (pid := os.getpid()) not in self._values:
            self._values.setdefault(pid, self._make())
        return self._values[pid]


def before_fork(hook: Callable[[], None]) -> Callable[[], None]:
    """Run `hook` in the parent, on the thread that is about to fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hook)
    return hook


def in_child(hook: Callable[[], None]) -> Callable[[], None]:
    """Run `hook` in every forked child, for what cannot wait until it is used: a descriptor, a signal handler."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)
    return hook
