"""The tensors of a state as leaves: each checked, named, and listed once however many paths lead to it."""

import enum
from collections.abc import Hashable, Iterable
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import nn

from tensorkeep import devices
from tensorkeep.compat import sharding
from tensorkeep.compat.tensors import alias
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import boxes, composite, header, paths, strides, subclass
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import OnDemand
from tensorkeep.format.values import Ref
from tensorkeep.state import inner, sharded
from tensorkeep.state.sharded import GlobalTensor, Shards, Split
from tensorkeep.state.weights import Watch

# Smaller tensors cost nothing to copy at once, and include counters that code changes outside `step()`.
_DEFER_FROM = 1 << 16


class Role(enum.IntEnum):
    """How a tensor relates to those of the same name on other ranks."""

    REPLICATED = 0
    COMPARED = 1
    PER_RANK = 2
    SHARDED = 3


class Motion(enum.IntEnum):
    """A guess at whether a tensor changes between saves. It only decides which tensors go in one file."""

    TRAINED = 0
    FROZEN = 1
    # A parameter that no optimizer is known to move.
    IDLE = 2
    # A buffer or a plain tensor.
    OTHER = 3


class Use(msgspec.Struct, frozen=True, gc=False):
    """What a tensor is to training. `role` counts for one that is neither sharded nor marked as per rank."""

    role: Role
    motion: Motion
    is_parameter: bool
    watch: Watch = Watch.NOTHING
    # Of an `nn.Parameter`.
    requires_grad: bool | None = None


class Leaf(msgspec.Struct, gc=False):
    """One tensor of a save. It no longer changes once the capture is over, and then any thread may read it."""

    name: str
    dtype: torch.dtype
    shape: Shape
    shards: Shards
    role: Role
    split: Split | None
    is_parameter: bool
    # It changes only in the `step()` of a fenced optimizer, so it can be copied after `save` has returned.
    deferred: bool
    motion: Motion
    watch: Watch = Watch.NOTHING
    # For another tool to read: the number of its file on rank 0, and its key there.
    exposed: tuple[int, str] | None = None


# A leaf without its tensor: the tensor's position in a list, its box, the rest of the leaf, and the reference to it.
Pattern = tuple[int, Box, Leaf, Ref]


class Leaves:
    """The leaves of one save, collected by the thread that calls it.

    `add` runs for every tensor while training waits, so it asks torch as little as it can.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, Leaf] = {}
        # The lowest format version that can hold them.
        self.version = 1
        # The places that are marked with `PerRank`.
        self.per_rank: list[Keys] = []
        # The ids of the modules' buffers, which may hold any value.
        self.buffers: set[int] = set()
        # The addresses of the parameters that objects hold, whose `state_dict()` has plain tensors for them.
        self.parameters: set[int] = set()
        # By address, and by `tie_key` for further views there. The value is held so that neither is given out again.
        self._seen: dict[Hashable, tuple[Leaf, Any, Ref]] = {}
        # By id: the subclasses, each with what it is stored as.
        self._taken_apart: dict[int, tuple[Composite, Any]] = {}
        # The last leaf's parent and its path, which the next leaf probably shares.
        self._parent: tuple[Keys, str] = (), ""

    def add(self, value: Any, keys: Keys, use: Use, deferred: bool) -> Any:
        """A reference to the leaf of a live or global tensor. One that is not dense is left to the value codec."""
        is_whole = type(value) in sharding.PLAIN and not value.is_nested
        if not is_whole and not isinstance(value, GlobalTensor):
            check_form(value, keys)
            if nn.parameter.is_lazy(value) or inner.has_inner(value):
                self.version = 2
                return self._add_parts(value, keys, use, deferred)
            is_whole = not sharding.is_dtensor(value)
        if type(value) is not GlobalTensor and not is_dense(value):
            return value
        address = value.data_ptr() if is_whole else 0
        identity: Hashable = address or -id(value)
        if (seen := self._seen.get(identity)) and address and tie_key(seen[1]) != tie_key(value):
            seen = self._seen.get(identity := tie_key(value))
        if seen:
            leaf = seen[0]
            leaf.is_parameter |= use.is_parameter
            leaf.deferred &= deferred
            leaf.watch = max(leaf.watch, use.watch)
            return seen[2]
        name = self._name(keys)
        is_per_rank = self.per_rank and self.is_per_rank(keys)
        steps = None
        if is_whole:
            box = boxes.whole(tuple(value.shape))
            role, split, shards, shape = Role.PER_RANK if is_per_rank else use.role, None, [(box, value)], box.size
            size = value.nbytes if address else _size(shards, keys)
            # Torch calls a kernel of 1 x 1 contiguous, though it is in channels_last.
            if not value.is_contiguous() or (len(shape) > 3 and 1 in shape):
                steps = strides.of(value)
        elif is_per_rank:
            raise UnsupportedError(f"{name} is sharded over ranks, so it cannot also be in a PerRank.")
        else:
            parts = value if isinstance(value, GlobalTensor) else sharded.of_dtensor(value, name)
            role, split, shards, shape = Role.SHARDED, parts.split, parts.shards, parts.shape
            size = _size(shards, keys)
        deferred = deferred and size >= _DEFER_FROM
        if deferred := deferred and (shards[0][1].is_cpu or devices.of(shards[0][1].device).can_defer):
            # An alias holds on to the memory, should the owner be given other memory in the meantime.
            shards = [(box, alias(tensor, value)) for box, tensor in shards]
        leaf = Leaf(name, value.dtype, shape, shards, role, split, use.is_parameter, deferred, use.motion, use.watch)
        ref = Ref(name, use.requires_grad, steps)
        self.by_name[name], self._seen[identity] = leaf, (leaf, value, ref)
        return ref

    def patterns(self, positions: dict[int, int]) -> dict[str, Pattern]:
        """By name, those of the whole tensors that have just been added. `positions` go by their addresses."""
        found = ((at, *self._seen[address]) for address, at in positions.items() if address in self._seen)
        return {ref.name: (at, leaf.shards[0][0], replace(leaf, shards=[]), ref) for at, leaf, _, ref in found}

    def repeat(self, patterns: dict[str, Pattern], tensors: list[torch.Tensor], addresses: list[int]) -> None:
        """Add tensors at new addresses, of which `add` is known to make such leaves."""
        for name, (at, box, earlier, ref) in patterns.items():
            value = tensors[at]
            leaf = self.by_name[name] = replace(earlier, shards=[(box, value.detach() if earlier.deferred else value)])
            self._seen[addresses[at]] = leaf, value, ref

    def sources(self) -> list[tuple[Leaf, Any]]:
        """The leaves, each with the value that it was made of."""
        return [(leaf, value) for leaf, value, _ in self._seen.values()]

    def following(self) -> "Leaves":
        """One that goes on from these leaves. It adds to the same tables, until `cut` takes that out again."""
        other = Leaves()
        other.by_name, other._seen, other.version = self.by_name, self._seen, self.version
        other.buffers = set(self.buffers)
        return other

    def cut(self, count: int) -> list[tuple[Leaf, Any]]:
        """Remove the `sources` after the first `count`, and return them."""
        while len(self.by_name) > count:
            self.by_name.popitem()
        return [self._seen.popitem()[1][:2] for _ in range(len(self._seen) - count)][::-1]

    def has_any(self, addresses: Iterable[int]) -> bool:
        return not self._seen.keys().isdisjoint(addresses)

    def _add_parts(self, value: torch.Tensor, keys: Keys, use: Use, deferred: bool) -> Any:
        if nn.parameter.is_lazy(value):
            return composite.take_apart(value)
        if id(value) not in self._taken_apart:
            taken = inner.take_apart(value, paths.join(keys))
            # A part that has no place in the whole may be each shard's own.
            use = replace(use, role=Role.COMPARED) if sharding.is_dtensor(value) else use
            parts = {name: self.add(part, (*keys, name), use, deferred) for name, part in taken.parts.items()}
            self._taken_apart[id(value)] = Composite(taken.kind, taken.about, parts), value
        return self._taken_apart[id(value)][0]

    def is_per_rank(self, keys: Keys) -> bool:
        """The walk goes depth first, so a mark that this place is not below has been left for good."""
        while self.per_rank and keys[: len(self.per_rank[-1])] != self.per_rank[-1]:
            self.per_rank.pop()
        return bool(self.per_rank)

    def _name(self, keys: Keys) -> str:
        """The path, made unique: the keys `1` and `"1"` have the same one."""
        if keys[:-1] != self._parent[0]:
            self._parent = keys[:-1], paths.join((*keys[:-1], ""))
        name = self._parent[1] + paths.escape(keys[-1])
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        while name in self.by_name or name == header.RESERVED:
            name += "\\+"
        return name


def check_form(tensor: torch.Tensor, keys: Keys) -> None:
    """Refuse a tensor whose elements can be neither saved nor restored."""
    if type(tensor) in sharding.PLAIN and not tensor.is_nested:
        return
    if nn.parameter.is_lazy(tensor := sharding.local(tensor)):
        return
    if tensor.is_nested:
        raise UnsupportedError(f"{paths.join(keys)} is a nested tensor. Store the list from unbind().")
    if subclass.is_wrapper(tensor):
        for name, part in subclass.flatten(tensor, paths.join(keys))[1].items():
            check_form(part, (*keys, name))
    elif subclass.has_own_form(type(tensor)):
        raise UnsupportedError(
            f"{paths.join(keys)} is a {type(tensor).__name__}, which keeps its data in a form of its own. "
            "Convert it to a plain tensor, or give its class __tensor_flatten__ and __tensor_unflatten__."
        )


def check_memory(tensor: torch.Tensor, keys: Keys) -> None:
    if not tensor.data_ptr() and tensor.nbytes and not isinstance(tensor, OnDemand):
        raise UnsupportedError(f"{paths.join(keys)} has no data: it is on the meta device, or its memory was freed.")


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def _size(shards: Shards, keys: Keys) -> int:
    for _, tensor in shards:
        check_memory(tensor, keys)
    return sum(tensor.nbytes for _, tensor in shards)


def tie_key(tensor: torch.Tensor) -> Hashable:
    """Equal for dense tensors that are the same elements of the same memory."""
    if not (address := tensor.data_ptr()):
        return id(tensor)
    return address, tensor.get_device(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
