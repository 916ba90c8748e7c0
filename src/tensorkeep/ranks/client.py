"""The rendezvous store, used from threads that can be left behind.

Torch waits for a frozen host with no deadline, and deaf to Ctrl-C. So callers wait on a condition, and not in torch.
"""

import atexit
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from tensorkeep.compat.distributed import reconnect
from tensorkeep.runtime import interrupts, threads
from tensorkeep.runtime.forks import PerProcess

Result = TypeVar("Result")

# A TCPStore refuses values of more than 8 MB.
PART = 1 << 22
# A wait in torch that times out prints warnings, and costs the server a pass over all other waits. So none does.
_LONGEST_WAIT = timedelta(days=20)
_ABSENT = b"\xc1absent"

_running: PerProcess[set[Future[Any]]] = PerProcess(set)
# For each wait in the store: the call that ends it.
_waits: PerProcess[set[Callable[[], object]]] = PerProcess(set)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    _running.get().add(future)
    future.add_done_callback(_running.get().discard)
    threads.thread("exchange", run, daemon=True).start()
    return future


@atexit.register
def _let_threads_return() -> None:
    """One that comes back from torch while the interpreter ends would abort the process."""
    waits = _waits.get()
    for release in list(waits):
        waits.discard(release)
        in_background(release)
    futures.wait(list(_running.get()), timeout=1)


class Client:
    """Any thread may use it. Whoever changes what another thread may wait for calls `notify`."""

    def __init__(self, store: Any) -> None:
        # A connection of our own, so that no wait of the training code's can hold up ours. Nothing waits on this one.
        self.store = reconnect(store)
        self.changed = threading.Condition()
        self._idle: list[Any] = []

    def notify(self, *_: object) -> None:
        with self.changed:
            self.changed.notify_all()

    def start(self, work: Callable[[], Result]) -> Future[Result]:
        future = in_background(work)
        future.add_done_callback(self.notify)
        return future

    def wait(self, is_ready: Callable[[], object], seconds: float) -> bool:
        def is_over(seconds: float) -> bool:
            with self.changed:
                return bool(self.changed.wait_for(is_ready, min(seconds, threading.TIMEOUT_MAX)))

        if not interrupts.on_main_thread():
            return is_over(seconds)
        interrupts.wait(is_over, seconds)
        return is_over(0)

    def peek(self, key: str) -> bytes | None:
        """In one request, where `get` takes two and waits for a key that is missing.

        Not for a missing key that a rank may wait for: a TCPStore would wake that rank.
        """
        value: bytes = self.store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def await_key(self, key: str, filler: bytes | None = None) -> None:
        """Block until the store says that `key` exists. Whoever loses interest must create the key.

        If this process exits first, it sets the key to `filler`, and the wait ends with an error.
        """
        try:
            store = self._idle.pop()
        except IndexError:
            store = reconnect(self.store)
        waits, release = _waits.get(), partial(self.offer, key, filler or b"")
        if filler is not None:
            waits.add(release)
        try:
            store.wait([key], _LONGEST_WAIT)
            if filler is not None and release not in waits:
                raise dist.DistNetworkError("this process is exiting")
        finally:
            waits.discard(release)
            self._idle.append(store)

    def offer(self, key: str, value: bytes) -> bytes:
        """Set `key` unless it has a value, and return the one that it has then."""
        taken: bytes = self.store.compare_set(key, "", value)
        # Torch's server without libuv wakes nobody for that.
        self.wake(key)
        return taken

    def wake(self, key: str) -> None:
        """Create `key`, and leave it as it is if it exists."""
        self.store.append(key, b"")

    def put_rest(self, key: str, data: bytes) -> tuple[bytes, int]:
        """Store what is too much for one value beside `key`. Returns the first part, and the number of the others."""
        starts = range(PART, len(data), PART)
        for name, at in zip(rest_keys(key, len(starts)), starts, strict=True):
            self.store.set(name, data[at : at + PART])
        return data[:PART], len(starts)

    def join_rest(self, key: str, first: bytes, count: int) -> bytes:
        return b"".join([first, *map(self.store.get, rest_keys(key, count))])


def rest_keys(key: str, count: int) -> list[str]:
    return [f"{key}+{number}" for number in range(count)]
