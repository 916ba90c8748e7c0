"""The bytes of the tensors to be exported, read a batch ahead of the writer."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tensorkeep.devices.arena import BLOCK, Slot
from tensorkeep.engine.read.source import Source
from tensorkeep.foreign import on_demand
from tensorkeep.format.tree import Read, Stored

_BATCH = 4 * BLOCK
_ALIGNMENT = 16


class Item(NamedTuple):
    """A stored tensor, and the dtype that it is written in."""

    stored: Stored
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.stored.size // self.stored.dtype.itemsize * self.dtype.itemsize


# Hands the next item's bytes to the given call, piece by piece.
Feed = Callable[[Item, Callable[[memoryview], object]], None]


def _batches(items: Iterable[Item]) -> Iterator[tuple[list[Read], list[tuple[Item, memoryview]]]]:
    """They use two buffers in turn."""
    room, other = Slot(_BATCH).view, Slot(_BATCH).view
    reads: list[Read] = []
    pieces, used = [], 0
    for item in items:
        done = 0
        while done < item.size:
            piece = room[used : used + item.size - done]
            reads += on_demand.reads(item.stored, item.dtype, done, piece)
            pieces.append((item, piece))
            done, used = done + len(piece), used + len(piece) + -len(piece) % _ALIGNMENT
            if used == _BATCH:
                yield reads, pieces
                room, other, reads, pieces, used = other, room, [], [], 0
    yield reads, pieces


@contextmanager
def feeding(source: Source, items: list[Item], advance: Callable[[int], None]) -> Iterator[Feed]:
    """The items must be asked for in this order."""
    for item in items:
        source.check(item.stored)

    def ready(reader: ThreadPoolExecutor) -> Iterator[tuple[Item, memoryview]]:
        earlier: list[tuple[Item, memoryview]] = []
        for reads, pieces in _batches(items):
            reading = reader.submit(source.read, reads)
            yield from earlier
            reading.result()
            earlier = pieces
        yield from earlier

    def feed(item: Item, write: Callable[[memoryview], object]) -> None:
        left = item.size
        while left:
            owner, piece = next(pieces)
            assert owner == item
            write(piece)
            advance(len(piece))
            left -= len(piece)

    with ThreadPoolExecutor(1, "tensorkeep-export") as reader:
        pieces = ready(reader)
        yield feed
