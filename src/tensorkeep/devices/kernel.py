"""Copies, hashes and searches many megabytes in one call.

Each time a background thread takes the GIL, it or the training thread waits. `_kernel.c` takes it once for a whole
list of jobs. An install with no C compiler lacks that, and does the same here, with the GIL taken for each chunk.
"""

from contextlib import suppress
from functools import cache

import numpy as np
import torch
import xxhash

from tensorkeep.compat.hashing import xxh3_128_address
from tensorkeep.devices import memory
from tensorkeep.format import index

# The bytes in an element, and the lowest bits that count as diverged: read as a signed number, and as an unsigned one.
Search = tuple[int, int, int]
NO_SEARCH = (0, 0, 0)
# The target, the source to copy into it first, its position in its file, the size of a chunk, and what to search for.
# Chunks are cut at the multiples of their size in the file. With a size of 0, nothing is hashed.
Job = tuple[memoryview, memoryview | None, int, int, Search]

# The bytes of a real number and the bits of its infinity. NaN is above that.
_INFINITY = {
    **dict.fromkeys((torch.float16, torch.complex32), (2, 0x7C << 8)),
    torch.bfloat16: (2, 0x7F80),
    **dict.fromkeys((torch.float32, torch.complex64), (4, 0x7F8 << 20)),
    **dict.fromkeys((torch.float64, torch.complex128), (8, 0x7FF << 52)),
}


@cache
def search_for(dtype: torch.dtype, allows_minus_infinity: bool) -> Search | None:
    """For NaN and infinity. `None` for a dtype that only torch can search."""
    if dtype not in _INFINITY:
        return None
    width, infinity = _INFINITY[dtype]
    return width, infinity, (1 << 8 * width - 1) + infinity + allows_minus_infinity


def run_in_python(jobs: list[Job]) -> tuple[list[bytes], bool]:
    checksums, has_diverged = [], False
    for target, source, position, chunk, (width, positive, negative) in jobs:
        end, own = position + len(target), []
        # All that is done to a chunk is done while it is in the core's cache.
        for start, stop in index.chunks(position, end, chunk or end):
            data = target[start - position : stop - position]
            if source is not None:
                memory.copy_bytes(data, source[start - position : stop - position])
            if chunk:
                own.append(xxhash.xxh3_128_digest(data))
            if width and not has_diverged:
                signed, unsigned = (int(np.frombuffer(data, f"{kind}{width}").max()) for kind in "iu")
                has_diverged = signed >= positive or unsigned >= negative
        checksums.append(b"".join(own))
    return checksums, has_diverged


def run(jobs: list[Job]) -> tuple[list[bytes], bool]:
    """For each job the checksums of its chunks, end to end; and whether a search has found anything.

    The compiled kernel raises `OSError` if a read-only source is a mapped file that can no longer be read.
    """
    return _kernel.run(jobs, HASH_ADDRESS) if HASH_ADDRESS else run_in_python(jobs)


# `None` unless the compiled kernel is in use.
HASH_ADDRESS = None
with suppress(ImportError):
    from tensorkeep.devices import _kernel  # type: ignore[attr-defined]

    HASH_ADDRESS = xxh3_128_address()
