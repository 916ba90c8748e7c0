"""Stretches of bytes in other tools' files: a file, a slice of one, or bytes in memory."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

from tensorkeep.devices.arena import Slot
from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError
from tensorkeep.format.manifest import METADATA_LIMIT
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import PAGE, Readable, Reader


class Region(Protocol):
    """Bytes that any thread can read, each with a cursor of its own."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int, cursor: "Cursor") -> memoryview:
        """Exactly these bytes, which last until the cursor's next read."""


class Cursor:
    """One thread's means of reading: the file that it read last, still open, and memory to read into."""

    def __init__(self) -> None:
        self._open: tuple[FileRegion, Reader] | None = None
        self._scratch = memoryview(b"")

    def read(self, file: "FileRegion", offset: int, length: int) -> memoryview:
        if self._open is None or self._open[0] is not file:
            self.close()
            self._open = file, file.open()
        if len(self._scratch) < length + 2 * PAGE:
            self._scratch = Slot(length + 2 * PAGE).view
        return self._open[1].read(offset, length, self._scratch)

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class FileRegion:
    """A whole file, which must stay as it was when this was made. Any thread may read it."""

    def __init__(self, store: Readable, name: str) -> None:
        self.where = f"{store.location}/{name}"
        self._store, self._name = store, name
        self._version: object = None
        reader = self.open()
        self.size = reader.size
        reader.close()

    def open(self) -> Reader:
        try:
            reader = self._store.open(self._name)
        except NotFoundError:
            raise CorruptError(f"{self.where} is missing") from None
        # Other tools save over their files, and have no checksums that would show it.
        version = reader.size, os.stat(self.where).st_mtime_ns if isinstance(self._store, LocalStore) else reader.stamp
        if self._version not in (None, version):
            reader.close()
            raise CorruptError(f"{self.where} has changed since it was opened")
        self._version = version
        return reader

    def read(self, offset: int, length: int, cursor: Cursor) -> memoryview:
        if offset + length > self.size or len(data := cursor.read(self, offset, length)) < length:
            raise self.cut_short(offset + length)
        return data

    def cut_short(self, wanted: int) -> CorruptError:
        return CorruptError(f"{self.where} is cut short: it has {self.size} bytes, and needs {wanted} or more")


@dataclass(frozen=True, eq=False)
class Slice:
    """`size` bytes of another region, from `start` on."""

    whole: Region
    start: int
    size: int

    def read(self, offset: int, length: int, cursor: Cursor) -> memoryview:
        if min(offset, length, self.start) < 0 or offset + length > self.size:
            raise ValueError("a record lies outside the part that holds it")
        return self.whole.read(self.start + offset, length, cursor)


@dataclass(frozen=True, eq=False)
class BytesRegion:
    """Bytes that are in memory."""

    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, length: int, cursor: Cursor) -> memoryview:
        return memoryview(self.data)[offset : offset + length]


class _Raw(io.RawIOBase):
    """A position in a region, for the thread whose cursor it has."""

    def __init__(self, region: Region, cursor: Cursor) -> None:
        self._region, self._cursor, self._at = region, cursor, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._region.size)[whence]) < 0:
            raise OSError("before the start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self._region.size - self._at), 0)
        if length:
            buffer[:length] = self._region.read(self._at, length, self._cursor)
        self._at += length
        return length


class RegionStream(io.BufferedReader):
    """A region as a file, for parsers that want one, on the thread whose cursor it has."""

    def __init__(self, region: Region, cursor: Cursor) -> None:
        super().__init__(_Raw(region, cursor), 1 << 16)
        self._size = region.size

    def read(self, size: int | None = -1, /) -> bytes:
        # Memory is allocated before the read, for a length that may come from a damaged file.
        return super().read(size if size is None else min(size, self._size))


def contents(region: Region, where: str, cursor: Cursor) -> bytes:
    """All of a region that holds metadata."""
    if region.size > METADATA_LIMIT:
        raise CorruptError(f"{where} has {region.size} bytes of metadata, over the limit of 1 GiB")
    return bytes(region.read(0, region.size, cursor))


@contextmanager
def parsing(where: str) -> Iterator[None]:
    """What a file says may have any form, so whatever goes wrong in following it is damage to the file."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        why = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise CorruptError(f"{where} is damaged: {why[:300]}") from error
