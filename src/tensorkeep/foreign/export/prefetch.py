"""The bytes of the tensors to be exported, read a batch ahead of the writer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from tensorkeep.devices.arena import BLOCK, Slot
from tensorkeep.foreign import on_demand
from tensorkeep.foreign.export.output import Background
from tensorkeep.format.tree import Read, Stored
from tensorkeep.state.hub.derived import Tensors

_BATCH = 4 * BLOCK
_ALIGNMENT = 16


@dataclass(frozen=True)
class OutputTensor:
    """A stored tensor, and the dtype that it is written in. It stands for the tensor in the values to be written."""

    stored: Stored
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return self.stored.size // self.stored.dtype.itemsize * self.dtype.itemsize


# Hands the next item's bytes to the given call, piece by piece.
Feed = Callable[[OutputTensor, Callable[[memoryview], object]], None]


def _batches(items: Iterable[OutputTensor]) -> Iterator[tuple[list[Read], list[tuple[OutputTensor, memoryview]]]]:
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
def prefetching(source: Tensors, items: list[OutputTensor], advance: Callable[[int], None]) -> Iterator[Feed]:
    """The items must be asked for in this order."""
    for item in items:
        source.check(item.stored)

    def ready() -> Iterator[tuple[OutputTensor, memoryview]]:
        earlier: list[tuple[OutputTensor, memoryview]] = []
        for reads, pieces in _batches(items):
            reader.start(partial(source.read, reads))
            yield from earlier
            reader.wait()
            earlier = pieces
        yield from earlier

    def feed(item: OutputTensor, write: Callable[[memoryview], object]) -> None:
        left = item.size
        while left:
            owner, piece = next(pieces)
            assert owner == item
            write(piece)
            advance(len(piece))
            left -= len(piece)

    with Background("export") as reader:
        pieces = ready()
        yield feed
