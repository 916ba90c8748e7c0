"""How the blocks of one file are stored: as they are, packed, or not at all because the file is shared."""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import xxhash

from tensorkeep.engine.write.layout import Block, Extent, Layout
from tensorkeep.errors import StorageError
from tensorkeep.format import codecs, dtypes, index, manifest, packing
from tensorkeep.format.index import File, Packing
from tensorkeep.storage.store import PAGE, Writable, Writer

# A file's entry in the index, and how each of its extents is packed.
Description = tuple[File, Sequence[Packing | None]]


class Sink(Protocol):
    """One file of a save. Several threads write its blocks, and take them up in order."""

    def write(self, block: Block, data: memoryview) -> bool:
        """Store the block, and return whether `finish` is due. `data` may be overwritten, but not kept."""

    def finish(self) -> None:
        """Make the file durable."""

    def abort(self) -> None:
        """Give up on the file, unless it is finished. Wakes threads that wait in `write`, and does not raise."""

    def describe(self) -> Description: ...


def create(layout: Layout, file: int, store: Writable, name: str) -> Sink:
    """The sink of a file that is written. It touches the store only when its first block comes."""
    return (PackedSink if file in layout.packed else PlainSink)(layout, file, store, name)


class PlainSink:
    """A safetensors file: the blocks as they are. Any thread may call it."""

    def __init__(self, layout: Layout, file: int, store: Writable, name: str) -> None:
        self._layout, self._file, self._store, self._name = layout, file, store, name
        self._lock = threading.Lock()
        self._writer: Writer | None = None
        self._unwritten = layout.sizes[file]
        self._is_aborted = False

    def write(self, block: Block, data: memoryview) -> bool:
        self._put(self._open(), block, data)
        with self._lock:
            self._unwritten -= len(data)
            return not self._unwritten

    def finish(self) -> None:
        self._complete(self._open())
        self._writer = None

    def abort(self) -> None:
        # Without the lock, which is held while the store creates the file.
        self._is_aborted = True
        if writer := self._writer:
            writer.abort()

    def describe(self) -> Description:
        layout, file = self._layout, self._file
        return File(layout.sizes[file], manifest.seal(layout.headers[file])), [None] * len(layout.extents[file])

    def _open(self) -> Writer:
        with self._lock:
            if self._writer is None:
                self._writer = self._store.create(self._name, self._layout.sizes[self._file])
        # A failure in the meantime has not reached this writer.
        if self._is_aborted:
            self._writer.abort()
        return self._writer

    def _put(self, writer: Writer, block: Block, data: memoryview) -> None:
        writer.write(block.start, data)

    def _complete(self, writer: Writer) -> None:
        writer.finish()


class PackedSink(PlainSink):
    """A packed file. Threads pack their blocks side by side, and then take turns to claim a place in the file."""

    def __init__(self, layout: Layout, file: int, store: Writable, name: str) -> None:
        super().__init__(layout, file, store, name)
        self._turn = threading.Condition()
        # How far the plain file and the packed one have got, and what the latter has past a whole page.
        self._taken = self._size = 0
        self._tail = b""
        # By part: the length and checksum of each packed chunk.
        self._chunks: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
        self._lost: Counter[int] = Counter()
        self._counted: Counter[int] = Counter()

    def abort(self) -> None:
        super().abort()
        with self._turn:
            self._turn.notify_all()

    def describe(self) -> Description:
        found, start = [], 0
        for extent in self._layout.extents[self._file]:
            part, chunks = self._layout.parts[extent.part], self._chunks[extent.part]
            bounds = list(itertools.accumulate((length for length, _ in chunks), initial=start))
            found.append(Packing(dtypes.NAMES[part.dtype], part.codec, bounds, b"".join(c for _, c in chunks)))
            start = bounds[-1]
        return File(self._size, manifest.seal(b""), packed=True), found

    def _put(self, writer: Writer, block: Block, data: memoryview) -> None:
        base = block.start
        chunks = [
            (extent.part, *self._pack(extent, low, data[low - base : high - base]))
            for extent in block.extents
            for low, high in index.chunks(max(extent.start, base), min(extent.stop, block.stop), extent.chunk)
        ]
        with self._turn:
            self._turn.wait_for(lambda: self._is_aborted or self._taken == base)
            if self._is_aborted:
                raise StorageError("The file was given up.")
            start = self._size - len(self._tail)
            packed = memoryview(b"".join([self._tail, *(stored for _, stored, _ in chunks)]))
            # Direct I/O takes whole pages, so the rest goes with the next block.
            length = min(len(packed), len(data)) // PAGE * PAGE
            self._tail, self._taken, self._size = bytes(packed[length:]), block.stop, start + len(packed)
            for part, stored, checksum in chunks:
                self._chunks[part].append((len(stored), checksum))
            self._turn.notify_all()
        data[:length] = packed[:length]
        del chunks, packed
        writer.write(start, data[:length])

    def _pack(self, extent: Extent, start: int, chunk: memoryview) -> tuple[bytes | memoryview, bytes]:
        part = self._layout.parts[extent.part]
        data: bytes | memoryview = chunk
        if part.codec:
            data, lost, counted = packing.encode(
                chunk, start - extent.start, part.box, part.dtype, part.codec, part.name
            )
            with self._turn:
                self._lost[extent.part] += lost
                self._counted[extent.part] += counted
        if self._layout.compress:
            data = packing.compress(data, part.dtype, part.codec)
        return data, xxhash.xxh3_128_digest(data)

    def _complete(self, writer: Writer) -> None:
        for position, lost in self._lost.items():
            part = self._layout.parts[position]
            assert part.codec is not None
            codecs.check_lost(lost, self._counted[position], part.codec, part.name)
        writer.write(self._size - len(self._tail), memoryview(self._tail))
        writer.finish(self._size)


@dataclass(frozen=True)
class SharedSink:
    """A file that the store has taken over from the last checkpoint, so its blocks are dropped."""

    description: Description

    def write(self, block: Block, data: memoryview) -> bool:
        return False

    def finish(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def describe(self) -> Description:
        return self.description
