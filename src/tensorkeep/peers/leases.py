"""Checkpoints that are being read. Their files are held open, so a writer may prune them at any time.

Every call for a file of a checkpoint takes or renews its lease, so a reader has nothing to give back.
"""

import heapq
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from tensorkeep.engine.read.native import NativeSource
from tensorkeep.errors import NotFoundError
from tensorkeep.format.manifest import Manifest
from tensorkeep.format.tree import Read
from tensorkeep.peers.protocol import READ_THREADS
from tensorkeep.run import history
from tensorkeep.run.open_files import OpenFiles, files_of
from tensorkeep.runtime import threads
from tensorkeep.storage.store import Readable
from tensorkeep.wire import DHTExpiration, HeapEntry, ValueWithExpiration

# A checkpoint's folder and attempt.
_Key = tuple[str, str]


class OpenCheckpoint(OpenFiles):
    """The open files of one committed checkpoint. The server's threads share it."""

    def __init__(self, store: Readable, described: Manifest) -> None:
        super().__init__(store, files_of(store.list().files, described.attempt))
        self.threads, self._manifest = READ_THREADS, described
        # The calls that are using the files now.
        self.users = 0
        self._planning = threading.Lock()

    @cached_property
    def _source(self) -> NativeSource:
        return NativeSource(self, self._manifest)

    def fill(self, reads: Sequence[Read]) -> None:
        with self._planning:
            # This loads the indexes, which only one thread may do.
            self._source.plan(reads)
        self._source.read(reads)


class Leases:
    """The checkpoints that the server's threads hold open, and a thread that closes each when its lease ends.

    Past `most_files` open files, idle leases end early, the oldest first.
    """

    def __init__(self, seconds: float, most_files: int) -> None:
        self._seconds, self._most_files = seconds, most_files
        self._changed = threading.Condition()
        self._leases: dict[_Key, ValueWithExpiration[OpenCheckpoint]] = {}
        # One entry a lease. A renewal leaves it behind, and it catches up when it reaches the top.
        self._heap: list[HeapEntry[_Key]] = []
        self._is_closed = False
        threads.thread("leases", self._expire, daemon=True).start()

    def _renewed(self) -> DHTExpiration:
        return time.monotonic() + self._seconds

    @contextmanager
    def hold(self, store: Readable, attempt: str) -> Iterator[OpenCheckpoint]:
        key = store.location, attempt
        with self._changed:
            opened = self._leases[key].value if key in self._leases else self._take(key, store)
            opened.users += 1
        try:
            yield opened
        finally:
            with self._changed:
                opened.users -= 1
                self._leases[key] = ValueWithExpiration(opened, self._renewed())

    def _take(self, key: _Key, store: Readable) -> OpenCheckpoint:
        if (described := history.read_manifest(store)).attempt != key[1]:
            raise NotFoundError(f"{store.location} has no such checkpoint. It may have been saved again")
        files = sum(len(lease.value.readers) for lease in self._leases.values())
        for other, lease in sorted(self._leases.items(), key=lambda item: item[1].expiration_time):
            if files > self._most_files and not lease.value.users:
                files -= len(lease.value.readers)
                self._leases.pop(other).value.close()
        self._heap = [entry for entry in self._heap if entry.key in self._leases]
        heapq.heapify(self._heap)
        lease = self._leases[key] = ValueWithExpiration(OpenCheckpoint(store, described), self._renewed())
        heapq.heappush(self._heap, HeapEntry(lease.expiration_time, key))
        self._changed.notify()
        return lease.value

    def _expire(self) -> None:
        with self._changed:
            while not self._is_closed:
                if not self._heap or self._heap[0].expiration_time > time.monotonic():
                    self._changed.wait(self._heap[0].expiration_time - time.monotonic() if self._heap else None)
                    continue
                key = heapq.heappop(self._heap).key
                opened, until = self._leases[key]
                if opened.users or until > time.monotonic():
                    heapq.heappush(self._heap, HeapEntry(self._renewed() if opened.users else until, key))
                else:
                    self._leases.pop(key).value.close()

    def close(self) -> None:
        """No call may be running."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
            while self._leases:
                self._leases.popitem()[1].value.close()
