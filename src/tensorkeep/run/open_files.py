"""A checkpoint's files, held open. On a local disk they stay readable when they are deleted."""

import mmap
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.storage.store import PAGE, Listing, Readable, Reader


def files_of(names: Iterable[str], attempt: str) -> list[str]:
    return [name for name in names if manifest.attempt_of(name) == attempt and name.startswith(f"{attempt}-")]


@dataclass
class _SharedReader:
    reader: Reader
    size: int
    # Keeps the file open while this reader is.
    owner: object
    stamp: str | None = None

    def read(self, offset: int, length: int, scratch: memoryview) -> memoryview:
        return self.reader.read(offset, length, scratch)

    def read_cached(self, offset: int, into: memoryview) -> bool:
        return self.reader.read_cached(offset, into)

    def close(self) -> None:
        self.owner = None


class OpenFiles:
    """A `Readable` that any thread may use. Its files are closed by `close`, or once nothing refers to it."""

    def __init__(self, store: Readable, names: Iterable[str]) -> None:
        self.location, self.threads, self.request = store.location, store.threads, store.request
        self.readers: dict[str, Reader] = {}
        self.close = weakref.finalize(self, _close, self.readers)
        self.close.atexit = False
        try:
            for name in names:
                # A reader that needs the file will find it missing.
                with suppress(NotFoundError, CorruptError):
                    self.readers[name] = store.open(name)
        except BaseException:
            self.close()
            raise

    def child(self, name: str) -> NoReturn:
        raise NotFoundError(f"{self.location} has no folders")

    def list(self) -> Listing:
        return Listing([*self.readers], [])

    def open(self, name: str) -> Reader:
        if name not in self.readers:
            raise NotFoundError(f"{self.location}/{name} is missing")
        return _SharedReader(self.readers[name], self.readers[name].size, self)

    def get(self, name: str, limit: int) -> bytes:
        if (reader := self.open(name)).size > limit:
            raise CorruptError(f"{self.location}/{name} has {reader.size} bytes, over the limit of {limit}")
        return bytes(reader.read(0, reader.size, memoryview(mmap.mmap(-1, reader.size + 2 * PAGE))))


def _close(readers: dict[str, Reader]) -> None:
    for reader in readers.values():
        reader.close()
