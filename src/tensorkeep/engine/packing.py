"""Packed files: each chunk of a shard goes through its lossy codec and compression on its own.

Chunks keep the positions that they would have in a plain file, so staging, checksums and the planning of
reads are the same for both kinds. Only the last step before the store, and the first after it, differ.
"""

import itertools
import threading
from collections import Counter, defaultdict

import torch
import xxhash

from tensorkeep.engine import lossy
from tensorkeep.engine.write.layout import Layout, Spot
from tensorkeep.errors import StorageError
from tensorkeep.format import codecs, compression, dtypes, index
from tensorkeep.format.index import Packing, Shard
from tensorkeep.storage.store import PAGE, Writer

# Shorter chunks would save less than the time that it takes to try is worth.
_COMPRESS_FROM = 1 << 10


class Packer:
    """A writer that takes the blocks of a plain file, and overwrites each with what it sends on."""

    def __init__(self, writer: Writer, layout: Layout, file: int) -> None:
        self._writer, self._layout = writer, layout
        self._blocks = {block.start: block for block in layout.blocks if block.file == file}
        self._turn = threading.Condition()
        self._is_aborted = False
        # How far the plain file and the packed one have got, and what the latter has past a whole page.
        self._taken = self.size = 0
        self._tail = b""
        # By part: the length and checksum of each packed chunk.
        self._chunks: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
        self._lost: Counter[int] = Counter()
        self._counted: Counter[int] = Counter()

    def write(self, offset: int, block: memoryview) -> None:
        chunks = [
            (spot.part, *self._pack(spot, low, block[low - offset : high - offset]))
            for spot in self._blocks[offset].spots
            for low, high in index.chunks(max(spot.start, offset), min(spot.stop, offset + len(block)), spot.chunk)
        ]
        with self._turn:
            self._turn.wait_for(lambda: self._is_aborted or self._taken == offset)
            if self._is_aborted:
                raise StorageError("The file was given up.")
            start = self.size - len(self._tail)
            packed = memoryview(b"".join([self._tail, *(data for _, data, _ in chunks)]))
            # Direct I/O takes whole pages, so the rest goes with the next block.
            length = min(len(packed), len(block)) // PAGE * PAGE
            self._tail, self._taken, self.size = bytes(packed[length:]), offset + len(block), start + len(packed)
            for part, data, checksum in chunks:
                self._chunks[part].append((len(data), checksum))
            self._turn.notify_all()
        block[:length] = packed[:length]
        del chunks, packed
        self._writer.write(start, block[:length])

    def _pack(self, spot: Spot, start: int, chunk: memoryview) -> tuple[bytes | memoryview, bytes]:
        part = self._layout.parts[spot.part]
        data: bytes | memoryview = chunk
        dtype = part.dtype
        if part.codec:
            first, count = (start - spot.start) // dtype.itemsize, len(chunk) // dtype.itemsize
            cuts = lossy.shapes(part.codec, part.box, first, count)
            data, lost, counted = lossy.encode(chunk, part.codec, dtype, cuts, part.name)
            dtype = torch.uint8 if part.codec == "quantile_8bit" else torch.float16
            with self._turn:
                self._lost[spot.part] += lost
                self._counted[spot.part] += counted
        if self._layout.compress and len(data) >= _COMPRESS_FROM:
            data = compression.compress(data, dtype) or data
        return data, xxhash.xxh3_128_digest(data)

    def finish(self, size: int | None = None) -> None:
        for position, lost in self._lost.items():
            part = self._layout.parts[position]
            assert part.codec is not None
            codecs.check_lost(lost, self._counted[position], part.codec, part.name)
        self._writer.write(self.size - len(self._tail), memoryview(self._tail))
        self._writer.finish(self.size)

    def abort(self) -> None:
        with self._turn:
            self._is_aborted = True
            self._turn.notify_all()
        self._writer.abort()

    def packings(self, spots: list[Spot]) -> list[Packing]:
        """For the file's spots, in their order."""
        found, start = [], 0
        for spot in spots:
            part, chunks = self._layout.parts[spot.part], self._chunks[spot.part]
            bounds = list(itertools.accumulate((length for length, _ in chunks), initial=start))
            found.append(Packing(dtypes.NAMES[part.dtype], part.codec, bounds, b"".join(c for _, c in chunks)))
            start = bounds[-1]
        return found


def unpack(shard: Shard, start: int, data: memoryview, into: memoryview) -> None:
    """Fill `into` with the chunk whose plain bytes begin at `start`, from its packed bytes."""
    assert shard.packing is not None
    codec, dtype = shard.packing.codec, dtypes.named(shard.packing.dtype)
    if codec is None:
        if len(data) == len(into):
            into[:] = data
        else:
            compression.decompress(data, into)
        return
    cuts = lossy.shapes(codec, shard.box, (start - shard.start) // dtype.itemsize, len(into) // dtype.itemsize)
    if len(data) != (size := lossy.size(codec, dtype, cuts)):
        compressed, data = data, memoryview(bytearray(size))
        compression.decompress(compressed, data)
    lossy.decode(data, codec, dtype, cuts, into)
