"""The inner tensors of a subclass, and their places in the whole when the subclass is a shard of a `DTensor`.

`__tensor_flatten__` does not say how they go with the outer tensor's elements, so their shapes must. A wrong guess
still restores on the same mesh. On another, the live tensor's inner shapes do not fit, and the restore is refused.
"""

import re
from collections import Counter
from typing import Any

import torch
import xxhash

from tensorkeep.compat import sharding
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import subclass
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.composite import Composite
from tensorkeep.state import sharded
from tensorkeep.state.sharded import GlobalTensor, Split

# Code books and the scales of activations are whole in every shard.
_IS_TABLE = re.compile(r"map|table|codebook|(^|\.)act_")


def has_inner(value: Any) -> bool:
    return type(value) not in sharding.PLAIN and subclass.is_wrapper(sharding.local(value))


def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return list(subclass.flatten(sharding.local(tensor), "A tensor")[1].values())


def take_apart(tensor: torch.Tensor, path: str) -> Composite:
    """Each part is a tensor, or a `GlobalTensor` where it has a place in the whole."""
    about, found = subclass.flatten(sharding.local(tensor), path)
    if not sharding.is_dtensor(tensor):
        return Composite("subclass", about | {"mesh": None, "bound": []}, found)
    whole, box, split, cuts = _layout(tensor, path)
    is_even = all(whole[dim] % count == 0 for dim, count in cuts.items())
    placed: dict[str, Any] = {}
    # The parts that mean something only to a shard of this very shape.
    bound = []
    for name, part in found.items():
        size = tuple(part.shape)
        scaled = [_scale(name, size, box.size, to, cuts) for to in (whole, box.offset)]
        if scaled[0] is None or scaled[1] is None:
            placed[name] = part
            is_free = _IS_TABLE.search(name) or part.numel() == 1 or any(size[dim : dim + 1] == (1,) for dim in cuts)
            bound += [] if is_free else [name]
            continue
        mine = Box(tuple(at if dim in cuts else 0 for dim, at in enumerate(scaled[1])), size)
        # A shorter shard may be no subclass at all. Boxes without a rule are checked to add up.
        placed[name] = GlobalTensor(
            scaled[0], part.dtype, [(mine, part)] if part.numel() else [], split if is_even else None
        )
    mesh = xxhash.xxh3_64_hexdigest(repr(split).encode()) if cuts else None
    return Composite("subclass", about | {"shape": whole, "mesh": mesh, "bound": bound}, placed)


def local_shape(name: str, shape: Shape, like: torch.Tensor, path: str) -> Shape:
    """The shape that this rank has of a stored part, if the outer tensor is laid out as `like` is."""
    if not sharding.is_dtensor(like):
        return shape
    whole, box, _, cuts = _layout(like, path)
    return _scale(name, shape, whole, box.size, cuts) or shape


def _layout(tensor: torch.Tensor, path: str) -> tuple[Shape, Box, Split, dict[int, int]]:
    """The whole's shape, this rank's box, the split, and the number of shards along each dimension that is cut."""
    outer = sharded.of_dtensor(tensor, path)
    assert outer.split
    if outer.split.is_uneven:
        raise UnsupportedError(
            f"{path} has subclasses of uneven sizes as its shards. Use distribute_tensor() to cut it."
        )
    box = outer.shards[0][0] if outer.shards else Box((0,) * tensor.dim(), tuple(sharding.local(tensor).shape))
    cuts = Counter[int]()
    for axis, dim in outer.split.cuts:
        cuts[dim] = (cuts[dim] or 1) * outer.split.mesh.shape[axis]
    return outer.shape, box, outer.split, {dim: count for dim, count in cuts.items() if count > 1}


def _scale(name: str, size: Shape, outer: Shape, to: Shape, cuts: dict[int, int]) -> Shape | None:
    """A part's `size`, changed as `outer` is into `to`. `None` if the part does not go with the elements so."""
    # Rows follow each other in a flat part too, but columns do not.
    if not size or len(outer) != len(to) or _IS_TABLE.search(name) or (len(size) != len(outer) and cuts.keys() - {0}):
        return None
    scaled = list(size)
    for dim in cuts:
        if size[dim] == outer[dim]:
            scaled[dim] = to[dim]
        elif size[dim] <= 1 or not outer[dim] or size[dim] * to[dim] % outer[dim]:
            return None
        else:
            scaled[dim] = size[dim] * to[dim] // outer[dim]
    return tuple(scaled)
