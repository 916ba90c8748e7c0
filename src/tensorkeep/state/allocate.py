"""New tensors for stored ones that have no live place to go."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from tensorkeep.compat.sharding import local
from tensorkeep.devices import memory
from tensorkeep.format import boxes, composite, tree, typed
from tensorkeep.format.composite import Composite
from tensorkeep.format.tree import Read, Stored
from tensorkeep.state.selection import HOLE

MapLocation = torch.device | str | int | None

CPU = torch.device("cpu")


def device_of(map_location: MapLocation) -> torch.device | None:
    """The device that `map_location` names; `None` for beside the live tensors."""
    if map_location is None or (isinstance(map_location, str) and map_location == "on_device"):
        return None
    try:
        if isinstance(map_location, torch.device | str) or type(map_location) is int:
            return torch.device(map_location)
    except RuntimeError:
        pass
    raise TypeError(f'map_location must be a device, "cpu" or "on_device", not {map_location!r}')


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, fresh from the allocator. Faulting it in by small pages would take longer than reading it."""
    memory.advise_huge_pages(local(tensor))
    return tensor


class Allocator:
    """Makes the tensors, and collects the reads that fill them. Only the thread that restores touches it."""

    def __init__(self, check: Callable[[Stored], None]) -> None:
        self.reads: list[Read] = []
        self.check = check
        self._made: dict[tuple[Stored, torch.device], torch.Tensor] = {}

    def tensor(self, stored: Stored, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor that shares its memory with no other."""
        tensor = self.empty(stored, device, dtype)
        self.reads.append(Read(stored, boxes.whole(stored.shape), tensor))
        return tensor

    def empty(self, stored: Stored, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Memory for `stored`, with its strides. No read fills it."""
        self.check(stored)
        tensor = with_huge_pages(torch.empty(stored.shape, dtype=dtype or stored.dtype, device=device))
        return tensor.as_strided_(stored.shape, stored.memory_strides) if stored.strides else tensor

    def value(self, node: Any, device: torch.device) -> Callable[[], Any]:
        """Returns the call that gives the value of `node` once the reads are done. Ties are kept."""
        unfinished = False

        def allocate(leaf: Any) -> Any:
            nonlocal unfinished
            if isinstance(leaf, Stored):
                if (leaf, device) not in self._made:
                    self._made[leaf, device] = self.tensor(leaf, device)
                return self._made[leaf, device]
            if isinstance(leaf, Composite):
                unfinished = True
                where = CPU if leaf.kind == "array" else device
                made = Composite(leaf.kind, leaf.about, {k: self.tensor(p, where) for k, p in leaf.parts.items()})
                # A scale that each shard had for itself would give wrong values for the whole.
                is_of_one_shard = leaf.about.get("mesh") and any(p.rank is not None for p in leaf.parts.values())
                return composite.as_data(made) if is_of_one_shard else made
            # A plain list or set is copied, since the tree may be read again.
            return None if leaf is HOLE else copy.copy(leaf)

        made = tree.transform(node, allocate)
        return lambda: typed.revive(tree.transform(made, _assemble) if unfinished else made)


def _assemble(leaf: Any) -> Any:
    return composite.assemble(leaf) if isinstance(leaf, Composite) else leaf
