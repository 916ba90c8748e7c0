"""A rank's index: where its shards lie, their checksums, and its values. Rank 0's has the catalog."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec

from tensorkeep.errors import CorruptError
from tensorkeep.format import boxes
from tensorkeep.format.boxes import Box, Mesh
from tensorkeep.format.manifest import METADATA_LIMIT, Count, Seal, data_name, seal

CHECKSUM_SIZE = 16
SMALLEST_CHUNK = 1 << 17
LARGEST_CHUNK = 1 << 22
# A chunk of this size and its copy fit in a core's cache.
_CACHED_CHUNK = 1 << 19


class Grid(msgspec.Struct, frozen=True, gc=False):
    """A tensor that the axes of one of the catalog's meshes cut, in turn, along `dims`."""

    mesh: Count
    dims: tuple[Count, ...]


class Tensor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A global tensor and who wrote it: one rank, a list of ranks with their boxes, or a grid."""

    name: str
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, le=1 << 62)], ...]
    writers: Count | list[tuple[Count, Box]] | Grid
    # Each rank that has it wrote its own. The catalog describes the lowest rank's.
    per_rank: bool = False


class Catalog(msgspec.Struct, frozen=True):
    tensors: list[Tensor]
    meshes: list[Mesh]

    def writers(self, tensor: Tensor, wanted: Box) -> list[int]:
        """The ranks whose indexes a reader of `wanted` needs."""
        writers = tensor.writers
        if isinstance(writers, int):
            return [writers]
        if isinstance(writers, Grid):
            return boxes.holders(tensor.shape, self.meshes[writers.mesh], writers.dims, wanted)
        return list(dict.fromkeys(rank for rank, box in writers if box.overlap(wanted)))


class Packing(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A shard in a packed file, whose chunk `n` is stored at bytes `bounds[n]` to `bounds[n + 1]`."""

    dtype: str
    codec: str | None
    bounds: list[Count]
    # Of the bytes as they are stored.
    checksums: bytes


class Piece(NamedTuple):
    """Stored bytes that have one checksum."""

    start: int
    stop: int
    checksum: bytes


class Shard(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One box of a tensor, row by row, at bytes `start` to `stop` of a file, or of a packed one once unpacked."""

    name: str
    box: Box
    file: Count
    start: Count
    stop: Count
    chunk: Annotated[int, msgspec.Meta(ge=SMALLEST_CHUNK, le=LARGEST_CHUNK)]
    # Of the bytes that the tensor had.
    checksums: bytes
    packing: Packing | None = None

    def number(self, position: int) -> int:
        """Which of the shard's chunks holds byte `position`."""
        return position // self.chunk - self.start // self.chunk

    def checksum(self, start: int) -> bytes:
        """The checksum of the stored form of the chunk that begins at byte `start`."""
        at = self.number(start) * CHECKSUM_SIZE
        return (self.packing or self).checksums[at : at + CHECKSUM_SIZE]

    def checksums_of(self, start: int, stop: int) -> bytes:
        """Those of the chunks from byte `start` to `stop`, before packing, end to end."""
        return self.checksums[self.number(start) * CHECKSUM_SIZE : (self.number(stop - 1) + 1) * CHECKSUM_SIZE]

    def stored(self, start: int, stop: int) -> tuple[int, int]:
        """Where the whole chunks from `start` to `stop` lie in the file as it is stored."""
        if self.packing is None:
            return start, stop
        return self.packing.bounds[self.number(start)], self.packing.bounds[self.number(stop - 1) + 1]


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    size: Count
    # A packed file has no header.
    header: Seal
    packed: bool = False


class Index(msgspec.Struct, frozen=True, omit_defaults=True):
    files: list[File]
    shards: list[Shard]
    values: bytes
    # This rank's versions of the tensors that are kept per rank.
    own: list[Tensor] = []
    generators: bytes | None = None
    catalog: Catalog | None = None
    # The values of all ranks in one tree, where that is more than rank 0's.
    merged: bytes | None = None
    # Beside the catalog: the lossy codec of each tensor that has one.
    codecs: dict[str, str] = {}
    # Tensors that were expected to stay as they are and have not. The next save puts them in files of their own.
    restless: list[str] = []
    # What the script gave its optimizers and schedulers, as values.
    given: bytes | None = None
    # What `format/notes.py` encodes.
    notes: bytes | None = None
    # Beside the catalog: the ranks of the run that were lost before a rescue. The indexes are those of the others.
    lost: list[Count] = []

    def names(self, attempt: str, rank: int) -> list[str]:
        """What `files` are called."""
        return [data_name(attempt, rank, number, file.packed) for number, file in enumerate(self.files)]

    def pieces(self, file: int) -> Iterator[Piece]:
        """All bytes of a file as it is stored, in order."""
        if (header := self.files[file].header).size:
            yield Piece(0, header.size, bytes.fromhex(header.checksum))
        for shard in self.shards:
            if shard.file == file:
                for start, stop in chunks(shard.start, shard.stop, shard.chunk):
                    yield Piece(*shard.stored(start, stop), shard.checksum(start))


def chunk_size(size: int) -> int:
    """About a sixteenth of a shard, so that a reader of a part of it reads little else."""
    return min(max(1 << max(size.bit_length() - 5, 0), SMALLEST_CHUNK), _CACHED_CHUNK)


def chunks(start: int, stop: int, chunk: int) -> Iterator[tuple[int, int]]:
    """Bytes `start` to `stop` of a file, cut at every multiple of `chunk`."""
    while start < stop:
        end = min(start - start % chunk + chunk, stop)
        yield start, end
        start = end


def encode(index: Index) -> bytes:
    return msgspec.msgpack.encode(index)


def decode(data: bytes, expected: Seal, ranks: int, where: str) -> Index:
    try:
        if seal(data) != expected:
            cut = len(data) != expected.size
            raise ValueError(f"it has {len(data)} of {expected.size} bytes" if cut else "wrong checksum")
        index = msgspec.msgpack.decode(data, type=Index)
        _check_shapes(index)
        _check_shards(index)
        if index.catalog:
            _check_catalog(index.catalog, ranks)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{where} is damaged: {error}") from None
    return index


def _check_shapes(index: Index) -> None:
    """First, since the product of a long list of large numbers takes long."""
    catalog = index.catalog or Catalog([], [])
    shapes = {tensor.shape for tensor in catalog.tensors + index.own} | {mesh.shape for mesh in catalog.meshes}
    if not all(map(boxes.is_shape, shapes | {shard.box.size for shard in index.shards})):
        raise ValueError("a shape is not that of any tensor")


def _check_shards(index: Index) -> None:
    """Headers and shards must tile each file, which leaves no byte without a checksum."""
    ends = [file.header.size for file in index.files]
    if any(end > METADATA_LIMIT for end in ends):
        raise ValueError("a header is over the limit of 1 GiB")
    stored = list(ends)
    for shard in index.shards:
        count = -(-shard.stop // shard.chunk) - shard.start // shard.chunk if shard.stop > shard.start else 0
        if (
            shard.file >= len(ends)
            or not ends[shard.file] == shard.start <= shard.stop
            or shard.chunk.bit_count() != 1
            or len(shard.checksums) != count * CHECKSUM_SIZE
            or index.files[shard.file].packed != (shard.packing is not None)
            or (shard.packing and not _packing_fits(shard, shard.packing, stored[shard.file]))
        ):
            raise ValueError(f"the place of {shard.name} does not fit its file")
        ends[shard.file] = shard.stop
        stored[shard.file] = shard.packing.bounds[-1] if shard.packing else shard.stop
    if stored != [file.size for file in index.files]:
        raise ValueError("its shards do not add up to its files")


def _packing_fits(shard: Shard, packing: Packing, start: int) -> bool:
    """No chunk is empty, and none has grown."""
    bounds = packing.bounds
    if len(packing.checksums) != len(shard.checksums) or len(bounds) != len(shard.checksums) // CHECKSUM_SIZE + 1:
        return False
    pairs = zip(itertools.pairwise(bounds), chunks(shard.start, shard.stop, shard.chunk), strict=True)
    return bounds[0] == start and all(0 < end - begin <= high - low for (begin, end), (low, high) in pairs)


def _check_catalog(catalog: Catalog, ranks: int) -> None:
    for mesh in catalog.meshes:
        if min(mesh.shape, default=1) < 1 or math.prod(mesh.shape) != len(mesh.ranks):
            raise ValueError("a mesh does not have its shape")
        if not 0 <= min(mesh.ranks) <= max(mesh.ranks) < ranks:
            raise ValueError("a mesh names a rank that did not take part")
    for tensor in catalog.tensors:
        writers, ndim = tensor.writers, len(tensor.shape)
        if isinstance(writers, int):
            fits = writers < ranks
        elif isinstance(writers, Grid):
            fits = (
                writers.mesh < len(catalog.meshes)
                and len(writers.dims) == len(catalog.meshes[writers.mesh].shape)
                and all(dim < ndim for dim in writers.dims)
            )
        else:
            fits = all(rank < ranks and len(box.offset) == len(box.size) == ndim for rank, box in writers)
        if not fits:
            raise ValueError(f"the writers of {tensor.name} do not fit it")
