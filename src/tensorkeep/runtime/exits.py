"""Threads while the interpreter exits: from `atexit`, and for a save that is in flight when the script ends."""

import atexit
import queue
import sys
import threading
from collections.abc import Callable

from tensorkeep.runtime.forks import PerProcess

# These versions start no thread once the script has ended, though they still wait for those that run.
REFUSES_LATE_THREADS = (3, 12) <= sys.version_info < (3, 12, 3)
# More than a save and its mirror have at once. They only sleep.
_SPARE_THREADS = 96


def is_in_exit_handler() -> bool:
    """Python has waited for all threads by then, and will not wait for a new one."""
    return threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()


def _start_spares() -> "queue.SimpleQueue[Callable[[], None]]":
    tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    for _ in range(_SPARE_THREADS):
        threading.Thread(target=serve, name="tensorkeep-spare", daemon=True).start()
    return tasks


_spares = PerProcess(_start_spares)


def prepare() -> None:
    """Call it while threads can still be started."""
    if REFUSES_LATE_THREADS:
        _spares.get()


class LateThread(threading.Thread):
    """A thread that runs on a spare one if it cannot be started. Any thread may wait for it."""

    _done: threading.Event | None = None

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError:
            done = self._done = threading.Event()
            _spares.get().put(lambda: self._run_late(done))
            if not self.daemon:
                _awaited.append(done)

    def _run_late(self, done: threading.Event) -> None:
        try:
            self.run()
        finally:
            done.set()

    @property
    def ident(self) -> int | None:
        return id(self) if self._done else super().ident

    def is_alive(self) -> bool:
        return not self._done.is_set() if self._done else super().is_alive()

    def join(self, timeout: float | None = None) -> None:
        if self._done:
            self._done.wait(timeout)
        else:
            super().join(timeout)


_awaited: list[threading.Event] = []


@atexit.register
def _wait_for_late_threads() -> None:
    while _awaited:
        _awaited.pop().wait()
