"""A checkpoint's files as they are stored: which there are, whether one is intact, and sending one on. No torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import xxhash

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import index, manifest
from tensorkeep.format.index import Index, Piece
from tensorkeep.format.manifest import METADATA_LIMIT, Manifest
from tensorkeep.runtime.caching import cached_property
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage import verified
from tensorkeep.storage.store import Readable, Reader, Stat, Writable, Writer

# Hears of bytes as they are dealt with, from several threads. What it raises stops the copy.
Advance = Callable[[int], None]


@dataclass
class DataFile:
    """File `number` of a rank's index. Any thread may use it."""

    name: str
    size: int
    index: Index
    number: int

    @property
    def is_large(self) -> bool:
        """Smaller files go side by side, a thread each. Larger ones go in turn, with all threads."""
        return self.size >= 32 << 20

    def pieces(self) -> list[Piece]:
        return list(self.index.pieces(self.number))

    @cached_property
    def content(self) -> bytes:
        """Equal for files with equal bytes."""
        return xxhash.xxh3_128_digest(b"".join(piece.checksum for piece in self.pieces()))

    def is_intact(self, store: Readable) -> bool:
        with suppress(NotFoundError), closing(store.open(self.name)) as reader:
            return verified.is_intact(reader, self.pieces(), store.threads if self.is_large else 1)
        return False

    def send(self, source: Readable, destination: Writable, advance: Advance) -> None:
        """Copy the file, checking every byte on the way."""
        where = f"{source.location}/{self.name}"
        try:
            with closing(source.open(self.name)) as reader:
                if reader.size != self.size:
                    raise CorruptError(f"{where} is damaged: it has {reader.size} of {self.size} bytes")
                writer = destination.create(self.name, self.size)
                try:
                    self._stream(reader, writer, source.threads if self.is_large else 1, where, advance)
                    writer.finish()
                except BaseException:
                    writer.abort()
                    raise
        except NotFoundError:
            raise CorruptError(f"{where} is missing") from None

    def _stream(self, reader: Reader, writer: Writer, threads: int, where: str, advance: Advance) -> None:
        def damage(position: int) -> CorruptError:
            return CorruptError(f"{where} is damaged: wrong checksum in {self._owner(position)}")

        def send(offset: int, data: memoryview) -> None:
            writer.write(offset, data)
            advance(len(data))

        # A writer may hold a block back until the one before has come, so it has to hear of a failure.
        verified.scan(reader, self.pieces(), threads, damage, send, on_error=writer.abort)

    def _owner(self, position: int) -> str:
        """What the byte at `position` belongs to."""
        for shard in self.index.shards:
            bounds = shard.packing.bounds if shard.packing else [shard.start, shard.stop]
            if shard.file == self.number and bounds[0] <= position < bounds[-1]:
                return shard.name
        return "its header"


def files(store: Readable, found: Manifest, ranks: Sequence[int]) -> tuple[dict[str, bytes], list[DataFile]]:
    """What `ranks` have written: their indexes by name, and their data files."""
    indexes: dict[str, bytes] = {}
    data_files: dict[int, list[DataFile]] = {}

    def fetch(rank: int) -> None:
        name = manifest.index_name(found.attempt, rank)
        try:
            indexes[name] = store.get(name, METADATA_LIMIT)
        except NotFoundError:
            raise CorruptError(f"{store.location}/{name} is missing") from None
        own = index.decode(indexes[name], found.indexes[rank], len(found.indexes), f"{store.location}/{name}")
        names = own.names(found.attempt, rank)
        data_files[rank] = [DataFile(name, own.files[number].size, own, number) for number, name in enumerate(names)]

    run_all("copy", min(len(ranks), store.threads), ranks, fetch)
    return indexes, [file for rank in ranks for file in data_files[rank]]


def lack(store: Readable, found: Manifest, listed: Mapping[str, Stat]) -> str | None:
    """Which file of the checkpoint is missing or has the wrong size, if any. `listed` is the folder's listing."""
    own = {name: stat.size for name, stat in listed.items() if name.startswith(f"{found.attempt}-")}
    has_indexes = all(own.get(manifest.index_name(found.attempt, r)) == s.size for r, s in enumerate(found.indexes))
    if has_indexes and sum(own.values()) == found.size:
        return None
    # A network file system's listing may lag behind its files.
    try:
        for file in files(store, found, range(len(found.indexes)))[1]:
            if own.get(file.name) != file.size:
                _check_size(store, file)
    except CorruptError as error:
        return str(error)
    return None


def _check_size(store: Readable, file: DataFile) -> None:
    where = f"{store.location}/{file.name}"
    try:
        with closing(store.open(file.name)) as reader:
            if reader.size != file.size:
                raise CorruptError(f"{where} has {reader.size} of {file.size} bytes")
    except NotFoundError:
        raise CorruptError(f"{where} is missing") from None
