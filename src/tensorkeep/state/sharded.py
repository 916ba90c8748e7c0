"""Live tensors of which this rank holds a part."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tensorkeep.compat.sharding import Window, is_box, local
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import boxes
from tensorkeep.format.boxes import Box, Mesh, Shape

Shards = list[tuple[Box, torch.Tensor]]

_meshes: WeakKeyDictionary[Any, tuple[Mesh, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Split:
    """A regular layout: each of `cuts` is an axis of `mesh` and the dimension it cuts, in their order.

    Ranks along any other axis hold copies. The mesh has the ranks of the default process group.
    """

    mesh: Mesh
    cuts: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class GlobalTensor:
    """A global tensor, as views of the boxes that this rank has. Without `split` the boxes follow no rule."""

    shape: Shape
    dtype: torch.dtype
    shards: Shards
    split: Split | None = None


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


def mesh_device(tensor: Any) -> torch.device:
    """Where this rank's part of a DTensor is, or belongs if it is on the meta device."""
    return torch.device(tensor.device_mesh.device_type if tensor.is_meta else tensor.device)


def of_dtensor(tensor: Any, path: str) -> GlobalTensor:
    shape, part = tuple(tensor.shape), local(tensor)
    mesh, coordinate = _describe(tensor.device_mesh)
    split = Split(mesh, _cuts(tensor.placements, mesh, path))
    if coordinate is None:
        return GlobalTensor(shape, tensor.dtype, [], split)
    box = boxes.whole(shape)
    for axis, dim in split.cuts:
        box = boxes.cut(box, dim, mesh.shape[axis], coordinate[axis])
    if part.shape != box.size and (box.volume or part.numel()):
        raise UnsupportedError(
            f"{path} has a local shard of {list(part.shape)} where its placements {tensor.placements} give "
            f"{list(box.size)}. Redistribute it to the layout that distribute_tensor() makes."
        )
    return GlobalTensor(shape, tensor.dtype, [(box, part)] if box.volume else [], split)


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
