"""Tensors that are still in another tool's files."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from tensorkeep import devices
from tensorkeep.devices import memory
from tensorkeep.devices.arena import BLOCK
from tensorkeep.foreign.regions import Cursor, Region
from tensorkeep.format import boxes
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.strides import row_by_row

# A tensor with a stride of 0 may claim any size. Past this, it must have bytes to show for it.
_EXPANDED_LIMIT = 1 << 30


@dataclass(frozen=True)
class View:
    """A strided tensor whose first element is at byte `start` of a region. Tied tensors have equal views."""

    region: Region
    start: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    is_conj: bool = False
    is_neg: bool = False

    def __post_init__(self) -> None:
        numbers = (self.start, *self.shape, *self.strides)
        if not isinstance(self.dtype, torch.dtype) or not all(type(n) is int and 0 <= n < 1 << 62 for n in numbers):
            raise ValueError("a tensor's description is not valid")
        if self.span and self.start + self.span > self.region.size:
            raise ValueError(f"a tensor of shape {list(self.shape)} has more elements than its storage")
        if self.count * self.dtype.itemsize > max(self.span, _EXPANDED_LIMIT):
            raise ValueError(f"a tensor of shape {list(self.shape)} repeats its elements to over the limit of 1 GiB")

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The bytes from the first element to past the last."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.count else 0

    @property
    def pieces(self) -> "Pieces":
        return [(boxes.whole(self.shape), partial(_known, self))]

    def cut(self, box: Box) -> "View":
        skip = sum(at * stride for at, stride in zip(box.offset, self.strides, strict=True))
        return replace(self, start=self.start + skip * self.dtype.itemsize, shape=box.size)

    def tiles(self, into: torch.Tensor) -> Iterator[tuple["View", torch.Tensor]]:
        """Parts that each lie within a block's length of the file, with their parts of `into`."""
        if self.span <= BLOCK:
            yield self, into
            return
        dim = max(range(len(self.shape)), key=lambda d: self.strides[d] * (self.shape[d] > 1))
        step = min(max(BLOCK // (self.strides[dim] * self.dtype.itemsize), 1), self.shape[dim] - 1)
        parts = -(-self.shape[dim] // step)
        for part in range(parts):
            if (box := boxes.cut(boxes.whole(self.shape), dim, parts, part)).volume:
                yield from self.cut(box).tiles(into.narrow(dim, box.offset[dim], box.size[dim]))

    def read(self, into: torch.Tensor, cursor: Cursor) -> None:
        data, target = self.region.read(self.start, self.span, cursor), memory.bytes_of(into)
        is_plain = self.strides == row_by_row(self.shape) and not self.is_conj and not self.is_neg
        if is_plain and into.dtype == self.dtype and target is not None:
            memory.copy_bytes(target, data)
            return
        found = memory.as_tensor(data, self.dtype).as_strided(self.shape, self.strides)
        found = found.conj() if self.is_conj else found
        devices.of(into.device).copy_in(into, found.neg() if self.is_neg else found)


# Each box of a tensor, and the call that finds its bytes, which may take a read.
Pieces = list[tuple[Box, Callable[[Cursor], View]]]


@dataclass(frozen=True, eq=False)
class JoinedTensor:
    """A tensor that ranks wrote in pieces. They are worked out when it is first read: there may be millions."""

    dtype: torch.dtype
    shape: Shape
    find: Callable[[], Pieces]

    @cached_property
    def pieces(self) -> Pieces:
        return self.find()


LazyTensor = View | JoinedTensor


def dense(region: Region, start: int, dtype: torch.dtype, shape: Shape) -> View:
    return View(region, start, dtype, shape, row_by_row(shape))


def _known(view: View, cursor: Cursor) -> View:
    return view


def concatenated(flats: Sequence[View], start: int, shape: Shape) -> Pieces:
    """The pieces of the tensor that begins at element `start` of the one-dimensional `flats` put end to end."""
    pieces: Pieces = []
    whole, low = boxes.whole(shape), -start
    for flat in flats:
        at = max(low, 0)
        for box in whole.runs(at, min(low + flat.count, whole.volume)):
            view = dense(flat.region, flat.start + (at - low) * flat.dtype.itemsize, flat.dtype, box.size)
            pieces.append((box, partial(_known, view)))
            at += box.volume
        low += flat.count
    return pieces


def number(leaf: object, cursor: Cursor) -> int | None:
    """A count that was saved as an int, or as a tensor of one."""
    if isinstance(leaf, JoinedTensor) and math.prod(leaf.shape) == 1:
        leaf = leaf.pieces[0][1](cursor)
    if isinstance(leaf, View) and leaf.count == 1 and leaf.dtype in (torch.int32, torch.int64):
        leaf.read(into := torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu"), cursor)
        leaf = into.item()
    if isinstance(leaf, np.integer):
        leaf = int(leaf)
    return leaf if type(leaf) is int and 0 <= leaf < 2**63 else None
