"""What a rank tells the leader about its tensors. Ranks with the same structure say the same bytes."""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import torch
import xxhash

from tensorkeep import devices
from tensorkeep.devices import memory
from tensorkeep.devices.samples import spread
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import dtypes
from tensorkeep.format.boxes import Box, Mesh, Shape
from tensorkeep.state.leaves import Leaf, Role
from tensorkeep.state.sharded import Split

NO_SAMPLE = 0
# Stands for contents that are still on their way from a device. No checksum is even.
PENDING = 2
_MOST_ROWS = 1 << 18
# Every rank writes its own copy of contents that are pending. For more bytes than this, `save` waits for them.
_MOST_PENDING = 1 << 23


class LeafSpec(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A leaf without its data."""

    name: str
    dtype: str
    shape: Shape
    role: Role
    is_parameter: bool
    # For a regular layout: which of the rank's meshes, and the dimension that each of its last axes cuts.
    mesh: int | None = None
    dims: tuple[int, ...] = ()
    # Rank 0 writes all of it.
    is_exposed: bool = False


class Outline(NamedTuple):
    """Five parts, each encoded on its own so that the leader fetches and reads each distinct one once."""

    specs: bytes
    # Each has one axis of copies, then the axes that cut.
    meshes: bytes
    # The boxes that follow no rule, each with the position of its spec.
    boxes: bytes
    # One 64-bit number for each spec: of a sample that must be equal, and of contents that may be.
    samples: bytes
    contents: bytes


def _describe(leaves: Sequence[Leaf], members: tuple[int, ...]) -> tuple[list[LeafSpec], list[Mesh]]:
    specs = []
    meshes: dict[Mesh, int] = {}
    arranged: dict[Split, Mesh] = {}
    for leaf in leaves:
        mesh = None
        dims: tuple[int, ...] = ()
        if split := leaf.split:
            if split not in arranged:
                arranged[split] = _arrange(split, members, leaf.name)
            mesh = meshes.setdefault(arranged[split], len(meshes))
            dims = tuple(dim for _, dim in split.cuts)
        name = dtypes.NAMES[leaf.dtype]
        specs.append(
            LeafSpec(leaf.name, name, leaf.shape, leaf.role, leaf.is_parameter, mesh, dims, bool(leaf.exposed))
        )
    return specs, list(meshes)


def _arrange(split: Split, members: tuple[int, ...], name: str) -> Mesh:
    """The split's mesh in the group's ranks, without the copies that lie outside the group."""
    cutting = [axis for axis, _ in split.cuts]
    order = [axis for axis in range(len(split.mesh.shape)) if axis not in cutting] + cutting
    shape = tuple(split.mesh.shape[axis] for axis in cutting)
    rows = torch.tensor(split.mesh.ranks, device="cpu").view(split.mesh.shape).permute(order)
    position = {member: at for at, member in enumerate(members)}
    copies = [row for row in rows.reshape(-1, torch.Size(shape).numel()).tolist() if position.keys() >= {*row}]
    if not copies:
        raise UnsupportedError(
            f"{name} is sharded over ranks that take no part in this save. Call it on all of them, "
            "with a group that has them all."
        )
    return Mesh((len(copies), *shape), tuple(position[member] for row in copies for member in row))


def outline(leaves: Sequence[Leaf], members: tuple[int, ...], rank: int) -> Outline:
    first, complete = begin(leaves, members, rank)
    return complete() if complete else first


def begin(leaves: Sequence[Leaf], members: tuple[int, ...], rank: int) -> tuple[Outline, Callable[[], Outline] | None]:
    """What is known without waiting for a device, and if that is not all, the call that waits for all of it."""
    specs, meshes = _describe(leaves, members)
    boxes: list[tuple[int, Box]] = []
    samples, contents = [NO_SAMPLE] * len(leaves), [NO_SAMPLE] * len(leaves)
    sampled: dict[int, torch.Tensor] = {}
    compared: dict[int, torch.Tensor] = {}
    for at, leaf in enumerate(leaves):
        mesh = specs[at].mesh
        if leaf.role is Role.SHARDED and mesh is None:
            boxes += [(at, box) for box, _ in leaf.shards]
            # If several ranks have its beginning, they must have the same.
            if len(members) > 1 and leaf.shards and not any(leaf.shards[0][0].offset):
                sampled[at] = leaf.shards[0][1]
        elif len(members) == 1 or not leaf.shards:
            continue
        elif leaf.role is Role.COMPARED:
            compared[at] = leaf.shards[0][1]
        # A mesh of some of the ranks may have a copy on others, which must hold the same.
        elif leaf.role is Role.REPLICATED or (
            mesh is not None and len(meshes[mesh].ranks) < len(members) and meshes[mesh].ranks[0] == rank
        ):
            sampled[at] = leaf.shards[0][1]
    pending = {at: t for at, t in compared.items() if not t.is_cpu and devices.of(t.device).has_streams}
    if sum(tensor.nbytes for tensor in pending.values()) > _MOST_PENDING:
        pending = {}
    for at, tensor in compared.items():
        contents[at] = PENDING if at in pending else memory.fingerprint(tensor)
    # Moments that differ make their parameters differ, so only those get the closer look.
    rows = {at: _rows(t) for at, t in sampled.items() if leaves[at].is_parameter and _has_rows(t)}
    pieces = [*map(spread, sampled.values()), *_side_by_side(rows), *map(memory.flat, pending.values())]
    is_late = any(device.has_streams for device in devices.holding(pieces))
    arrived, order = devices.fetch(pieces), (list(sampled), list(rows), list(pending))
    encode, numbers = msgspec.msgpack.encode, struct.Struct(f"<{len(leaves)}Q")
    first = Outline(encode(specs), encode(meshes), encode(boxes), numbers.pack(*samples), numbers.pack(*contents))

    def complete() -> Outline:
        checksums = map(xxhash.xxh3_64_intdigest, arrived())
        for at in order[0]:
            samples[at] = next(checksums) | 1
        for at in order[1]:
            samples[at] = (samples[at] + 2 * next(checksums)) % 2**64
        for at in order[2]:
            contents[at] = next(checksums) | 1
        return first._replace(samples=numbers.pack(*samples), contents=numbers.pack(*contents))

    return (first, complete) if is_late else (complete() if pieces else first, None)


def _has_rows(tensor: torch.Tensor) -> bool:
    # Torch cannot join tensors of every one-byte dtype, and those are not trained.
    return tensor.numel() > 1 and tensor.is_floating_point() and tensor.itemsize > 1


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """One element of each row, since a rank may change just a few rows, as of an embedding."""
    rows = min(len(tensor), _MOST_ROWS)
    return tensor.detach().as_strided((rows,), (tensor.stride(0) * (len(tensor) // rows),))


def _side_by_side(columns: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """Each without its gaps, by one kernel for all that are alike."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = defaultdict(dict)
    for at, column in columns.items():
        groups[column.device, column.dtype][at] = column
    found: dict[int, torch.Tensor] = {}
    for alike in groups.values():
        found.update(zip(alike, torch.cat(list(alike.values())).split(list(map(len, alike.values()))), strict=True))
    return [found[at] for at in columns]


def digest(part: bytes) -> bytes:
    return xxhash.xxh3_128_digest(part)
