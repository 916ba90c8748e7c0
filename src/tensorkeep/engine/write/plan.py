"""The leader's plan for a save: which tensors there are, and who writes each part. Pure."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from tensorkeep.engine.write.outline import NO_SAMPLE, Outline, Sketch
from tensorkeep.errors import RankError
from tensorkeep.format import boxes, dtypes
from tensorkeep.format.boxes import Box, Mesh
from tensorkeep.format.index import Catalog, Grid, Tensor
from tensorkeep.runtime import log
from tensorkeep.state.leaves import Role

# A replicated tensor is not cut into parts of less than this to even out the work.
_SMALLEST_PART = 1 << 20


@dataclass(frozen=True)
class _Kind:
    """The ranks that have the same tensors."""

    sketches: list[Sketch]
    ranks: list[int]


class Planner:
    """Keeps the plan for as long as the structure of the state stays the same."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members = members
        self._structure: list[tuple[bytes, ...]] = []
        self._kinds: list[_Kind] = []
        self._planned: tuple[set[str], Catalog] | None = None

    def plan(self, outlines: Sequence[Outline]) -> Catalog:
        if (structure := [outline[:3] for outline in outlines]) != self._structure:
            ranks = defaultdict(list)
            for rank, outline in enumerate(outlines):
                ranks[outline.sketches].append(rank)
            self._kinds = [_Kind(msgspec.msgpack.decode(s, type=list[Sketch]), r) for s, r in ranks.items()]
            self._structure, self._planned = list(structure), None
        differing = self._compare(outlines) if len(outlines) > 1 else set()
        if self._planned is None or self._planned[0] != differing:
            self._planned = differing, _Assignment(outlines, self._kinds, differing).catalog()
        return self._planned[1]

    def _compare(self, outlines: Sequence[Outline]) -> set[str]:
        """The tensors that may differ between ranks and do. Raises for those that may not."""
        differing: set[str] = set()
        conflicts: dict[str, str] = {}
        described: dict[str, tuple[int, Sketch, int]] = {}
        sampled: dict[str, tuple[int, int]] = {}
        for kind in self._kinds:
            contents = _table([outlines[rank].contents for rank in kind.ranks])
            uneven = (contents != contents[0]).any(axis=0).tolist()
            for sketch, content, differs in zip(kind.sketches, contents[0].tolist(), uneven, strict=True):
                rank, first, other = described.setdefault(sketch.name, (kind.ranks[0], sketch, content))
                unlike = (first.dtype, first.shape, first.role) != (sketch.dtype, sketch.shape, sketch.role)
                if unlike and not {first.role, sketch.role} <= {Role.COMPARED, Role.PER_RANK}:
                    conflicts[sketch.name] = self._pair(rank, kind.ranks[0])
                elif unlike or differs or content != other:
                    differing.add(sketch.name)
            distinct = {outlines[rank].samples: rank for rank in reversed(kind.ranks)}
            for samples, rank in sorted(distinct.items(), key=lambda item: item[1])[:64]:
                for sketch, sample in zip(kind.sketches, _table([samples])[0].tolist(), strict=True):
                    if sample != NO_SAMPLE and sampled.setdefault(sketch.name, (rank, sample))[1] != sample:
                        conflicts.setdefault(sketch.name, self._pair(sampled[sketch.name][0], rank))
        if conflicts:
            raise RankError(
                "Tensors that should be the same on all ranks differ: "
                f"{log.some([f'{name} ({ranks})' for name, ranks in conflicts.items()])}. "
                "If they differ on purpose, wrap their module or optimizer in tk.PerRank(...)."
            )
        return differing

    def _pair(self, first: int, second: int) -> str:
        return f"rank {self.members[first]} and rank {self.members[second]}"


def _table(rows: list[bytes]) -> np.ndarray:
    distinct = dict.fromkeys(rows)
    return np.frombuffer(b"".join(distinct), "<u8").reshape(len(distinct), len(rows[0]) // 8)


def _size(sketch: Sketch) -> int:
    return math.prod(sketch.shape) * dtypes.named(sketch.dtype).itemsize


class _Assignment:
    def __init__(self, outlines: Sequence[Outline], kinds: list[_Kind], differing: set[str]) -> None:
        self._outlines, self._kinds, self._differing = outlines, kinds, differing
        self._sketches: dict[str, Sketch] = {}
        self._holders: dict[str, list[int]] = defaultdict(list)
        for number, kind in enumerate(kinds):
            for sketch in kind.sketches:
                self._sketches.setdefault(sketch.name, sketch)
                self._holders[sketch.name].append(number)
        self._writers: dict[str, int | list[tuple[int, Box]] | Grid] = {}
        self._meshes: dict[Mesh, int] = {}
        self._load = [0] * len(outlines)

    def catalog(self) -> Catalog:
        per_rank = self._differing | {s.name for s in self._sketches.values() if s.role is Role.PER_RANK}
        # Parameters are spread on their own: they are what `save` has to copy before it returns.
        shared: dict[tuple[bool, tuple[int, ...]], list[Sketch]] = defaultdict(list)
        gridded: dict[tuple[int, int], list[Sketch]] = defaultdict(list)
        for name, sketch in self._sketches.items():
            holders = self._holders[name]
            if sketch.mesh is not None:
                gridded[holders[0], sketch.mesh].append(sketch)
            elif sketch.role is Role.SHARDED:
                self._writers[name] = []
            elif name in per_rank or len(self._outlines) == 1:
                self._writers[name] = self._kinds[holders[0]].ranks[0]
            else:
                shared[sketch.is_parameter, tuple(holders)].append(sketch)
        for (number, mesh), sketches in gridded.items():
            self._spread_grids(sketches, self._kinds[number], mesh)
        self._list_boxes()
        for (_, numbers), sketches in shared.items():
            self._spread(sketches, [rank for number in numbers for rank in self._kinds[number].ranks])
        tensors = [
            Tensor(name, s.dtype, s.shape, self._writers[name], name in per_rank) for name, s in self._sketches.items()
        ]
        return Catalog(tensors, list(self._meshes))

    def _spread(self, sketches: list[Sketch], ranks: list[int]) -> None:
        """Largest first, each to the rank with the least so far. One too large for that is cut by rows."""
        sized = sorted(((_size(sketch), sketch) for sketch in sketches), key=lambda item: -item[0])
        largest = max(sum(size for size, _ in sized) // (4 * len(ranks)), _SMALLEST_PART)
        heap = sorted((0, self._load[rank], rank) for rank in ranks)

        def assign(size: int) -> int:
            load, before, rank = heap[0]
            heapq.heapreplace(heap, (load + size + 1, before, rank))
            self._load[rank] += size
            return rank

        for size, sketch in sized:
            parts = min(-(-size // largest), len(ranks), *sketch.shape[:1])
            if parts <= 1:
                self._writers[sketch.name] = assign(size)
                continue
            whole = boxes.whole(sketch.shape)
            rows = [boxes.cut(whole, 0, parts, part) for part in range(parts)]
            self._writers[sketch.name] = [(assign(size * b.volume // whole.volume), b) for b in rows if b.volume]

    def _spread_grids(self, sketches: list[Sketch], kind: _Kind, position: int) -> None:
        """Each tensor is written by one copy of its grid."""
        copies: dict[Mesh, None] = {}
        for encoded in dict.fromkeys(self._outlines[rank].meshes for rank in kind.ranks):
            mesh = msgspec.msgpack.decode(encoded, type=list[Mesh])[position]
            width = len(mesh.ranks) // mesh.shape[0]
            for start in range(0, len(mesh.ranks), width):
                copies[Mesh(mesh.shape[1:], mesh.ranks[start : start + width])] = None
        heap = [(0, number, mesh) for number, mesh in enumerate(copies)]
        for sketch in sorted(sketches, key=lambda sketch: (not sketch.is_parameter, -_size(sketch))):
            load, number, mesh = heap[0]
            heapq.heapreplace(heap, (load + _size(sketch), number, mesh))
            self._writers[sketch.name] = Grid(self._meshes.setdefault(mesh, len(self._meshes)), sketch.dims)

    def _list_boxes(self) -> None:
        offers: dict[tuple[str, Box], list[int]] = defaultdict(list)
        decode = msgspec.msgpack.Decoder(list[tuple[int, Box]]).decode
        for kind in self._kinds:
            for rank in kind.ranks:
                for position, box in decode(self._outlines[rank].boxes):
                    offers[kind.sketches[position].name, box].append(rank)
        for (name, box), ranks in offers.items():
            rank = min(ranks, key=self._load.__getitem__)
            self._load[rank] += box.volume * dtypes.named(self._sketches[name].dtype).itemsize
            if isinstance(writers := self._writers[name], list):
                writers.append((rank, box))
        for name, writers in self._writers.items():
            whole = boxes.whole(self._sketches[name].shape)
            if isinstance(writers, list) and not boxes.tile([box for _, box in writers], whole):
                raise RankError(
                    f"The shards of {name} on the ranks that take part in this save do not add up to it. "
                    "Call it on all ranks that hold a part, with a group that has them all."
                )
