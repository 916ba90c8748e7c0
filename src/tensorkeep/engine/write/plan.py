"""The leader's plan for a save: which tensors there are, and who writes each part. Pure."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from tensorkeep.engine.write.outline import NO_SAMPLE, PENDING, LeafSpec, Outline
from tensorkeep.errors import RankError
from tensorkeep.format import boxes, dtypes
from tensorkeep.format.boxes import Box, Mesh
from tensorkeep.format.index import Catalog, Grid, Tensor
from tensorkeep.runtime import log
from tensorkeep.state.leaves import Role

# A replicated tensor is not cut into parts of less than this to even out the work.
_SMALLEST_PART = 1 << 20
# An error looks at this many pairs of boxes for one that overlaps.
_MOST_PAIRS = 100_000


@dataclass(frozen=True)
class _RankGroup:
    """The ranks that have the same tensors."""

    specs: list[LeafSpec]
    ranks: list[int]


class Planner:
    """Keeps the plan for as long as the structure of the state stays the same.

    The training thread calls `plan`, and then the save's thread may call `settle`. Never both at once.
    """

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        self._structure: list[tuple[bytes, ...]] = []
        self._groups: list[_RankGroup] = []
        self._planned: tuple[set[str], Catalog] | None = None

    def plan(self, outlines: Sequence[Outline]) -> Catalog:
        if (structure := [outline[:3] for outline in outlines]) != self._structure:
            ranks = defaultdict(list)
            for rank, outline in enumerate(outlines):
                ranks[outline.specs].append(rank)
            self._groups = [_RankGroup(msgspec.msgpack.decode(s, type=list[LeafSpec]), r) for s, r in ranks.items()]
            self._structure, self._planned = list(structure), None
        differing = self._compare(outlines) if len(outlines) > 1 else set()
        if self._planned is None or self._planned[0] != differing:
            self._planned = differing, _Assignment(outlines, self._groups, differing).catalog()
        return self._planned[1]

    def settle(self, outlines: Sequence[Outline]) -> set[str]:
        """The tensors that the plan keeps per rank since their contents were pending, and that are equal after all."""
        assert self._planned is not None
        return self._planned[0] - self._compare(outlines)

    def _compare(self, outlines: Sequence[Outline]) -> set[str]:
        """The tensors that may differ between ranks and do. Raises for those that may not."""
        differing: set[str] = set()
        conflicts: dict[str, str] = {}
        described: dict[str, tuple[int, LeafSpec, int]] = {}
        sampled: dict[str, tuple[int, int]] = {}
        for group in self._groups:
            contents = _table([outlines[rank].contents for rank in group.ranks])
            uneven = (contents != contents[0]).any(axis=0).tolist()
            for spec, content, differs in zip(group.specs, contents[0].tolist(), uneven, strict=True):
                rank, first, other = described.setdefault(spec.name, (group.ranks[0], spec, content))
                unlike = (first.dtype, first.shape, first.role) != (spec.dtype, spec.shape, spec.role)
                if unlike and not {first.role, spec.role} <= {Role.COMPARED, Role.PER_RANK}:
                    conflicts[spec.name] = self._pair(rank, group.ranks[0])
                elif unlike or differs or content != other or content == PENDING:
                    differing.add(spec.name)
            distinct = {outlines[rank].samples: rank for rank in reversed(group.ranks)}
            for samples, rank in sorted(distinct.items(), key=lambda item: item[1])[:64]:
                for spec, sample in zip(group.specs, _table([samples])[0].tolist(), strict=True):
                    if sample != NO_SAMPLE and sampled.setdefault(spec.name, (rank, sample))[1] != sample:
                        conflicts.setdefault(spec.name, self._pair(sampled[spec.name][0], rank))
        if conflicts:
            raise RankError(
                "Tensors that should be the same on all ranks differ: "
                f"{log.some([f'{name} ({ranks})' for name, ranks in conflicts.items()])}. "
                "If they differ on purpose, wrap their module or optimizer in tk.PerRank(...). "
                "If they are parts of one tensor, say which with tk.Sharded."
            )
        return differing

    def _pair(self, first: int, second: int) -> str:
        return f"rank {self.members[first]} and rank {self.members[second]}"


def _table(rows: list[bytes]) -> np.ndarray:
    distinct = dict.fromkeys(rows)
    return np.frombuffer(b"".join(distinct), "<u8").reshape(len(distinct), len(rows[0]) // 8)


def _size(spec: LeafSpec) -> int:
    return math.prod(spec.shape) * dtypes.named(spec.dtype).itemsize


class _Assignment:
    """The making of one plan: who writes what so far, and how many bytes each rank has."""

    def __init__(self, outlines: Sequence[Outline], groups: list[_RankGroup], differing: set[str]) -> None:
        self._outlines, self._groups, self._differing = outlines, groups, differing
        self._specs: dict[str, LeafSpec] = {}
        self._holders: dict[str, list[int]] = defaultdict(list)
        for number, group in enumerate(groups):
            for spec in group.specs:
                self._specs.setdefault(spec.name, spec)
                self._holders[spec.name].append(number)
        self._writers: dict[str, int | list[tuple[int, Box]] | Grid] = {}
        self._meshes: dict[Mesh, int] = {}
        self._load = [0] * len(outlines)

    def catalog(self) -> Catalog:
        per_rank = self._differing | {s.name for s in self._specs.values() if s.role is Role.PER_RANK}
        # Parameters are spread on their own: they are what `save` has to copy before it returns.
        shared: dict[tuple[bool, tuple[int, ...]], list[LeafSpec]] = defaultdict(list)
        gridded: dict[tuple[int, int], list[LeafSpec]] = defaultdict(list)
        for name, spec in self._specs.items():
            holders = self._holders[name]
            if spec.mesh is not None:
                gridded[holders[0], spec.mesh].append(spec)
            elif spec.role is Role.SHARDED:
                self._writers[name] = []
            elif name in per_rank or spec.is_exposed or len(self._outlines) == 1 or math.prod(spec.shape) <= 1:
                # Step counters stay together, or each rank would open every other's files for them at a restore.
                self._writers[name] = self._groups[holders[0]].ranks[0]
            else:
                shared[spec.is_parameter, tuple(holders)].append(spec)
        for (number, mesh), specs in gridded.items():
            self._spread_grids(specs, self._groups[number], mesh)
        self._list_boxes()
        for (_, numbers), specs in shared.items():
            self._spread(specs, [rank for number in numbers for rank in self._groups[number].ranks])
        tensors = [
            Tensor(name, s.dtype, s.shape, self._writers[name], name in per_rank) for name, s in self._specs.items()
        ]
        return Catalog(tensors, list(self._meshes))

    def _spread(self, specs: list[LeafSpec], ranks: list[int]) -> None:
        """Largest first, each to the rank with the least so far. One too large for that is cut by rows."""
        sized = sorted(((_size(spec), spec) for spec in specs), key=lambda item: -item[0])
        largest = max(sum(size for size, _ in sized) // (4 * len(ranks)), _SMALLEST_PART)
        heap = sorted((0, self._load[rank], rank) for rank in ranks)

        def assign(size: int) -> int:
            load, before, rank = heap[0]
            heapq.heapreplace(heap, (load + size + 1, before, rank))
            self._load[rank] += size
            return rank

        for size, spec in sized:
            parts = min(-(-size // largest), len(ranks), *spec.shape[:1])
            if parts <= 1:
                self._writers[spec.name] = assign(size)
                continue
            whole = boxes.whole(spec.shape)
            rows = [boxes.cut(whole, 0, parts, part) for part in range(parts)]
            self._writers[spec.name] = [(assign(size * b.volume // whole.volume), b) for b in rows if b.volume]

    def _spread_grids(self, specs: list[LeafSpec], group: _RankGroup, position: int) -> None:
        """Each tensor is written by one copy of its grid."""
        copies: dict[Mesh, None] = {}
        for encoded in dict.fromkeys(self._outlines[rank].meshes for rank in group.ranks):
            mesh = msgspec.msgpack.decode(encoded, type=list[Mesh])[position]
            width = len(mesh.ranks) // mesh.shape[0]
            for start in range(0, len(mesh.ranks), width):
                copies[Mesh(mesh.shape[1:], mesh.ranks[start : start + width])] = None
        heap = [(0, number, mesh) for number, mesh in enumerate(copies)]
        for spec in sorted(specs, key=lambda spec: (not spec.is_parameter, -_size(spec))):
            load, number, mesh = heap[0]
            heapq.heapreplace(heap, (load + _size(spec), number, mesh))
            self._writers[spec.name] = Grid(self._meshes.setdefault(mesh, len(self._meshes)), spec.dims)

    def _list_boxes(self) -> None:
        offers: dict[tuple[str, Box], list[int]] = defaultdict(list)
        decode = msgspec.msgpack.Decoder(list[tuple[int, Box]]).decode
        for group in self._groups:
            for rank in group.ranks:
                for position, box in decode(self._outlines[rank].boxes):
                    offers[group.specs[position].name, box].append(rank)
        for (name, box), ranks in offers.items():
            rank = min(ranks, key=self._load.__getitem__)
            self._load[rank] += box.volume * dtypes.named(self._specs[name].dtype).itemsize
            if isinstance(writers := self._writers[name], list):
                writers.append((rank, box))
        for name, writers in self._writers.items():
            whole = boxes.whole(self._specs[name].shape)
            if isinstance(writers, list) and not boxes.tile([box for _, box in writers], whole):
                raise RankError(
                    f"The shards of {name} on the ranks that take part in this save do not add up to it: "
                    f"{_fault([box for _, box in writers], whole)}"
                )


def _fault(parts: list[Box], whole: Box) -> str:
    """Why `parts` are no tiling of `whole`."""
    held = sum(box.volume for box in parts)
    pairs = itertools.islice(itertools.combinations(sorted(parts, key=lambda box: box.offset), 2), _MOST_PAIRS)
    if pair := next((pair for pair in pairs if pair[0].overlap(pair[1])), None):
        return " and ".join(f"{list(box.size)} at {list(box.offset)}" for box in pair) + " overlap."
    if held >= whole.volume:
        return "they overlap."
    return (
        f"they leave a gap, with {held} of its {whole.volume} elements. Check their offsets, and call it on all ranks "
        "that hold a part, with a group that has them all."
    )
