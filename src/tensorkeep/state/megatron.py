"""The items of Megatron-Core's `sharded_state_dict()`, known by type and without importing it.

Megatron stores a tensor under the item's `key`, and stacks all layers into one tensor along axes that it prepends.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorkeep.format import tree
from tensorkeep.format.boxes import Box
from tensorkeep.state.sharded import GlobalTensor
from tensorkeep.state.wrappers import is_a

_MAPPING = "megatron.core.dist_checkpointing.mapping"
TENSOR, FACTORY = f"{_MAPPING}.ShardedTensor", f"{_MAPPING}.ShardedTensorFactory"
OBJECT, LOCAL = f"{_MAPPING}.ShardedObject", f"{_MAPPING}.LocalNonpersistentObject"
# The key that an object is stored under.
OBJECT_KEY = re.compile(r"(.+)/shard_[\d.]+_[\d.]+")
# Of a layer or an expert, as in `layers.3.mlp` and `linear_fc1.weight3`.
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])|(?<=\.weight)\d+$|(?<=\.bias)\d+$")


@dataclass(frozen=True, eq=False)
class ShardedStateDict:
    """Stands for a value with Megatron's items in it. They only make sense together, since they share keys."""

    value: Any


def is_item(value: Any) -> bool:
    return is_a(value, TENSOR, FACTORY, OBJECT, LOCAL)


def items(node: Any) -> list[Any]:
    return [leaf for _, leaf in tree.leaves(node) if is_item(leaf)]


def marked(state: Any) -> Any:
    """An object's state, as a `ShardedStateDict` if it is one."""
    return ShardedStateDict(state) if _MAPPING in sys.modules and items(state) else state


def as_entries(state: Any) -> Any:
    """The state, in which a model's items have moved into the entry `model` if they were entries themselves."""
    if _MAPPING not in sys.modules or not isinstance(state, dict) or "model" in state:
        return state
    loose = {key: item for key, item in state.items() if is_a(item, TENSOR, FACTORY)}
    loose |= {key: item for key, item in state.items() if is_a(item, OBJECT) and "." in item.key}
    return {key: item for key, item in state.items() if key not in loose} | {"model": loose} if loose else state


def build(item: Any) -> Any:
    """What a factory makes of its tensor. Any other item as it is."""
    if not is_a(item, FACTORY):
        return item
    with torch.no_grad():
        return item.build()


def is_main(item: Any) -> bool:
    """Whether it is the replica that Megatron would write."""
    return not any(item.replica_id if isinstance(item.replica_id, tuple | list) else [item.replica_id])


def are_views(pieces: list[Any], tensor: torch.Tensor) -> bool:
    """Whether to fill the pieces is to fill `tensor`."""
    address = tensor.untyped_storage().data_ptr()
    return all(is_a(piece, TENSOR) and piece.data.untyped_storage().data_ptr() == address for piece in pieces)


def stacked(pieces: list[Any], only_main: bool) -> dict[str, GlobalTensor]:
    """By key: the tensors in the form that Megatron stores."""
    found: dict[str, GlobalTensor] = {}
    for piece in pieces:
        new = GlobalTensor(tuple(map(int, piece.global_shape)), piece.dtype, [], is_padded=piece.allow_shape_mismatch)
        whole, part = found.setdefault(piece.key, new), piece.data.detach()[(None,) * piece.prepend_axis_num]
        box = Box(tuple(map(int, piece.global_offset)), tuple(part.shape))
        if box.volume and not (only_main and (not is_main(piece) or any(box == other for other, _ in whole.shards))):
            whole.shards.append((box, part))
    return found


def unstacked(item: Any) -> GlobalTensor | None:
    """The item's tensor as a part of just its own layer's whole. `None` if a factory makes something else of it."""
    pieces = items(build(item))
    places = {(piece.key, piece.global_offset[: piece.prepend_axis_num]) for piece in pieces if is_a(piece, TENSOR)}
    if len(places) != 1 or not are_views(pieces, item.data):
        return None
    first, axes = pieces[0], pieces[0].prepend_axis_num
    shards = [(Box(tuple(map(int, p.global_offset[axes:])), tuple(p.data.shape)), p.data.detach()) for p in pieces]

    def like(tensor: torch.Tensor) -> GlobalTensor:
        made = unstacked(replace(item, data=tensor, **{"dtype": tensor.dtype} if is_a(item, TENSOR) else {}))
        assert made
        return made

    shape, shards = tuple(map(int, first.global_shape[axes:])), [shard for shard in shards if shard[0].volume]
    return GlobalTensor(shape, first.dtype, shards, None, first.allow_shape_mismatch, item.data, like)


def global_name(name: str, item: Any) -> str:
    """A module's name for an item, with the numbers that its layer and its expert have in the whole model."""
    first = next(iter(items(build(item))), item)
    if getattr(first, "allow_shape_mismatch", False) and not first.prepend_axis_num:
        # The last stage's output layer may be a copy of the embedding.
        return str(first.key)
    axes = len(first.global_offset) if is_a(first, OBJECT) else first.prepend_axis_num
    # Numbers within a layer, as of a `Sequential`, are in the end that both have, and stay as they are.
    end = next((name[at:] for at, letter in enumerate(name) if letter == "." and first.key.endswith(name[at:])), "")
    numbers: Iterator[Any] = iter([*_NUMBER.findall(first.key.removesuffix(end)), *first.global_offset[:axes]])
    return _NUMBER.sub(lambda match: str(next(numbers, match[0])), name.removesuffix(end)) + end
