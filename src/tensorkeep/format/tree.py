"""Stored trees: a checkpoint's nested values, with a `Stored` handle in the place of each tensor."""

import copy
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import torch

from tensorkeep.compat import composites
from tensorkeep.format import paths, strides
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys

Tree = dict[Any, Any]

SEQUENCES = (list, tuple, deque)
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A tensor that has not been read. Tied tensors have equal handles."""

    name: str
    dtype: torch.dtype
    shape: Shape
    # The rank whose version this is, for a tensor that is kept per rank.
    rank: int | None = None
    # The lossy codec that it went through.
    codec: str | None = None
    # Of a parameter.
    requires_grad: bool | None = None
    # Those of a tensor that did not lie row by row. Take them from `memory_strides`.
    strides: Shape | None = None

    @property
    def memory_strides(self) -> Shape:
        """The strides that a new tensor gets. Ranks may differ in a shape, so the stored ones need not fit."""
        is_usable = self.strides and strides.fit(self.strides, self.shape)
        return self.strides if self.strides and is_usable else strides.row_by_row(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def annotated(handle: Any, requires_grad: object = None, steps: object = None, *_: object) -> Any:
    """`handle`, with what the values say of its tensor after the name."""
    if not isinstance(handle, Stored):
        return handle
    flag = None if requires_grad is None else bool(requires_grad)
    found = None if steps is None else msgspec.convert(steps, Shape)
    return Stored(handle.name, handle.dtype, handle.shape, handle.rank, handle.codec, flag, found)


class Read(msgspec.Struct, frozen=True, gc=False):
    """A request for one box of a stored tensor. `into` has the box's size, and any dtype, strides and device."""

    stored: Stored
    box: Box
    into: torch.Tensor


class OnDemand(torch.Tensor):
    """A tensor on the meta device that can be saved: its bytes are fetched as the save gets to them."""

    __torch_function__ = composites.NO_TORCH_FUNCTION
    # Fills the memory with the tensor's bytes from the given one on.
    fetch: Callable[[int, memoryview], None]


def children(node: Any) -> Iterable[tuple[Hashable, Any]] | None:
    """The keys and items of a container. A sequence of plain scalars is one leaf, and has none."""
    if isinstance(node, dict):
        return node.items()
    if type(node) in SEQUENCES and not set(map(type, node)) <= SCALARS:
        return enumerate(node)
    return None


def like(node: Any, items: Iterable[tuple[Hashable, Any]]) -> Any:
    """A container of `node`'s kind that holds `items`."""
    if isinstance(node, dict):
        made = copy.copy(node)
        made.clear()
        for key, item in items:
            made[key] = item
        return made
    values = (item for _, item in items)
    return deque(values, node.maxlen) if isinstance(node, deque) else type(node)(values)


def leaves(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Every leaf with its place. An empty container is a leaf."""
    items = children(node)
    if items is None or not node:
        yield keys, node
        return
    for key, item in items:
        if type(item) is Stored:
            yield (*keys, key), item
        else:
            yield from leaves(item, (*keys, key))


def transform(node: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the tree with `change(leaf)` for each leaf."""
    items = children(node)
    if items is None:
        return change(node)
    return like(node, [(key, transform(item, change)) for key, item in items])


def changed(node: Any, keys: Keys, change: Callable[[Tree], Tree]) -> Any:
    """A copy of the tree with the dict at `keys` changed, if there is one."""
    if not keys:
        return change(node) if isinstance(node, dict) else node
    if (items := children(node)) is None:
        return node
    return like(node, [(k, changed(item, keys[1:], change) if k == keys[0] else item) for k, item in items])


def handles(leaf: Any) -> list[Stored]:
    """The stored tensors that a leaf consists of."""
    parts = leaf.parts.values() if isinstance(leaf, Composite) else (leaf,)
    return [part for part in parts if isinstance(part, Stored)]


def is_optimizer(node: Any) -> bool:
    """Whether `node` has the form of an optimizer's `state_dict()`."""
    if not isinstance(node, dict) or not isinstance(node.get("state"), dict):
        return False
    groups = node.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    )


def find(node: Any, parts: Sequence[str]) -> list[Any]:
    """The nodes whose keys read as `parts`. There can be several, since `1` and `"1"` read the same."""
    found = [node]
    for part in parts:
        containers = [n for n in found if isinstance(n, dict) or type(n) in SEQUENCES]
        pairs = (pair for n in containers for pair in (n.items() if isinstance(n, dict) else enumerate(n)))
        found = [item for key, item in pairs if paths.text(key) == part]
    return found
