"""The calls by which a peer's files are read. The bytes go as they are stored, and the reader verifies them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing

from tensorkeep.devices.arena import Slot
from tensorkeep.errors import NotFoundError
from tensorkeep.format.manifest import METADATA_LIMIT, Count
from tensorkeep.peers import protocol
from tensorkeep.peers.protocol import Length, Range
from tensorkeep.peers.server import Method, plain
from tensorkeep.run import history
from tensorkeep.storage.store import Readable, Reader
from tensorkeep.storage.verified import Scratch

# The store to read a file of a folder from. It raises `NotFoundError` for one that is not to be read.
Lend = Callable[[str | None, str], AbstractContextManager[Readable]]

# How many reads of the store one call has under way, and their size.
_SLOTS = 4
_RUN = 1 << 22


def folder_of(root: Readable, folder: str | None) -> Readable:
    """Only a checkpoint's name leads anywhere."""
    if folder is None:
        return root
    if history.step_of(folder) is None:
        raise NotFoundError("There is no such checkpoint.")
    return root.child(folder)


def file_calls(lend: Lend) -> dict[str, Method]:
    # A call stays on one thread until its last reply is sent.
    scratches = [Scratch(protocol.LARGEST_READ, lambda size: Slot(size).view) for _ in range(_SLOTS)]

    def size(folder: str | None, name: str) -> Iterable[bytes]:
        with lend(folder, name) as store, closing(store.open(name)) as reader:
            return plain(reader.size)

    def get(folder: str | None, name: str, limit: Count) -> Iterable[bytes]:
        if name.endswith((".safetensors", ".packed")):
            limit = min(limit, protocol.LARGEST_READ)
        with lend(folder, name) as store:
            return protocol.byte_parts(memoryview(store.get(name, min(limit, METADATA_LIMIT))))

    def read(folder: str | None, name: str, offset: Count, length: Length) -> Iterator[bytes]:
        with lend(folder, name) as store, closing(store.open(name)) as reader:
            (data,) = _cut(reader, [(offset, length)], scratches[0].view)
        # Each part is a whole message, which both ends can check and copy while it is in the cache.
        for start in range(0, len(data), protocol.PART):
            yield from protocol.byte_parts(data[start : start + protocol.PART])

    def ranges(folder: str | None, name: str, wanted: list[Range]) -> Iterator[bytes]:
        """A reply for each range, with its bytes alone. The file is read ahead of the sending."""
        with lend(folder, name) as store, closing(store.open(name)) as reader, ThreadPoolExecutor(_SLOTS) as pool:
            reading: deque[Future[list[memoryview]]] = deque()
            for run, scratch in zip(_runs(wanted), itertools.cycle(scratches)):
                reading.append(pool.submit(_cut, reader, run, scratch.view))
                if len(reading) == _SLOTS:
                    yield from map(bytes, reading.popleft().result())
            for future in reading:
                yield from map(bytes, future.result())

    return {"size": size, "get": get, "read": read, "ranges": ranges}


def _runs(ranges: list[Range]) -> list[list[Range]]:
    """Ranges that follow on, joined into what is worth one read of the store."""
    runs: list[list[Range]] = []
    end = None
    for offset, length in ranges:
        if offset != end or offset + length - runs[-1][0][0] > _RUN:
            runs.append([])
        runs[-1].append((offset, length))
        end = offset + length
    return runs


def _cut(reader: Reader, run: list[Range], scratch: memoryview) -> list[memoryview]:
    start = run[0][0]
    data = reader.read(min(start, reader.size), sum(length for _, length in run), scratch)
    return [data[offset - start :][:length] for offset, length in run]
