"""The work on one block in the arena: filling it from the live tensors, and looking at what it holds."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import xxhash

from tensorkeep.devices import cuda, memory
from tensorkeep.devices.arena import Slot
from tensorkeep.engine.write.layout import Block, Spot
from tensorkeep.format import index


class Findings(NamedTuple):
    # Spot by spot.
    checksums: list[bytes]
    has_nan: bool


def fill(
    block: Block, slot: Slot, header: bytes, tensors: list[torch.Tensor], streams: cuda.Streams
) -> Findings | None:
    """Copy the block into `slot`. Where training does not wait for that, it is inspected on the way."""
    head = header[block.start : block.stop]
    slot.view[: len(head)] = head

    def move(spot: Spot, start: int, stop: int) -> None:
        memory.move(
            slot.address + start - block.start, tensors[spot.part].data_ptr() + start - spot.start, stop - start
        )

    if block.deferred and all(memory.is_flat(tensors[spot.part]) for spot in block.spots):
        return inspect(block, slot.view, move)
    for spot in block.spots:
        tensor, start, stop = tensors[spot.part], max(spot.start, block.start), min(spot.stop, block.stop)
        if memory.is_flat(tensor):
            move(spot, start, stop)
        elif tensor.is_cuda:
            slot.pin()
            memory.gather(tensor, start - spot.start, slot.view[start - block.start : stop - block.start], streams.copy)
        else:
            memory.gather(tensor, start - spot.start, slot.view[start - block.start : stop - block.start])
    return None


def inspect(block: Block, data: memoryview, bring: Callable[[Spot, int, int], None] | None = None) -> Findings:
    """All that is done to a chunk is done while it is in the core's cache. `bring` puts it into `data` first."""
    base, checksums, has_nan = block.start, [], False
    for spot in block.spots:
        found = []
        for low, high in index.chunks(max(spot.start, base), min(spot.stop, block.stop), spot.chunk):
            if bring:
                bring(spot, low, high)
            chunk = data[low - base : high - base]
            found.append(xxhash.xxh3_128_digest(chunk))
            if spot.watched and not has_nan:
                has_nan = memory.has_nan(chunk, spot.watched)
        checksums.append(b"".join(found))
    small = (memory.has_nan(data[low - base : high - base], dtype) for low, high, dtype in block.watched)
    return Findings(checksums, has_nan or any(small))
