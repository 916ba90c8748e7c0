"""Live tensors of which this rank holds a part."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tensorkeep.compat.sharding import Window, is_box, listed_shards, local
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import boxes
from tensorkeep.format.boxes import Box, Mesh, Shape
from tensorkeep.format.subclass import has_own_form

Shards = list[tuple[Box, torch.Tensor]]

_meshes: WeakKeyDictionary[Any, tuple[Mesh, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Split:
    """A regular layout: each of `cuts` is an axis of `mesh` and the dimension it cuts, in their order.

    Ranks along any other axis hold copies. The mesh has the ranks of the default process group.
    """

    mesh: Mesh
    cuts: tuple[tuple[int, int], ...]
    # This rank's part has another size than `torch.chunk` would give it. Only the other ranks' sizes tell its offset.
    is_uneven: bool = False


@dataclass(frozen=True, eq=False)
class GlobalTensor:
    """A global tensor, as views of the boxes that this rank has. Without `split` the boxes follow no rule."""

    shape: Shape
    dtype: torch.dtype
    shards: Shards
    split: Split | None = None
    # It ends in rows of padding, whose number depends on the layout.
    is_padded: bool = False
    # The one tensor that the shards are views of, and what lays out another of that shape alike, such as a moment.
    local: torch.Tensor | None = None
    like: Callable[[torch.Tensor], "GlobalTensor"] | None = None


@dataclass(frozen=True, eq=False)
class Sharded:
    """Says that a plain tensor is this rank's box of a larger one, so that it reshards as a `DTensor` does.

    The boxes of all ranks must cover the whole without overlap, but equal boxes on several ranks count as copies. A
    restore fills `tensor` in place. If it is a parameter, its optimizer state is resharded with it, and a module in the
    same state stores it as this box too. A `state_dict()` may return `Sharded` values, and its `load_state_dict` then
    gets them back, filled.

    Args:
        tensor: What this rank holds. It may be empty.
        shape: The shape of the whole.
        offset: For each dimension, where `tensor` begins in the whole.

    Raises:
        TypeError: `tensor` is no plain dense tensor, or `shape` or `offset` is no sequence of whole numbers.
        ValueError: The box does not lie within `shape`.

    Examples:
        >>> rows = torch.zeros(4, 8)  # on rank r of n: tk.Sharded(rows, (4 * n, 8), (4 * r, 0))
        >>> tk.save({"table": tk.Sharded(rows, (4, 8), (0, 0))}, "checkpoint")
        >>> tk.restore({"table": tk.Sharded(rows[2:], (4, 8), (2, 0))}, "checkpoint")
    """

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]

    def __post_init__(self) -> None:
        tensor = self.tensor
        is_tensor = (
            isinstance(tensor, torch.Tensor) and not has_own_form(type(tensor)) and listed_shards(tensor) is None
        )
        if not is_tensor or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise TypeError(f"tk.Sharded takes a plain dense tensor, not this {type(tensor).__name__}")
        for name in ("shape", "offset"):
            try:
                object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
            except TypeError:
                raise TypeError(
                    f"{name} must have a whole number for each dimension, not {getattr(self, name)!r}"
                ) from None
        of_box(self.shape, self.offset, tensor)


def of_box(shape: Sequence[int], offset: Sequence[int], tensor: torch.Tensor) -> GlobalTensor:
    box = Box(tuple(offset), tuple(tensor.shape))
    ends = [at + length for at, length in zip(offset, box.size, strict=False)]
    is_within = min(offset, default=0) >= 0 and all(map(operator.le, ends, shape))
    if not len(shape) == len(offset) == tensor.dim() or not boxes.is_shape(shape) or (box.volume and not is_within):
        raise ValueError(f"A tensor of {list(box.size)} at {list(offset)} does not lie within one of {list(shape)}")
    shards = [(box, tensor)] if box.volume else []
    return GlobalTensor(tuple(shape), tensor.dtype, shards, local=tensor, like=partial(of_box, shape, offset))


def is_sharded(value: Any) -> bool:
    """Whether it is a global tensor in any form but a regular `DTensor`."""
    return isinstance(value, GlobalTensor | Sharded) or listed_shards(value) is not None


def of(value: Any) -> GlobalTensor:
    """For a value that `is_sharded`."""
    if isinstance(value, GlobalTensor):
        return value
    if isinstance(value, Sharded):
        return of_box(value.shape, value.offset, value.tensor)
    listed = listed_shards(value) or []
    shards = {Box(tuple(offset), tuple(part.shape)): part for offset, part in listed if part.numel()}
    # A `LocalShardsWrapper` says float32, whatever it holds.
    return GlobalTensor(tuple(value.shape), listed[0][1].dtype if listed else value.dtype, list(shards.items()))


def of_window(window: Window, flat: torch.Tensor) -> GlobalTensor:
    flat, shards, at = flat.detach().view(-1), [], window.offset
    for box in boxes.whole(window.shape).runs(window.start, window.start + window.count):
        shards.append((box, flat[at : at + box.volume].view(box.size)))
        at += box.volume
    return GlobalTensor(window.shape, flat.dtype, shards)


def within(shards: Shards, shape: Shape) -> Shards:
    """The parts of `shards` that a tensor of `shape` has too."""
    found = [(box.overlap(boxes.whole(shape)), box, tensor) for box, tensor in shards]
    return [(part, tensor if part == box else tensor.detach()[part.within(box)]) for part, box, tensor in found if part]


def differs_in_padding(live: Any, shape: Shape) -> bool:
    """Whether `live` is padded, and would have `shape` with other padding."""
    if not isinstance(live, GlobalTensor) or not live.is_padded:
        return False
    return len(shape) == len(live.shape) and shape[1:] == live.shape[1:]


def mesh_device(tensor: Any) -> torch.device:
    """Where this rank's part of a DTensor is, or belongs if it is on the meta device."""
    return torch.device(tensor.device_mesh.device_type if tensor.is_meta else tensor.device)


def of_dtensor(tensor: Any, path: str) -> GlobalTensor:
    shape, part = tuple(tensor.shape), local(tensor)
    mesh, coordinate = _describe(tensor.device_mesh)
    split = Split(mesh, _cuts(tensor.placements, mesh, path))
    if coordinate is None:
        return GlobalTensor(shape, tensor.dtype, [], split)
    box = _box(split, shape, coordinate)
    if part.shape == box.size or not (box.volume or part.numel()):
        return GlobalTensor(shape, tensor.dtype, [(box, part)] if box.volume else [], split)
    cut = {dim for _, dim in split.cuts}
    if part.dim() != len(shape) or any(
        n > m if d in cut else n != m for d, (n, m) in enumerate(zip(part.shape, shape, strict=True))
    ):
        raise UnsupportedError(
            f"{path} has a local shard of {list(part.shape)}, which is no part of {list(shape)} under the placements "
            f"{tensor.placements}. Give DTensor.from_local the shape and stride of the whole."
        )
    return GlobalTensor(shape, tensor.dtype, [(boxes.whole(tuple(part.shape)), part)], replace(split, is_uneven=True))


def _box(split: Split, shape: Shape, coordinate: Sequence[int]) -> Box:
    box = boxes.whole(shape)
    for axis, dim in split.cuts:
        box = boxes.cut(box, dim, split.mesh.shape[axis], coordinate[axis])
    return box


def sizes_by_path(told: list[dict[str, Shape]], members: Sequence[int]) -> dict[str, dict[int, Shape]]:
    """What each rank has told of its uneven shards, by path and then by rank."""
    sizes: dict[str, dict[int, Shape]] = {}
    for member, own in zip(members, told, strict=True):
        for path, size in own.items():
            sizes.setdefault(path, {})[member] = size
    return sizes


def place_uneven(split: Split, shape: Shape, shards: Shards, sizes: dict[int, Shape], path: str) -> Shards:
    """This rank's shard at the offset that follows from `sizes`, which those ranks have whose split `is_uneven`."""
    if not shards or not shards[0][1].numel():
        return []
    mesh, part = split.mesh, shards[0][1]
    steps = [math.prod(mesh.shape[axis + 1 :]) for axis in range(len(mesh.shape))]
    position = mesh.ranks.index(torch.distributed.get_rank())
    mine, offset = [position // step % count for step, count in zip(steps, mesh.shape, strict=True)], []
    for dim, length in enumerate(shape):
        axes, total = [axis for axis, cut in split.cuts if cut == dim], 0
        for places in itertools.product(*(range(mesh.shape[axis]) for axis in axes)):
            other = [dict(zip(axes, places, strict=True)).get(axis, at) for axis, at in enumerate(mine)]
            offset += [total] * (other == mine)
            rank = mesh.ranks[sum(map(operator.mul, other, steps))]
            total += (sizes.get(rank) or _box(split, shape, other).size)[dim]
        if total != length:
            raise UnsupportedError(
                f"The local shards of {path} on the ranks that take part add up to {total} in dimension {dim}, not to "
                f"{length}. Give DTensor.from_local the shape and stride of the whole, and make the call on all ranks."
            )
    return [(Box(tuple(offset), tuple(part.shape)), part)]


def _describe(device_mesh: Any) -> tuple[Mesh, Any]:
    if device_mesh not in _meshes:
        ranks = device_mesh.mesh
        mesh = Mesh(tuple(ranks.shape), tuple(ranks.flatten().tolist()))
        _meshes[device_mesh] = mesh, device_mesh.get_coordinate()
    return _meshes[device_mesh]


def _cuts(placements: Any, mesh: Mesh, path: str) -> tuple[tuple[int, int], ...]:
    """The cutting axes in their order. A strided shard cuts what later axes have cut already."""
    cuts: list[tuple[int, int]] = []
    for axis in reversed(range(len(placements))):
        placement = placements[axis]
        if placement.is_replicate() or (mesh.shape[axis] == 1 and placement.is_partial()):
            continue
        at, parts, wanted = 0, 1, getattr(placement, "split_factor", 1)
        while parts < wanted and at < len(cuts):
            parts *= mesh.shape[cuts[at][0]] if cuts[at][1] == placement.dim else 1
            at += 1
        if parts != wanted or not is_box(placement):
            raise UnsupportedError(
                f"{path} has the placement {placement!r}, under which a rank does not hold one box of it. "
                "Redistribute it to Shard or Replicate."
            )
        cuts.insert(at, (axis, placement.dim))
    return tuple(cuts)
