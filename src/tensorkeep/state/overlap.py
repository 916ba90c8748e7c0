"""Live tensors and arrays that share a part of their memory, and whether their stored values agree about it.

Views that overlap are read twice, so that a disagreement is a mismatch before anything is touched.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Read, Stored


class Region(NamedTuple):
    """Live memory, and the box of a stored tensor that is meant for it. An array is stored as its bytes."""

    live: torch.Tensor | np.ndarray
    stored: Stored
    box: Box
    keys: Keys


class _Span(NamedTuple):
    device: int
    start: int
    stop: int
    position: int


def _geometry(live: torch.Tensor | np.ndarray) -> tuple[int, Shape]:
    """The address of the first element, and the strides in bytes."""
    if isinstance(live, np.ndarray):
        return live.__array_interface__["data"][0], live.strides
    return live.data_ptr(), tuple(step * live.itemsize for step in live.stride())


def bounds(live: torch.Tensor | np.ndarray) -> tuple[int, int, bool]:
    """The addresses of the first and past the last byte, and whether its own elements may overlap."""
    start, strides = _geometry(live)
    reach, is_folded = live.itemsize, False
    for step, length in sorted(zip(strides, live.shape, strict=True), key=lambda dim: abs(dim[0])):
        is_folded |= length > 1 and abs(step) < reach
        reach += abs(step) * (length - 1)
        start += min(step, 0) * (length - 1)
    return start, start + reach, is_folded


def _spans(regions: Sequence[Region]) -> Iterator[tuple[_Span, bool]]:
    """The `bounds` of the regions that have bytes at a known address."""
    for position, (live, *_) in enumerate(regions):
        device, size = -1, live.nbytes
        if not size:
            continue
        if isinstance(live, torch.Tensor):
            # The bytes of a conjugate are not its values, and some devices have no addresses.
            if not (address := live.data_ptr()) or live.is_conj() or live.is_neg():
                continue
            device = live.get_device()
            if live.is_contiguous():
                yield _Span(device, address, address + size, position), False
                continue
        start, stop, is_folded = bounds(live)
        yield _Span(device, start, stop, position), is_folded


def conflicts(regions: Sequence[Region], read: Callable[[list[Read]], None]) -> Iterator[tuple[Keys, Keys]]:
    """The places that would not keep their stored values, each with one that writes over it.

    A state that was saved with the same views has none. Only regions that may overlap are read.
    """
    groups: list[list[_Span]] = []
    folded, end = set(), (-2, 0)
    for span, is_folded in sorted(_spans(regions)):
        if (span.device, span.start) < end:
            groups[-1].append(span)
        else:
            groups.append([span])
        end = max(end, (span.device, span.stop))
        if is_folded:
            folded.add(span)
    for group in groups:
        if len(group) > 1 or group[0] in folded:
            yield from _rehearse(group, regions, read)


def _rehearse(
    group: list[_Span], regions: Sequence[Region], read: Callable[[list[Read]], None]
) -> Iterator[tuple[Keys, Keys]]:
    """Write all of them to other memory with the same layout, and see which still have their values."""
    base = group[0].start
    scratch = np.empty(max(span.stop for span in group) - base, np.uint8)
    written = []
    for span in group:
        live, stored, box, _ = regions[span.position]
        values = torch.empty(
            box.size, dtype=live.dtype if isinstance(live, torch.Tensor) else stored.dtype, device="cpu"
        )
        read([Read(stored, box, values)])
        data, (address, strides) = values.view(-1).view(torch.uint8).numpy(), _geometry(live)
        view = np.ndarray((*live.shape, live.itemsize), np.uint8, scratch, address - base, (*strides, 1))
        view[...] = data.reshape(view.shape)
        written.append((span, view, xxhash.xxh3_128_digest(data.data)))
    for at, (span, view, digest) in enumerate(written):
        if xxhash.xxh3_128_digest(np.ascontiguousarray(view).data) != digest:
            # Only a later one can have written over it, and the next begins first.
            other = group[at + 1] if group[at + 1 : at + 2] and group[at + 1].start < span.stop else span
            yield regions[span.position].keys, regions[other.position].keys
