"""Hands the GIL to a save's threads sooner, beside a training thread that runs pure Python."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkeep.runtime import forks

# Python's own interval is 5 ms, which a save would wait after each of some thousand system calls.
INTERVAL = 2**-13

_lock = threading.Lock()
_users = 0
_usual = INTERVAL


@contextmanager
def quick() -> Iterator[None]:
    """Shorten the switch interval. It counts only while a thread waits for the GIL, so it adds no switches of ours."""
    global _users, _usual
    with _lock:
        if not _users:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual, INTERVAL))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _put_back()


def _put_back() -> None:
    # Unless the program has chosen a longer one meanwhile.
    if sys.getswitchinterval() <= INTERVAL:
        # Python rounds down to microseconds.
        sys.setswitchinterval(_usual + 5e-7)


@forks.in_child
def _forget() -> None:
    global _lock, _users
    if _users:
        _put_back()
    _lock, _users = threading.Lock(), 0
