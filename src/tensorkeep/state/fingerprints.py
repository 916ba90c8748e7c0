"""The fingerprint of tensors that are not stored: a few elements of each, which any layout over ranks can compare."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from tensorkeep.compat import sharding
from tensorkeep.format import boxes, dtypes, notes
from tensorkeep.format.boxes import Box
from tensorkeep.format.notes import Sample
from tensorkeep.state import inner, leaves, sharded
from tensorkeep.state.sharded import GlobalTensor

_DTYPES = {name: dtype for dtype, name in dtypes.NAMES.items()}


def parts(value: Any) -> list[GlobalTensor]:
    """The dense tensors that a value consists of, each with the boxes that this rank has data for."""
    if isinstance(value, GlobalTensor):
        return [value]
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return []
    if inner.has_inner(value):
        return [part for item in inner.take_apart(value, "A frozen tensor").parts.values() for part in parts(item)]
    if not leaves.is_dense(value):
        return []
    if sharding.is_dtensor(value):
        whole = sharded.of_dtensor(value, "A frozen tensor")
        return [GlobalTensor(whole.shape, whole.dtype, [] if value.is_meta else whole.shards)]
    shape = tuple(value.shape)
    return [GlobalTensor(shape, value.dtype, [(boxes.whole(shape), value)] if value.data_ptr() else [])]


@torch.no_grad()
def take(values: dict[str, Any]) -> dict[str, list[Sample]]:
    """With one copy from each device."""
    found = {name: parts(value) for name, value in values.items()}
    picked: dict[torch.device, list[torch.Tensor]] = {}
    for part in itertools.chain.from_iterable(found.values()):
        for box, tensor in part.shards[:1]:
            at = notes.positions(box.volume)
            few = tensor.reshape(-1)[at.start :: at.step].clone(memory_format=torch.contiguous_format)
            picked.setdefault(tensor.device, []).append(few.view(torch.uint8))
    data = {device: iter(torch.cat(items).cpu().numpy().tobytes()) for device, items in picked.items()}

    def sample(part: GlobalTensor) -> Sample:
        if not part.shards:
            return Sample(dtypes.NAMES[part.dtype], part.shape, None, b"")
        box, tensor = part.shards[0]
        size = len(notes.positions(box.volume)) * part.dtype.itemsize
        return Sample(dtypes.NAMES[part.dtype], part.shape, box, bytes(itertools.islice(data[tensor.device], size)))

    return {name: list(map(sample, items)) for name, items in found.items()}


@torch.no_grad()
def fits(sample: Sample, live: GlobalTensor) -> bool:
    """Whether the sampled elements that this rank holds are the same, in the lesser precision of the two."""
    dtype, box = _DTYPES.get(sample.dtype), sample.box
    if dtype is None or sample.shape != live.shape:
        return False
    if box is None or not box.volume:
        return True
    at = notes.positions(box.volume)
    if not _is_within(box, sample.shape) or len(sample.data) != len(at) * dtype.itemsize:
        return False
    stored = torch.frombuffer(bytearray(sample.data), dtype=dtype)
    if not box.size:
        return all(are_same(stored, tensor.reshape(1).cpu()) for _, tensor in live.shards)
    places = np.stack(np.unravel_index(at, box.size), axis=1) + box.offset
    for own, tensor in live.shards:
        held = ((places >= own.offset) & (places < np.add(own.offset, own.size))).all(axis=1)
        index = tuple(torch.from_numpy(places[held] - own.offset).T)
        if held.any() and not are_same(stored[torch.from_numpy(held)], tensor[index].cpu()):
            return False
    return True


def are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.dtype == other.dtype:
        return torch.equal(*(side.flatten().contiguous().view(torch.uint8) for side in (one, other)))
    if not (one.is_floating_point() and other.is_floating_point()):
        return False
    # The two may be different roundings of a third.
    kinds = [torch.finfo(side.dtype) for side in (one, other)]
    error, least = max(kind.eps for kind in kinds), max(kind.eps * kind.tiny for kind in kinds)
    return torch.allclose(one.double(), other.double(), rtol=error, atol=least, equal_nan=True)


def _is_within(box: Box, shape: boxes.Shape) -> bool:
    if not len(box.offset) == len(box.size) == len(shape) or math.prod(shape) < box.volume:
        return False
    return box.overlap(boxes.whole(shape)) == box
