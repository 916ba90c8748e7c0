"""The one reader of data files. It hands out only chunks that match their checksums, and needs no torch."""

import mmap
import threading
from collections.abc import Callable, Iterable

import xxhash

from tensorkeep.errors import CorruptError
from tensorkeep.format.index import LARGEST_CHUNK, Piece
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import PAGE, Reader


class Scratch(threading.local):
    """Room for one read of up to `length` bytes. Each thread has its own, from its first use on."""

    def __init__(
        self, length: int, allocate: Callable[[int], memoryview] = lambda size: memoryview(mmap.mmap(-1, size))
    ) -> None:
        self._length, self._allocate = length, allocate
        self._view: memoryview | None = None

    @property
    def view(self) -> memoryview:
        if self._view is None:
            self._view = self._allocate(self._length + 2 * PAGE)
        return self._view


class Fetched:
    """Bytes `start` to `stop` of a file, read in one request. They last until `buffer` is used again.

    A check of the files must see the disk, so a copy in this machine's memory is taken only with `from_cache`.
    """

    def __init__(self, reader: Reader, start: int, stop: int, buffer: memoryview, from_cache: bool = False) -> None:
        self._start, self._data = start, buffer[: stop - start]
        if not (from_cache and reader.read_cached(start, self._data)):
            self._data = reader.read(start, stop - start, buffer)

    def chunk(self, start: int, stop: int, checksum: bytes) -> memoryview | None:
        """Bytes `start` to `stop` of the file, or `None` if they are damaged."""
        chunk = self._data[start - self._start : stop - self._start]
        return chunk if len(chunk) == stop - start and xxhash.xxh3_128_digest(chunk) == checksum else None

    def unchecked(self, start: int, stop: int) -> memoryview:
        """Several chunks in a row, each of which has passed `chunk`."""
        return self._data[start - self._start : stop - self._start]


def scan(
    reader: Reader,
    pieces: Iterable[Piece],
    threads: int,
    damage: Callable[[int], CorruptError],
    consume: Callable[[int, memoryview], None] = lambda offset, data: None,
    on_error: Callable[[], None] = lambda: None,
) -> None:
    """Hand a whole file, which `pieces` tile in order, to `consume`, a few MiB at a time and from several threads.

    Raises what `damage` makes of the position of a bad piece.
    """
    batches: list[list[Piece]] = []
    for piece in pieces:
        # A batch begins on a page where it can: direct I/O needs that.
        if not batches or piece.start % LARGEST_CHUNK == 0 or piece.start - batches[-1][0].start >= LARGEST_CHUNK:
            batches.append([])
        batches[-1].append(piece)
    scratch = Scratch(max((batch[-1].stop - batch[0].start for batch in batches), default=0))

    def work(batch: list[Piece]) -> None:
        start, stop = batch[0].start, batch[-1].stop
        fetched = Fetched(reader, start, stop, scratch.view)
        for piece in batch:
            if fetched.chunk(*piece) is None:
                raise damage(piece.start)
        consume(start, fetched.unchecked(start, stop))

    run_all("scan", min(threads, len(batches)), batches, work, on_error)


def is_intact(reader: Reader, pieces: Iterable[Piece], threads: int) -> bool:
    """Whether the file consists of `pieces`, which tile it in order, and nothing else."""
    pieces = list(pieces)
    if reader.size != (pieces[-1].stop if pieces else 0):
        return False
    try:
        scan(reader, pieces, threads, CorruptError)
    except CorruptError:
        return False
    return True
