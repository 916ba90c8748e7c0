"""One of our checkpoints as a source. It opens only the indexes and files that a read needs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tensorkeep.devices import generators
from tensorkeep.devices.arena import allocate
from tensorkeep.engine.read import spans
from tensorkeep.errors import CorruptError, NotFoundError, UnsupportedError
from tensorkeep.format import boxes, codecs, dtypes, index, manifest, tree, values
from tensorkeep.format.boxes import Box
from tensorkeep.format.index import Catalog, File, Index, Shard, Tensor
from tensorkeep.format.manifest import METADATA_LIMIT, Manifest
from tensorkeep.format.notes import Notes
from tensorkeep.format.notes import decode as decode_notes
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.storage.store import PAGE, Readable, Reader


class NativeSource:
    """A committed checkpoint in tensorkeep's own format, with the indexes that have been read so far.

    One thread plans and reads at a time. The threads of a read only open files.
    """

    def __init__(self, store: Readable, described: Manifest) -> None:
        self.location, self.ranks, self.per_rank = store.location, len(described.indexes), described.per_rank
        self.store, self._manifest = store, described
        self.is_standalone = described.standalone
        self._indexes: dict[int, Index] = {}
        self._shards: dict[int, dict[str, list[Shard]]] = {}
        self._names: dict[int, list[str]] = {}
        self._files: dict[str, File] = {}
        self._checked: set[str] = set()
        self._span = store.request

    def _where(self, name: str) -> str:
        return f"{self.location}/{name}"

    @contextmanager
    def _present(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError:
            raise CorruptError(f"{self._where(name)} is missing") from None

    def _index(self, rank: int) -> Index:
        if rank not in self._indexes:
            name = manifest.index_name(self._manifest.attempt, rank)
            with self._present(name):
                data = self.store.get(name, METADATA_LIMIT)
            found = index.decode(data, self._manifest.indexes[rank], self.ranks, self._where(name))
            self._shards[rank] = defaultdict(list)
            for shard in found.shards:
                self._shards[rank][shard.name].append(shard)
            self._names[rank] = found.names(self._manifest.attempt, rank)
            self._files.update(zip(self._names[rank], found.files, strict=True))
            self._indexes[rank] = found
        return self._indexes[rank]

    def _file(self, rank: int, number: int) -> str:
        return self._names[rank][number]

    @cached_property
    def _catalog(self) -> Catalog:
        if (catalog := self._index(0).catalog) is None:
            raise CorruptError(f"{self.location} is damaged: rank 0's index has no catalog")
        return catalog

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self._catalog.tensors}

    def tree(self, rank: int | None = None) -> Tree:
        found = self._index(rank or 0)
        own = {} if rank is None else {tensor.name: tensor for tensor in found.own}
        lossy = self._index(0).codecs

        def handle(name: str) -> Stored:
            tensor = own.get(name) or self._tensors[name]
            writer = tensor.writers if tensor.per_rank and isinstance(tensor.writers, int) else None
            return Stored(name, dtypes.named(tensor.dtype), tensor.shape, writer, lossy.get(name))

        return self._decode((found.merged if rank is None else None) or found.values, rank or 0, handle)

    def generators(self, rank: int) -> dict[str, Any] | None:
        if (data := self._index(rank).generators) is None:
            return None
        states = self._decode(data, rank, dict[str, Any]().__getitem__)
        generators.check(states, self.location)
        return states

    def given(self, rank: int) -> Tree:
        data = self._index(rank).given
        return {} if data is None else self._decode(data, rank, dict[str, Any]().__getitem__)

    def notes(self, rank: int) -> Notes:
        return decode_notes(self._index(rank).notes, self._where(manifest.index_name(self._manifest.attempt, rank)))

    def _decode(self, data: bytes, rank: int, handle: Callable[[str], Any]) -> Tree:
        where = self._where(manifest.index_name(self._manifest.attempt, rank))
        if not isinstance(decoded := values.decode(data, handle, where), dict):
            raise CorruptError(f"{where} is damaged: its values are no dict")
        return decoded

    def boxes_of(self, stored: Stored) -> list[Box]:
        """The shards in which a tensor is stored."""
        return [box for _, _, box in self._locate(stored, boxes.whole(stored.shape))] if stored.size else []

    def _locate(self, stored: Stored, box: Box) -> list[tuple[int, Shard, Box]]:
        """The shards that `box` touches, each with its rank and the overlap."""
        ranks = self._catalog.writers(self._tensors[stored.name], box) if stored.rank is None else [stored.rank]
        found = []
        for rank in ranks:
            if not 0 <= rank < self.ranks:
                break
            self._index(rank)
            for shard in self._shards[rank].get(stored.name, ()):
                size = shard.box.size
                if not len(size) == len(shard.box.offset) == len(stored.shape) or (
                    math.prod(size) * stored.dtype.itemsize != shard.stop - shard.start
                ):
                    raise CorruptError(f"{self.location} is damaged: a shard of {stored.name} has another size")
                if shard.packing:
                    self._check_packing(shard, shard.packing, stored)
                if overlap := shard.box.overlap(box):
                    found.append((rank, shard, overlap))
        is_one_shard = len(found) == 1 and found[0][2] == box
        if not is_one_shard and not boxes.tile([overlap for _, _, overlap in found], box):
            raise CorruptError(f"{self.location} is damaged: its shards do not add up to {stored.name}")
        return found

    def _check_packing(self, shard: Shard, packing: index.Packing, stored: Stored) -> None:
        if packing.codec is not None and packing.codec not in codecs.CODECS:
            raise UnsupportedError(
                f"{self.location} has {stored.name} in the codec {packing.codec!r}. Upgrade tensorkeep."
            )
        is_misplaced = shard.start % stored.dtype.itemsize or (packing.codec and not stored.shape)
        if is_misplaced or packing.dtype != dtypes.NAMES[stored.dtype]:
            raise CorruptError(f"{self.location} is damaged: a packed shard of {stored.name} does not fit it")

    def check(self, stored: Stored) -> None:
        for rank, shard, _ in self._locate(stored, boxes.whole(stored.shape)):
            if (name := self._file(rank, shard.file)) not in self._checked:
                self._open(name).close()

    def _open(self, name: str) -> Reader:
        with self._present(name):
            reader = self.store.open(name)
            try:
                if name not in self._checked:
                    self._check_file(name, reader)
            except BaseException:
                reader.close()
                raise
        return reader

    def _check_file(self, name: str, reader: Reader) -> None:
        file = self._files[name]
        if reader.size != file.size:
            raise CorruptError(f"{self._where(name)} is damaged: it has {reader.size} bytes, not {file.size}")
        scratch = allocate(file.header.size + 2 * PAGE)
        if manifest.seal(bytes(reader.read(0, file.header.size, scratch))) != file.header:
            raise CorruptError(f"{self._where(name)} is damaged: its header has the wrong checksum")
        self._checked.add(name)

    def _damage(self, name: str, shard: Shard) -> CorruptError:
        return CorruptError(f"{self._where(name)} is damaged: {shard.name} has the wrong checksum")

    def plan(self, reads: Sequence[Read]) -> list[spans.Span]:
        # By rank and file, and then by the shard's place in it.
        wanted: dict[tuple[int, int], dict[int, tuple[Shard, list[tuple[Read, Box]]]]] = defaultdict(dict)
        for read in reads:
            for rank, shard, overlap in self._locate(read.stored, read.box):
                wanted[rank, shard.file].setdefault(shard.start, (shard, []))[1].append((read, overlap))
        return [
            span
            for file, shards in wanted.items()
            for span in spans.join(self._file(*file), itertools.starmap(spans.shard_read, shards.values()), self._span)
        ]

    def read(self, reads: Sequence[Read]) -> None:
        def on_damage(name: str, shard: Shard) -> None:
            raise self._damage(name, shard)

        # A store may find out only now that a file is gone.
        with self._present("a data file"):
            spans.read(self.plan(reads), self._open, on_damage, self.store.threads)

    def verify(self, progress: Callable[[int], None]) -> list[str]:
        """Check every byte. Returns a line for each piece of damage."""
        problems: dict[str, None] = {}

        @contextmanager
        def noting() -> Iterator[None]:
            try:
                yield
            except CorruptError as error:
                problems[str(error)] = None

        def note(name: str, shard: Shard) -> None:
            problems[str(self._damage(name, shard))] = None

        for rank in range(self.ranks):
            with noting():
                by_file = defaultdict(list)
                for shard in self._index(rank).shards:
                    by_file[self._file(rank, shard.file)].append(spans.ShardRead(shard, shard.start, shard.stop))
                for name, wanted in by_file.items():
                    with noting():
                        self._open(name).close()
                        spans.read(spans.join(name, wanted, self._span), self._open, note, self.store.threads, progress)
                self.tree(rank)
                self.generators(rank)
                self.given(rank)
                self.notes(rank)
        with noting():
            for _, leaf in () if problems else tree.leaves(self.tree()):
                for stored in tree.handles(leaf):
                    self._locate(stored, boxes.whole(stored.shape))
        return list(problems)
