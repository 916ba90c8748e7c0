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

# Seconds for which a deadlock is watched, and for which a thread that has done its work may linger.
_STILL = 1.0
_LINGER = 10.0


class Usage(NamedTuple):
    memory: int
    threads: int
    descriptors: int

    @classmethod
    def now(cls, threads: int = 1) -> "Usage":
        """Of this process, once it has no more than `threads`, and has given back what it no longer uses."""
        process, deadline = psutil.Process(), time.monotonic() + _LINGER
        while process.num_threads() > threads and time.monotonic() < deadline:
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
    deadline, before = time.monotonic() + PATIENCE, None
    while True:
        try:
            return process.results(_STILL)[0]
        except Hung:
            now = _sleepers(process.pids[0])
            if now and now == before:
                raise Hung("all of its threads wait for ever") from None
            if time.monotonic() > deadline:
                raise Hung(f"no answer in {PATIENCE:g} s") from None
            before = now


def _sleepers(pid: int) -> list[tuple[int, tuple[int, int]]] | None:
    """How often each thread of a process and its children has run, if all of them are asleep."""
    with suppress(psutil.NoSuchProcess):
        family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
        threads = [psutil.Process(thread.id) for process in family for thread in process.threads()]
        if all(thread.status() == psutil.STATUS_SLEEPING for thread in threads):
            return [(thread.pid, thread.num_ctx_switches()) for thread in threads]
    return None
