"""A store that is a folder of a mounted file system."""

import errno
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkeep.errors import CorruptError, StorageError
from tensorkeep.format.manifest import draft_name
from tensorkeep.storage import lock
from tensorkeep.storage.files import LocalReader, LocalWriter, explained, flush
from tensorkeep.storage.store import Listing, Readable


@dataclass(frozen=True)
class LocalStore:
    """A `Committable` that keeps no state of its own."""

    path: Path
    has_lock = True
    # Readers also hash and copy, so it takes twice the threads that the bare disk needs.
    threads = 8
    # Small enough to stay in the processor's cache until it is verified and copied.
    request = 1 << 21

    @property
    def location(self) -> str:
        return str(self.path)

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self.path / name)

    def list(self) -> Listing:
        listing = Listing([], [])
        with explained("list", self.path):
            try:
                entries = os.scandir(self.path)
            except FileNotFoundError:
                # A link to a disk that is not mounted must not look like a run that has yet to start.
                if any(p.is_symlink() and not p.exists() for p in (self.path, *self.path.parents)):
                    raise OSError(errno.ENOENT, "it is a link to a folder that is not there") from None
                return listing
            except NotADirectoryError:
                self._refuse_file()
                raise
            with entries:
                for entry in entries:
                    (listing.folders if entry.is_dir() else listing.files).append(entry.name)
        return listing

    def open(self, name: str) -> LocalReader:
        return LocalReader(self.path / name)

    def get(self, name: str, limit: int) -> bytes:
        with closing(self.open(name)) as reader, explained("read", self.path / name):
            if reader.size > limit:
                raise CorruptError(f"{self.path / name} has {reader.size} bytes, over the limit of {limit}")
            data = memoryview(bytearray(reader.size))
            return bytes(data[: reader.read_buffered(0, data)])

    def create(self, name: str, size: int) -> LocalWriter:
        self._make()
        return LocalWriter(self.path / name, size)

    def put(self, name: str, data: bytes) -> None:
        self._write(name, data, "xb")

    def _write(self, name: str, data: bytes, mode: str) -> None:
        self._make()
        with explained("write", self.path / name), open(self.path / name, mode) as file:
            file.write(data)
            file.flush()
            flush(file.fileno())

    def share(self, name: str, source: Readable, source_name: str) -> bool:
        if not isinstance(source, LocalStore):
            return False
        self._make()
        try:
            # A link to a symbolic link would not make the folder stand alone.
            os.link((source.path / source_name).resolve(), self.path / name)
        except OSError:
            return False
        if sys.platform != "win32":
            # The count of links is the file's own, so syncing the folder does not cover it.
            self.sync(name)
        return True

    def sync(self, name: str | None = None) -> None:
        if name is not None:
            # Only Windows needs the right to write, which a copy of a read-only file may lack.
            mode = "r+b" if sys.platform == "win32" else "rb"
            with explained("sync", self.path / name), open(self.path / name, mode) as file:
                flush(file.fileno())
        elif sys.platform != "win32":
            self._sync_folder()

    def _sync_folder(self) -> None:
        with explained("sync", self.path):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                flush(descriptor)
            except OSError as error:
                # Some network file systems cannot sync a folder, and have no need to.
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
            finally:
                os.close(descriptor)

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        draft = draft_name(attempt)
        self._write(draft, data, "wb")
        with explained("write", self.path / name):
            os.replace(self.path / draft, self.path / name)
        self.sync()
        self.sync_way()

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with explained("delete", self.path / name):
                (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def lock(self) -> Callable[[], None]:
        self._make()
        with explained("lock", self.path):
            return lock.acquire(self.path)

    def _make(self) -> None:
        """Create the folder, and its parents, so that they outlast a power cut."""
        if not os.path.isdir(self.path):
            self._refuse_file()
            parent = LocalStore(self.path.parent)
            parent._make()
            with explained("create", self.path):
                self.path.mkdir(exist_ok=True)
            parent.sync()

    def sync_way(self) -> None:
        """Whoever made the folder, or one above it, may not have made its name durable."""
        here = self.path.resolve()
        for folder in itertools.takewhile(lambda folder: not os.path.ismount(folder), (here, *here.parents)):
            if os.access(folder.parent, os.R_OK | os.W_OK):
                LocalStore(folder.parent).sync()

    def _refuse_file(self) -> None:
        if os.path.isfile(self.path):
            raise StorageError(
                errno.ENOTDIR, f"{self.path} is a file, and a checkpoint or a root is a folder. Pass another path."
            )
