"""Going through tensors of any size in a little memory: large ones are cut, and small ones are read together."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

import torch

from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.read.source import Source
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import Read, Stored

Item = TypeVar("Item")

# So many elements stay in the processor's cache as float64.
SLICE = 1 << 16
_ALIGNMENT = 16


def batches(wanted: Iterable[tuple[Item, Box]], limit: int) -> Iterator[list[tuple[Item, Box]]]:
    """The elements of the boxes, in order, as lists of smaller boxes with up to `limit` elements in all."""
    batch: list[tuple[Item, Box]] = []
    room = limit
    for item, box in wanted:
        for start in range(0, box.volume, limit):
            stop = min(start + limit, box.volume)
            if stop - start > room:
                yield batch
                batch, room = [], limit
            batch += [(item, run) for run in box.runs(start, stop)]
            room -= stop - start
    if batch:
        yield batch


class Buffer:
    """Memory that is used for one batch after another, since fresh pages cost more than the reading."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, forms: list[tuple[torch.dtype, int]]) -> list[torch.Tensor]:
        """A flat tensor for each dtype and length. They are good until the next call."""
        sizes = [dtype.itemsize * length for dtype, length in forms]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        if len(self._bytes) < sum(padded):
            self._bytes = torch.empty(sum(padded), dtype=torch.uint8, device="cpu")
        parts = self._bytes[: sum(padded)].split(padded)
        return [part[:size].view(dtype) for part, size, (dtype, _) in zip(parts, sizes, forms, strict=True)]

    def read(self, source: Source, batch: list[tuple[Stored, Box]]) -> list[torch.Tensor]:
        """The elements of each box, flat."""
        flats = self.take([(stored.dtype, box.volume) for stored, box in batch])
        source.read([Read(stored, box, flat.view(box.size)) for (stored, box), flat in zip(batch, flats, strict=True)])
        return flats


def is_float(dtype: torch.dtype) -> bool:
    """Whether each element is a real or complex float that torch can convert. It cannot unpack pairs of 4-bit ones."""
    return (dtype.is_floating_point or dtype.is_complex) and "float4" not in str(dtype)


def reals(flat: torch.Tensor) -> torch.Tensor:
    """A complex tensor's real and imaginary parts in turn, in its own memory."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def fingerprint(source: Source, stored: Stored) -> Hashable:
    """Equal only for tensors with the same bits, and always for those whose files are reused. It reads no tensor."""
    return (stored.dtype, stored.shape, source.checksums(stored)) if isinstance(source, NativeSource) else object()
