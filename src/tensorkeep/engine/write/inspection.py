"""Looking at a block's bytes: their checksums, and whether weights among them have diverged."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tensorkeep.devices import kernel, memory
from tensorkeep.engine.write.layout import Block, Watched


class Inspection(NamedTuple):
    # Extent by extent.
    checksums: list[bytes]
    has_nan: bool


def inspect(block: Block, data: memoryview, sources: Sequence[memoryview | None] = ()) -> Inspection:
    """In one call of the kernel. An extent's bytes are first copied from its source, if it has one."""
    base, jobs = block.start, list[kernel.Job]()
    left_to_torch: list[tuple[memoryview, Watched]] = []

    def add(start: int, stop: int, source: memoryview | None, chunk: int, watched: Watched | None) -> None:
        target, search = data[start - base : stop - base], watched and kernel.search_for(*watched)
        if watched and not search:
            left_to_torch.append((target, watched))
        jobs.append((target, source, start, chunk, search or kernel.NO_SEARCH))

    for extent, source in itertools.zip_longest(block.extents, sources):
        start, stop = max(extent.start, base), min(extent.stop, block.stop)
        add(start, stop, source and source[start - extent.start : stop - extent.start], extent.chunk, extent.watched)
    for start, stop, watched in block.watched:
        add(start, stop, None, 0, watched)
    checksums, has_nan = kernel.run(jobs)
    has_nan = has_nan or any(memory.has_diverged(part, *watched) for part, watched in left_to_torch)
    return Inspection(checksums[: len(block.extents)], has_nan)
