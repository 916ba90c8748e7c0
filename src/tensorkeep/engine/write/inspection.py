"""Looking at a block's bytes: their checksums, and whether weights among them have diverged."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from tensorkeep.devices import memory
from tensorkeep.engine.write.layout import Block
from tensorkeep.format import index


class Inspection(NamedTuple):
    # Extent by extent.
    checksums: list[bytes]
    has_nan: bool


def inspect(block: Block, data: memoryview, sources: Sequence[memoryview | None] = ()) -> Inspection:
    """All that is done to a chunk is done while it is in the core's cache. It comes from its source first, if any."""
    base, checksums, has_nan = block.start, [], False
    for extent, source in itertools.zip_longest(block.extents, sources):
        found, first = [], extent.start
        for low, high in index.chunks(max(first, base), min(extent.stop, block.stop), extent.chunk):
            chunk = data[low - base : high - base]
            if source:
                memory.copy_bytes(chunk, source[low - first : high - first])
            found.append(xxhash.xxh3_128_digest(chunk))
            if extent.watched and not has_nan:
                has_nan = memory.has_diverged(chunk, *extent.watched)
        checksums.append(b"".join(found))
    small = (memory.has_diverged(data[low - base : high - base], *search) for low, high, search in block.watched)
    return Inspection(checksums, has_nan or any(small))
