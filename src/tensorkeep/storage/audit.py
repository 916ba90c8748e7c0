"""Checking a data file as it is stored, without decoding it and without torch."""

import mmap
import threading
from collections.abc import Iterable

import xxhash

from tensorkeep.errors import CorruptError
from tensorkeep.format.index import LARGEST_CHUNK, Piece
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import PAGE, Reader


def is_intact(reader: Reader, pieces: Iterable[Piece], threads: int) -> bool:
    """Whether the file consists of `pieces`, which tile it in order, and nothing else."""
    batches: list[list[Piece]] = []
    for piece in pieces:
        if not batches or piece.stop - batches[-1][0].start > LARGEST_CHUNK:
            batches.append([])
        batches[-1].append(piece)
    if reader.size != (batches[-1][-1].stop if batches else 0):
        return False
    room = max((batch[-1].stop - batch[0].start for batch in batches), default=0) + 2 * PAGE
    scratch = threading.local()

    def check(batch: list[Piece]) -> None:
        if not hasattr(scratch, "view"):
            scratch.view = memoryview(mmap.mmap(-1, room))
        base = batch[0].start
        data = reader.read(base, batch[-1].stop - base, scratch.view)
        if any(xxhash.xxh3_128_digest(data[start - base : stop - base]) != digest for start, stop, digest in batch):
            raise CorruptError("wrong checksum")

    try:
        run_all("audit", min(threads, len(batches)), batches, check)
    except CorruptError:
        return False
    return True
