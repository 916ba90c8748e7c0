"""Word of SIGTERM for other threads. Python runs a handler only on the main thread, which may be stuck outside it."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from tensorkeep.runtime import forks, threads
from tensorkeep.runtime.interrupts import on_main_thread

Listener = Callable[[], None]


class _Wakeups:
    """The socket that Python writes the numbers of signals to, and the thread that reads it for the process's life."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        # The descriptor that was there before, such as asyncio's, and a copy of it whose number nobody else can get.
        self.earlier, self.copy = -1, -1
        threads.thread("signals", self._read, daemon=True).start()

    def _read(self) -> None:
        while numbers := self._reader.recv(64):
            with suppress(OSError):
                os.write(self.copy, numbers)
            for listener in list(self.listeners) if signal.SIGTERM in numbers else ():
                listener()


_wakeups = forks.PerProcess(_Wakeups)
# Whether this process, or the one that it was forked from, has replaced the descriptor.
_is_installed = False


def subscribe(listener: Listener) -> None:
    """Call `listener`, which must not block, when SIGTERM comes for a handler in Python. Only the main thread can."""
    global _is_installed
    if not on_main_thread() or sys.platform == "win32":
        return
    wakeups = _wakeups.get()
    wakeups.listeners.append(listener)
    if not _is_installed:
        _is_installed = True
        wakeups.earlier = signal.set_wakeup_fd(wakeups.writer.fileno(), warn_on_full_buffer=False)
        with suppress(OSError):
            wakeups.copy = os.dup(wakeups.earlier)


def unsubscribe(listener: Listener) -> None:
    global _is_installed
    if not _is_installed:
        return
    wakeups = _wakeups.get()
    with suppress(ValueError):
        wakeups.listeners.remove(listener)
    if not wakeups.listeners and on_main_thread():
        _is_installed, copy, wakeups.copy = False, wakeups.copy, -1
        # A later one stays.
        current = signal.set_wakeup_fd(-1)
        with suppress(OSError, ValueError):
            signal.set_wakeup_fd(wakeups.earlier if current == wakeups.writer.fileno() else current)
        with suppress(OSError):
            os.close(copy)


@forks.in_child
def _uninstall_in_child() -> None:
    """A signal to a loader's worker is none to its parent."""
    global _is_installed
    if _is_installed:
        _is_installed = False
        signal.set_wakeup_fd(-1)
