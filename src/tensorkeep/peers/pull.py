"""One of a peer's checkpoints as a source. The spans that a read plans come in long streams, ahead of their turn.

A stream carries the file's bytes and nothing else, since the stored checksums cover them. Whatever goes wrong
with one is left to the ordinary reads, which wait for a lost connection and tell the wire's damage from the disk's.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn

from tensorkeep.engine.read import spans
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format.index import Shard
from tensorkeep.format.manifest import Manifest
from tensorkeep.format.tree import Read
from tensorkeep.peers import protocol
from tensorkeep.peers.calls import PeerClient, UnknownCall
from tensorkeep.peers.protocol import Range
from tensorkeep.runtime.threads import cores
from tensorkeep.storage.store import Readable, Reader

Stream = Callable[[list[Range]], Generator[bytes, None, None]]

# A call holds one of the server's threads, which other readers wait for.
_RANGES_IN_A_CALL = 64


class _StreamedReader:
    """A file of which each of `ranges` is read once. Several threads may take them, not quite in their order."""

    def __init__(self, reader: Reader, ranges: list[Range], stream: Stream) -> None:
        self._reader, self.size, self.stamp = reader, reader.size, reader.stamp
        self._coming = _arrivals(ranges, stream)
        self._arrived: dict[Range, bytes | None] = {}
        self._lock = threading.Lock()

    def read(self, offset: int, length: int, scratch: memoryview) -> memoryview:
        with self._lock:
            while (offset, length) not in self._arrived and (arrival := next(self._coming, None)):
                self._arrived.update([arrival])
            data = self._arrived.pop((offset, length), None)
        return self._reader.read(offset, length, scratch) if data is None else memoryview(data)

    def read_cached(self, offset: int, into: memoryview) -> bool:
        return False

    def close(self) -> None:
        self._coming.close()
        self._reader.close()


def _arrivals(ranges: list[Range], stream: Stream) -> Generator[tuple[Range, bytes | None], None, None]:
    """Each range with its bytes. The one at which a call breaks off has none, and a new call starts after it."""
    done = 0
    while asked := ranges[done : done + _RANGES_IN_A_CALL]:
        with closing(stream(asked)) as replies:
            for wanted in asked:
                done += 1
                yield wanted, (data := next(replies, None))
                if data is None:
                    break


class PeerSource(NativeSource):
    """A checkpoint on a peer, read through streams. One thread calls it at a time."""

    def __init__(self, store: Readable, described: Manifest, client: PeerClient, folder: str | None) -> None:
        super().__init__(store, described)
        self._client, self._folder, self._span = client, folder, protocol.PART
        self._ordinary = NativeSource(store, described)

    def read(self, reads: Sequence[Read]) -> None:
        with suppress(CorruptError, NotFoundError, UnknownCall):
            return self._stream(self.plan(reads))
        self._ordinary.read(reads)

    def _stream(self, plan: list[spans.Span]) -> None:
        ranges = defaultdict(list)
        for span in plan:
            start, stop = span.stored()
            ranges[span.file].append((start, stop - start))

        def open_file(name: str) -> Reader:
            return _StreamedReader(
                self.metadata.open(name), ranges[name], partial(self._client.stream, "ranges", self._folder, name)
            )

        def on_damage(name: str, shard: Shard) -> NoReturn:
            raise self._damage(name, shard)

        # gRPC's own threads need as much of the processor as these.
        spans.read(plan, open_file, on_damage, min(-(-cores() // 2), self.store.threads))
