"""The indexes and headers of one of our checkpoints. Each is fetched once it is needed, and many at a time."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from tensorkeep.devices.arena import allocate
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import boxes, index, manifest
from tensorkeep.format.index import Catalog, File, Index, Shard
from tensorkeep.format.manifest import METADATA_LIMIT, Manifest
from tensorkeep.runtime.caching import cached_property
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import PAGE, Readable, Reader, Reopenable

Item = TypeVar("Item")
# Requests for indexes and headers are small, and take a store's latency and nothing else.
_THREADS = 64


class Metadata:
    """What has been fetched so far. A rank's *table* is the part of its index that says where its shards lie.

    One thread asks at a time. The threads of a read only call `open`, and those of `each` take other ranks or files.
    """

    def __init__(self, store: Readable, described: Manifest) -> None:
        self.store, self.manifest, self.ranks = store, described, len(described.indexes)
        self.indexes: dict[int, Index] = {}
        # By rank: its index, or the table that another rank has passed on.
        self.tables: dict[int, Index] = {}
        # Where to ask for tables before the store, if several ranks restore. One that nobody has is empty.
        self.shared: Callable[[list[int]], list[bytes]] | None = None
        self._shards: dict[int, dict[str, list[Shard]]] = {}
        self._names: dict[int, list[str]] = {}
        self._files: dict[str, File] = {}
        # The files whose headers are sound.
        self._checked: set[str] = set()
        # How many of the catalog's tensors the next `fetch_ahead` that has to ask the store looks at.
        self._ahead = 1

    def where(self, name: str) -> str:
        return f"{self.store.location}/{name}"

    def index_name(self, rank: int) -> str:
        return manifest.index_name(self.manifest.attempt, rank)

    def file_name(self, rank: int, shard: Shard) -> str:
        return self._names[rank][shard.file]

    @contextmanager
    def requiring(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError:
            raise CorruptError(f"{self.where(name)} is missing") from None

    def index(self, rank: int) -> Index:
        if rank not in self.indexes:
            # Whoever goes through the ranks in turn gets as many again at once.
            if rank > 2 and rank - 1 in self.indexes and rank - 2 in self.indexes:
                each(self.load, (r for r in range(rank, min(2 * rank, self.ranks)) if r not in self.indexes))
            if rank not in self.indexes:
                self.load(rank)
        return self.indexes[rank]

    @cached_property
    def catalog(self) -> Catalog:
        if (catalog := self.index(0).catalog) is None:
            raise CorruptError(f"{self.store.location} is damaged: rank 0's index has no catalog")
        return catalog

    def shards(self, rank: int, name: str) -> Sequence[Shard]:
        """What `rank` has written of a tensor."""
        if rank not in self._shards:
            self.load(rank)
        return self._shards[rank].get(name, ())

    def load(self, rank: int) -> None:
        with self.requiring(name := self.index_name(rank)):
            data = self.store.get(name, METADATA_LIMIT)
        found = index.decode(data, self.manifest.indexes[rank], self.ranks, self.where(name))
        self._add_table(rank, found)
        self.indexes[rank] = found

    def _add_table(self, rank: int, found: Index) -> None:
        shards = defaultdict(list)
        for shard in found.shards:
            shards[shard.name].append(shard)
        self._names[rank] = found.names(self.manifest.attempt, rank)
        self._files.update(zip(self._names[rank], found.files, strict=True))
        self.tables[rank], self._shards[rank] = found, shards

    def encoded_table(self, rank: int) -> bytes:
        """For other ranks. It is empty unless the index and all its headers are sound."""
        with suppress(CorruptError):
            if rank not in self.indexes:
                self.load(rank)
            for name in self._names[rank]:
                self.check_file(name)
            return index.encode(Index(self.indexes[rank].files, self.indexes[rank].shards, b""))
        return b""

    def fetch(self, wanted: Iterable[tuple[str, Sequence[int]]]) -> None:
        """Get the tables and check the headers that these tensors need from these writers.

        Damage is left for the read that meets it.
        """
        writers: dict[int, list[str]] = defaultdict(list)
        for name, ranks in wanted:
            for rank in ranks:
                writers[rank].append(name)
        lacking = [rank for rank in writers if rank not in self._shards and 0 <= rank < self.ranks]
        for rank, data in zip(lacking, self.shared(lacking), strict=True) if self.shared and lacking else ():
            if data:
                self._add_table(rank, index.decode(data, manifest.seal(data), self.ranks, "another rank's message"))
                self._checked.update(self._names[rank])
        each(self.load, (rank for rank in lacking if rank not in self._shards))
        files = {
            self.file_name(rank, shard)
            for rank, names in writers.items()
            if rank in self._shards and not self._checked.issuperset(self._names[rank])
            for name in names
            for shard in self._shards[rank].get(name, ())
        }
        each(self.check_file, files - self._checked)

    def fetch_ahead(self, name: str, ranks: Sequence[int]) -> None:
        """Tensors are checked one by one, mostly in the catalog's order. So each miss looks further ahead."""
        if all(self._is_checked(rank, name) for rank in ranks):
            return
        catalog, count, self._ahead = self.catalog, self._ahead, 4 * self._ahead
        later = itertools.dropwhile(lambda tensor: tensor.name != name, catalog.tensors)
        following = (
            (tensor.name, catalog.writers(tensor, boxes.whole(tensor.shape)))
            for tensor in itertools.islice(later, min(count, len(catalog.tensors)))
            # Of a tensor in a grid, most readers want a few boxes.
            if not isinstance(tensor.writers, index.Grid)
        )
        self.fetch([(name, ranks), *following])

    def _is_checked(self, rank: int, name: str) -> bool:
        return rank in self._shards and all(self.file_name(rank, s) in self._checked for s in self.shards(rank, name))

    def check_file(self, name: str) -> None:
        """Raise unless a data file has its size and its header."""
        if name not in self._checked:
            self.open(name).close()

    def open(self, name: str) -> Reader:
        file = self._files[name]
        if name in self._checked and isinstance(self.store, Reopenable):
            return self.store.reopen(name, file.size)
        with self.requiring(name):
            reader = self.store.open(name)
            try:
                if reader.size != file.size:
                    raise CorruptError(f"{self.where(name)} is damaged: it has {reader.size} bytes, not {file.size}")
                if name not in self._checked:
                    self._check_header(name, reader)
            except BaseException:
                reader.close()
                raise
        return reader

    def _check_header(self, name: str, reader: Reader) -> None:
        header = self._files[name].header
        if manifest.seal(bytes(reader.read(0, header.size, allocate(header.size + 2 * PAGE)))) != header:
            raise CorruptError(f"{self.where(name)} is damaged: its header has the wrong checksum")
        self._checked.add(name)


def each(request: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Make the requests side by side, and pass over damage."""

    def attempt(item: Item) -> None:
        with suppress(CorruptError):
            request(item)

    if listed := list(items):
        run_all("index", min(len(listed), _THREADS), listed, attempt)
