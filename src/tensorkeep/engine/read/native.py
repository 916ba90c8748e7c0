"""One of our checkpoints as a source. It opens only the indexes and files that a read needs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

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
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import PAGE, Readable, Reader, Reopenable

Item = TypeVar("Item")

# Requests for indexes and headers are small, and take a store's latency and nothing else.
METADATA_THREADS = 64

# By rank: its files and shards as another rank has found them, or nothing.
Tables = Callable[[list[int]], list[bytes]]


class NativeSource:
    """A committed checkpoint in tensorkeep's own format, with the indexes that have been read so far.

    One thread plans and reads at a time. The threads of a read only open files, and those that fetch metadata
    each take other ranks or files.
    """

    def __init__(self, store: Readable, described: Manifest) -> None:
        self.location, self.ranks, self.per_rank = store.location, len(described.indexes), described.per_rank
        self.store, self._manifest = store, described
        self.attempt, self.is_standalone = described.attempt, described.standalone
        self._indexes: dict[int, Index] = {}
        # By rank: its index, or the part of it that another rank has passed on.
        self._tables: dict[int, Index] = {}
        self._shards: dict[int, dict[str, list[Shard]]] = {}
        self._names: dict[int, list[str]] = {}
        self._files: dict[str, File] = {}
        self._checked: set[str] = set()
        self._span = store.request
        # Where to ask before the store, if several ranks restore.
        self.tables: Tables | None = None
        # How many of the catalog's tensors the next `check` that has to ask the store looks at.
        self._ahead = 1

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
            # Whoever goes through the ranks in turn gets as many again at once.
            if rank > 2 and rank - 1 in self._indexes and rank - 2 in self._indexes:
                _each(self._load, (r for r in range(rank, min(2 * rank, self.ranks)) if r not in self._indexes))
            if rank not in self._indexes:
                self._load(rank)
        return self._indexes[rank]

    def _load(self, rank: int) -> None:
        name = manifest.index_name(self._manifest.attempt, rank)
        with self._present(name):
            data = self.store.get(name, METADATA_LIMIT)
        found = index.decode(data, self._manifest.indexes[rank], self.ranks, self._where(name))
        self._enter(rank, found)
        self._indexes[rank] = found

    def _enter(self, rank: int, found: Index) -> None:
        shards = defaultdict(list)
        for shard in found.shards:
            shards[shard.name].append(shard)
        self._names[rank] = found.names(self._manifest.attempt, rank)
        self._files.update(zip(self._names[rank], found.files, strict=True))
        self._tables[rank], self._shards[rank] = found, shards

    def table(self, rank: int) -> bytes:
        """For other ranks: where this one's shards lie. Empty unless its index and all its headers are sound."""
        with suppress(CorruptError):
            if rank not in self._indexes:
                self._load(rank)
            for name in self._names[rank]:
                self._open(name).close()
            return index.encode(Index(self._indexes[rank].files, self._indexes[rank].shards, b""))
        return b""

    def _fetch(self, wanted: Iterable[tuple[str, Sequence[int]]]) -> None:
        """Get the indexes and check the headers that these tensors need from these writers, many at a time.

        Damage is left for the read that meets it.
        """
        writers: dict[int, list[str]] = defaultdict(list)
        for name, ranks in wanted:
            for rank in ranks:
                writers[rank].append(name)
        lacking = [rank for rank in writers if rank not in self._shards and 0 <= rank < self.ranks]
        for rank, data in zip(lacking, self.tables(lacking), strict=True) if self.tables and lacking else ():
            if data:
                self._enter(rank, index.decode(data, manifest.seal(data), self.ranks, "another rank's message"))
                self._checked.update(self._names[rank])
        _each(self._load, (rank for rank in lacking if rank not in self._shards))
        files = {
            self._file(rank, shard.file)
            for rank, names in writers.items()
            if rank in self._shards and not self._checked.issuperset(self._names[rank])
            for name in names
            for shard in self._shards[rank].get(name, ())
        }
        _each(lambda name: self._open(name).close(), files - self._checked)

    def _writers(self, stored: Stored, box: Box) -> Sequence[int]:
        return self._catalog.writers(self._tensors[stored.name], box) if stored.rank is None else [stored.rank]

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

    @property
    def lost(self) -> list[int]:
        """The ranks of the run that have no index, since they were dead when it was rescued."""
        lost = self._index(0).lost
        if lost != sorted(set(lost)) or (lost and lost[-1] >= self.ranks + len(lost)):
            raise CorruptError(f"{self.location} is damaged: its lost ranks are none of the run's")
        return lost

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

    def checksums(self, stored: Stored) -> tuple[tuple[Box, int, int, str | None, bytes], ...]:
        """For each shard of a tensor: its box, where its chunks are cut, its codec, and their stored checksums."""
        shards = [shard for _, shard, _ in self._locate(stored, boxes.whole(stored.shape))] if stored.size else []
        return tuple(
            (s.box, s.chunk, s.start % s.chunk, s.packing.codec if s.packing else None, (s.packing or s).checksums)
            for s in shards
        )

    def _locate(self, stored: Stored, box: Box, ranks: Sequence[int] | None = None) -> list[tuple[int, Shard, Box]]:
        """The shards that `box` touches, each with its rank and the overlap."""
        found = []
        for rank in self._writers(stored, box) if ranks is None else ranks:
            if not 0 <= rank < self.ranks:
                break
            if rank not in self._shards:
                self._load(rank)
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
        whole = boxes.whole(stored.shape)
        ranks = self._writers(stored, whole)
        if self.ranks > 1 and not all(self._is_checked(rank, stored.name) for rank in ranks):
            self._fetch([(stored.name, ranks), *self._following(stored.name)])
        for rank, shard, _ in self._locate(stored, whole, ranks):
            if (name := self._file(rank, shard.file)) not in self._checked:
                self._open(name).close()

    def _is_checked(self, rank: int, name: str) -> bool:
        shards = self._shards.get(rank)
        return shards is not None and all(self._file(rank, s.file) in self._checked for s in shards.get(name, ()))

    def _following(self, name: str) -> Iterator[tuple[str, Sequence[int]]]:
        """Tensors are checked one by one, mostly in the catalog's order. So each miss looks further ahead."""
        count, self._ahead = self._ahead - 1, 4 * self._ahead
        later = itertools.dropwhile(lambda tensor: tensor.name != name, self._catalog.tensors)
        # Of a tensor in a grid, most readers want a few boxes.
        for tensor in itertools.islice(later, min(count + 1, len(self._catalog.tensors))):
            if not isinstance(tensor.writers, index.Grid):
                yield tensor.name, self._catalog.writers(tensor, boxes.whole(tensor.shape))

    def _open(self, name: str) -> Reader:
        file = self._files[name]
        if name in self._checked and isinstance(self.store, Reopenable):
            return self.store.reopen(name, file.size)
        with self._present(name):
            reader = self.store.open(name)
            try:
                if reader.size != file.size:
                    raise CorruptError(f"{self._where(name)} is damaged: it has {reader.size} bytes, not {file.size}")
                if name not in self._checked:
                    self._check_header(name, reader)
            except BaseException:
                reader.close()
                raise
        return reader

    def _check_header(self, name: str, reader: Reader) -> None:
        header = self._files[name].header
        if manifest.seal(bytes(reader.read(0, header.size, allocate(header.size + 2 * PAGE)))) != header:
            raise CorruptError(f"{self._where(name)} is damaged: its header has the wrong checksum")
        self._checked.add(name)

    def _damage(self, name: str, shard: Shard) -> CorruptError:
        return CorruptError(f"{self._where(name)} is damaged: {shard.name} has the wrong checksum")

    def plan(self, reads: Sequence[Read]) -> list[spans.Span]:
        # By rank and file, and then by the shard's place in it.
        wanted: dict[tuple[int, int], dict[int, tuple[Shard, list[tuple[Read, Box]]]]] = defaultdict(dict)
        writers = [self._writers(read.stored, read.box) for read in reads]
        if self.ranks > 1:
            self._fetch((read.stored.name, ranks) for read, ranks in zip(reads, writers, strict=True))
        for read, ranks in zip(reads, writers, strict=True):
            for rank, shard, overlap in self._locate(read.stored, read.box, ranks):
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


def _each(work: Callable[[Item], None], items: Iterable[Item]) -> None:
    def attempt(item: Item) -> None:
        with suppress(CorruptError):
            work(item)

    listed = list(items)
    if listed:
        run_all("index", min(len(listed), METADATA_THREADS), listed, attempt)
