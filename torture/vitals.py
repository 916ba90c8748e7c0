"""Signs that a process has leaked something, or hangs."""

import ctypes
import fcntl
import gc
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from torture.harness.processes import PATIENCE, Hung, Ranks

# Seconds for which no thread has run or been ready to, after which none is taken to run again.
_STILL = 1.5


class Usage(NamedTuple):
    memory: int
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Usage":
        """Of this process, once its other threads are gone or stuck, and it has given back what it no longer uses."""
        process, watch = psutil.Process(), _Watch(os.getpid())
        while process.num_threads() > 1 and not watch.verdict():
            time.sleep(0.002)
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        memory = process.memory_info()
        # Python also counts a thread that was made and never ran.
        return cls(memory.rss - memory.shared, max(process.num_threads(), threading.active_count()), process.num_fds())

    def leaks_since(self, before: "Usage") -> list[str]:
        """Memory is too unsteady to be judged by two looks."""
        counts = {"threads": self.threads - before.threads, "descriptors": self.descriptors - before.descriptors}
        return [f"{count} more {name}" for name, count in counts.items() if count > 0]


def is_locked(root: Path) -> bool:
    descriptor = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def call(process: Ranks, method: str, *arguments: object) -> Any:
    """`Ranks.call` for one process. A deadlock is `Hung` within seconds, and a slow machine is waited for."""
    process.start(method, *arguments)
    watch = _Watch(process.pids[0])
    while True:
        try:
            return process.results(_STILL / 4)[0]
        except Hung:
            if verdict := watch.verdict():
                raise Hung(verdict) from None


class _Watch:
    """On the threads of a process and of its children, but for the one that is watching."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seen: object = None
        self._started = self._moved = time.monotonic()

    def verdict(self) -> str | None:
        """Why it is no use to wait any longer."""
        now, before, self._seen = time.monotonic(), self._seen, self._sleepers(self._pid)
        if not before or self._seen != before:
            self._moved = now
        if now - self._moved > _STILL:
            return "all of its threads wait for ever"
        return f"no answer in {PATIENCE:g} s" if now - self._started > PATIENCE else None

    @staticmethod
    def _sleepers(pid: int) -> list[tuple[int, tuple[int, int]]] | None:
        """How often each thread has run, if all of them are asleep."""
        with suppress(psutil.NoSuchProcess):
            family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
            ids = {thread.id for process in family for thread in process.threads()} - {threading.get_native_id()}
            threads = list(map(psutil.Process, sorted(ids)))
            if all(thread.status() == psutil.STATUS_SLEEPING for thread in threads):
                return [(thread.pid, thread.num_ctx_switches()) for thread in threads]
        return None
