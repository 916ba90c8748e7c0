"""Where a rank's shards go: into which files, and from there into blocks that are written one by one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from tensorkeep.format import boxes, codecs, dtypes, header, index, manifest
from tensorkeep.format.boxes import Box
from tensorkeep.format.index import Catalog, Grid, Tensor
from tensorkeep.state.leaves import Leaf, Motion, Role
from tensorkeep.state.weights import Watch

# A new file is begun past either. The safetensors library refuses a header of more than 100 MB.
_FILE_SIZE = 1 << 31
_HEADER_SIZE = 1 << 25
# Fewer bytes than this are written again sooner than they are shared.
WORTH_A_FILE = 1 << 16
# Each file costs a sync or a few requests, so a module has one to itself only with this share of the steady bytes.
_SMALLEST_SHARE = 1 / 16
# One bad byte in a shared file hits many checkpoints, so sharing must save this much of a rank's bytes, and
# this many unless they are frozen parameters.
_WORTH_THE_RISK = 1 / 10
_WORTH_THE_RISK_UNFROZEN = 1 << 20

# Tensors that are likely to change together or not at all: their motion, whether they have been seen to
# change, and the path of what holds them.
_Group = tuple[Motion, bool, str]
# The dtype of bytes that are searched, and whether minus infinity is allowed in them.
Watched = tuple[torch.dtype, bool]


class Part(msgspec.Struct, frozen=True, gc=False):
    """A shard that this rank writes."""

    name: str
    dtype: torch.dtype
    box: Box
    watch: Watch
    deferred: bool
    motion: Motion
    codec: str | None
    exposed: tuple[int, str] | None = None

    @property
    def size(self) -> int:
        return self.box.volume * self.dtype.itemsize

    @property
    def search(self) -> Watched:
        return self.dtype, self.watch is Watch.NAN_AND_PLUS_INFINITY


class Extent(msgspec.Struct, frozen=True, gc=False):
    """The bytes that a part takes up in a file. It has position `part` in the list that the layout was made from."""

    part: int
    file: int
    start: int
    stop: int
    chunk: int
    # For a large weight, whose chunks are searched for NaN and infinity one by one.
    watched: Watched | None


@dataclass
class Block:
    """Bytes `start` to `stop` of a file. No chunk crosses a block's edge."""

    file: int
    start: int
    stop: int
    deferred: bool
    extents: list[Extent] = field(default_factory=list)
    # Stretches that hold small weights, which are searched together.
    watched: list[tuple[int, int, Watched]] = field(default_factory=list)


def share(
    leaves: Sequence[Leaf], catalog: Catalog, rank: int, codec_of: Mapping[str, str]
) -> tuple[list[Part], list[torch.Tensor], list[Tensor]]:
    """What the plan gives this rank to write, the tensors for that, and its versions of per-rank tensors."""
    planned = {tensor.name: tensor for tensor in catalog.tensors}
    in_mesh = [rank in mesh.ranks for mesh in catalog.meshes]
    parts, tensors, own = [], [], []
    for leaf in leaves:
        plan, shards = planned[leaf.name], leaf.shards
        if plan.per_rank:
            own.append(Tensor(leaf.name, dtypes.NAMES[leaf.dtype], leaf.shape, rank, per_rank=True))
        elif isinstance(plan.writers, list):
            mine = [box for writer, box in plan.writers if writer == rank]
            if leaf.role is Role.SHARDED:
                shards = [shard for shard in shards if shard[0] in mine]
            else:
                shards = [(box, shards[0][1].detach()[box.within(boxes.whole(leaf.shape))]) for box in mine]
        elif not (in_mesh[plan.writers.mesh] if isinstance(plan.writers, Grid) else plan.writers == rank):
            continue
        # The catalog describes only one rank's version of a tensor that is kept per rank.
        if (codec := codec_of.get(leaf.name)) and not codecs.applies(codec, leaf.shape, leaf.dtype):
            codec = None
        for box, tensor in shards:
            # A device checks frozen weights at the call, and their copy must be of that moment too.
            deferred = leaf.deferred and (leaf.motion is not Motion.FROZEN or tensor.is_cpu)
            parts.append(Part(leaf.name, leaf.dtype, box, leaf.watch, deferred, leaf.motion, codec, leaf.exposed))
            tensors.append(tensor)
    return parts, tensors, own


def _steady_groups(parts: list[Part], volatile: frozenset[str]) -> dict[int, _Group]:
    """The parts that may stay as they are from save to save, by position. One change spoils a whole file."""
    groups = {
        at: (part.motion, part.name in volatile, part.name.rpartition("/")[0])
        for at, part in enumerate(parts)
        if part.motion is not Motion.TRAINED and (part.motion is not Motion.OTHER or part.size >= WORTH_A_FILE)
    }

    def sizes() -> Counter[_Group]:
        found: Counter[_Group] = Counter()
        for at, key in groups.items():
            found[key] += parts[at].size
        return found

    apart = sizes()
    least = max(apart.total() * _SMALLEST_SHARE, WORTH_A_FILE)
    groups = {at: key if apart[key] >= least else (*key[:2], "") for at, key in groups.items()}
    pooled = sizes()
    steady = {key: size for key, size in pooled.items() if size >= WORTH_A_FILE}
    if sum(steady.values()) < _WORTH_THE_RISK_UNFROZEN:
        steady = {key: size for key, size in steady.items() if key[0] is Motion.FROZEN}
    if not steady or sum(steady.values()) < _WORTH_THE_RISK * sum(part.size for part in parts):
        return {}
    return {at: key for at, key in groups.items() if key in steady}


class Layout:
    """Shards lie back to back, as safetensors has them. Deferred, steady and packed parts have files of their own.

    `volatile` names the tensors that were expected to be steady and have changed. It is `None` where no file is
    going to be shared. A layout does not change once it is made, so any thread may read it.
    """

    def __init__(self, parts: list[Part], block: int, compress: bool, volatile: frozenset[str] | None) -> None:
        self.parts, self.compress, self.volatile = parts, compress, volatile
        # By file. Sizes and places are those before packing.
        self.headers: list[bytes] = []
        self.sizes: list[int] = []
        self.extents: list[list[Extent]] = []
        self.blocks: list[Block] = []
        # The files that are worth comparing with the last checkpoint's, and those that are packed.
        self.steady: list[int] = []
        self.packed: set[int] = set()
        self._block = block
        steady_groups = {} if volatile is None else _steady_groups(parts, volatile)
        groups, exposed = defaultdict(list), defaultdict(list)
        for position, part in enumerate(parts):
            if part.exposed:
                exposed[part.exposed[0]].append(position)
                continue
            # A file of empty tensors would have no block to be written with, if it had no header either.
            packed = bool((compress or part.codec) and part.size)
            groups[part.deferred, position not in steady_groups, steady_groups.get(position, ()), packed].append(
                position
            )
        for positions in (*exposed.values(), *groups.values()):
            # Wide elements first keeps every element aligned, so none is cut by a chunk's edge.
            positions.sort(key=lambda at: (-parts[at].dtype.itemsize, -parts[at].watch))
        for _, positions in sorted(exposed.items()):
            self._add_file(positions, deferred=False, packed=False)
        for (deferred, moves, _, packed), positions in sorted(groups.items()):
            for members in self._files(positions):
                if not moves:
                    self.steady.append(len(self.sizes))
                self._add_file(members, deferred, packed)

    def names(self, attempt: str, rank: int) -> list[str]:
        return [manifest.data_name(attempt, rank, file, file in self.packed) for file in range(len(self.sizes))]

    def _files(self, positions: list[int]) -> Iterator[list[int]]:
        first = size = text = 0
        for at, position in enumerate(positions):
            part = self.parts[position]
            length = part.size
            if at > first and (size + length > _FILE_SIZE or text > _HEADER_SIZE):
                yield positions[first:at]
                first, size, text = at, 0, 0
            size, text = size + length, text + len(part.name) + 80
        yield positions[first:]

    def _add_file(self, positions: list[int], deferred: bool, packed: bool) -> None:
        file, parts = len(self.headers), [self.parts[at] for at in positions]
        if packed:
            self.packed.add(file)
        keys = (part.exposed[1] if part.exposed else part.name for part in parts)
        head = b"" if packed else header.encode((key, p.dtype, p.box) for key, p in zip(keys, parts, strict=True))
        extents, start = [], len(head)
        for position, part in zip(positions, parts, strict=True):
            size = part.size
            chunk = (
                index.LARGEST_CHUNK if part.codec and codecs.CODECS[part.codec].long_chunks else index.chunk_size(size)
            )
            watched = part.search if part.watch and size >= index.SMALLEST_CHUNK else None
            extents.append(Extent(position, file, start, start + size, min(chunk, self._block), watched))
            start += size
        blocks = [Block(file, low, high, deferred) for low, high in index.chunks(0, start, self._block)]
        for extent, part in zip(extents, parts, strict=True):
            for low, high in index.chunks(extent.start, extent.stop, self._block):
                block = blocks[low // self._block]
                block.extents.append(extent)
                if part.watch and not extent.watched:
                    joins = block.watched and block.watched[-1][1:] == (low, part.search)
                    block.watched.append((block.watched.pop()[0] if joins else low, high, part.search))
        self.headers.append(head)
        self.sizes.append(start)
        self.extents.append(extents)
        self.blocks += blocks
