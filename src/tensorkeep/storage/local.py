"""A store that is a folder of a mounted file system."""

import errno
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tensorkeep.errors import CheckpointError, CorruptError, StorageError
from tensorkeep.format.manifest import decode, draft_name, spare_name
from tensorkeep.storage import lock
from tensorkeep.storage.files import LocalReader, LocalWriter, explained, flush, is_missing
from tensorkeep.storage.store import Listing, Readable, Stat

# What a mounted bucket says to a rename, or to writing a file again.
_REFUSED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL)
# Another writer may remove a folder in the moment between its making and its first file. A mount may go on
# showing it for a second. These are the seconds to wait before each further try.
_PAUSES = (0, 1.1)

Result = TypeVar("Result")


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not (is_missing(error) or error.errno == errno.ENOENT):
            raise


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
                with os.scandir(self.path) as entries:
                    for entry in entries:
                        if entry.name != lock.NAME:
                            (listing.folders if entry.is_dir() else listing.files).append(entry.name)
            except FileNotFoundError:
                # A link to a disk that is not mounted must not look like a run that has yet to start.
                if any(p.is_symlink() and not p.exists() for p in (self.path, *self.path.parents)):
                    raise OSError(errno.ENOENT, "it is a link to a folder that is not there") from None
            except NotADirectoryError:
                self._refuse_file()
                raise
            except OSError as error:
                # Nor must a mount that has gone stale as a whole.
                if error.errno != errno.ESTALE or self.path.name in os.listdir(self.path.parent):
                    raise
        return listing

    def stat(self) -> dict[str, Stat]:
        found = {}
        for name in self.list().files:
            with explained("list", self.path), _unless_gone():
                status = os.stat(self.path / name)
                found[name] = Stat(status.st_size, status.st_mtime)
        return found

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
        self._in_folder(self._make, lambda: self._write(name, data, os.O_CREAT | os.O_EXCL))

    def announce(self, name: str, data: bytes) -> None:
        self._in_folder(
            lambda: self._make(durably=False), lambda: self._write(name, data, os.O_CREAT | os.O_EXCL, durably=False)
        )

    def _in_folder(self, make: Callable[[], None], work: Callable[[], Result]) -> Result:
        for pause in _PAUSES:
            make()
            with _unless_gone():
                return work()
            time.sleep(pause)
        make()
        return work()

    def _write(self, name: str, data: bytes, flags: int, durably: bool = True) -> None:
        flags |= os.O_WRONLY | getattr(os, "O_BINARY", 0)
        with explained("write", self.path / name), open(os.open(self.path / name, flags, 0o666), "wb") as file:
            file.write(data)
            file.flush()
            if durably:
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
        with explained("sync", self.path), _unless_gone():
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                flush(descriptor)
            finally:
                os.close(descriptor)

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        draft = draft_name(attempt)
        self.sync_way()
        try:
            self._write(draft, data, os.O_TRUNC)
            with explained("write", self.path / name):
                os.replace(self.path / draft, self.path / name)
        except StorageError as error:
            if error.errno not in _REFUSED:
                raise
            self._commit_in_place(name, data, draft)
        self.sync()

    def _commit_in_place(self, name: str, data: bytes, draft: str) -> None:
        """Without a rename. Readers take the spare for as long as the manifest is missing or half written."""
        spare = spare_name(decode(data, self.location).attempt)
        if is_passing := not (self.path / spare).exists():
            self.put(spare, data)
            self.sync()
        # A mount may allow a file to be written again but not deleted, or the other way round.
        with suppress(CheckpointError):
            self.delete([name])
        self._write(name, data, os.O_CREAT | os.O_TRUNC)
        self.sync()
        with suppress(CheckpointError):
            self.delete([spare] * is_passing + [draft])

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with explained("delete", self.path / name), _unless_gone():
                (self.path / name).unlink()

    def remove(self) -> None:
        with suppress(OSError):
            if os.listdir(self.path) == [lock.NAME]:
                # Unless it is held, a writer that was killed has left it.
                lock.acquire(self.path)()
            self.path.rmdir()

    def lock(self) -> Callable[[], None]:
        with explained("lock", self.path):
            return self._in_folder(self._make, lambda: lock.acquire(self.path))

    def is_exclusive(self) -> bool:
        if lock.is_exclusive(self.path):
            # The writer of a root that this folder is in locks only that root.
            return lock.is_exclusive(self.path.parent) or not os.path.lexists(self.path.parent / lock.NAME)
        if lock.is_exclusive(self.path.parent):
            # A save to this folder by its own path locks it, and not the root.
            with suppress(OSError):
                lock.acquire(self.path)()
                return True
        return False

    def _make(self, durably: bool = True) -> None:
        """Create the folder, and its parents, so that they outlast a power cut."""
        if not os.path.isdir(self.path):
            self._refuse_file()
            parent = LocalStore(self.path.parent)
            parent._make()
            with explained("create", self.path):
                self.path.mkdir(exist_ok=True)
            if durably:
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
