"""Local files, read and written past the page cache where the file system allows it."""

import ctypes
import errno
import io
import mmap
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from tensorkeep.runtime.caching import cached_property
from tensorkeep.storage.store import PAGE

# Below this, the page cache is the quicker way.
_DIRECT_FROM = 1 << 20
# How many of a file's pages are looked for in the page cache.
_PROBES = 16
# What `statfs` calls FUSE and 9p. There may be a bucket behind either, which takes a file only from start to end.
_STREAMED = (0x65735546, 0x01021997)


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn the system's errors into ours, which say what was being done to which file."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise _explain(error, action, path) from error


def is_missing(error: OSError) -> bool:
    """Whether the file is gone. NFS says `ESTALE` of one that another node has deleted."""
    return isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE


def _explain(error: OSError, action: str, path: Path) -> OSError:
    kind = NotFoundError if is_missing(error) and action == "read" else StorageError
    return kind(error.errno, f"Cannot {action} {path}: {error.strerror or error}")


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def flush(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # A mount without the call stores a file when it is closed.
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def takes_any_order(descriptor: int) -> bool:
    """Whether a file surely takes writes at any offset, and syncs between them. A failed try would spoil it."""
    if sys.platform != "linux":
        return False
    # Room for a `struct statfs`, which starts with the type.
    description = (ctypes.c_ulong * 32)()
    return not _libc().fstatfs(descriptor, description) and description[0] not in _STREAMED


class _File:
    """A buffered handle, and a direct one beside it until the file system refuses that. Any thread may use it."""

    def __init__(self, path: Path, file: io.FileIO) -> None:
        self._path = path
        self._file = file
        self._seeking = threading.Lock()
        self._direct: int | None = None
        self._use_direct = False

    def _open_direct(self, size: int, flags: int) -> None:
        if size >= _DIRECT_FROM and hasattr(os, "O_DIRECT"):
            with suppress(OSError):
                self._direct = os.open(self._path, flags | os.O_DIRECT)
                self._use_direct = True

    def _directly(self, call: Callable[[int, Any, int], int], data: object, offset: int) -> int:
        """How many bytes `call` moved on the direct handle: none where there is no such way."""
        if self._use_direct and self._direct is not None:
            try:
                return call(self._direct, data, offset)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._use_direct = False
        return 0

    def close(self) -> None:
        direct, self._direct = self._direct, None
        try:
            self._file.close()
        finally:
            if direct is not None:
                os.close(direct)


class LocalReader(_File):
    """The `Reader` of a local file, for several threads at once."""

    stamp: str | None = None

    def __init__(self, path: Path) -> None:
        with explained("read", path):
            # Opening a pipe would wait for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                raise CorruptError(f"{path} is not a regular file")
            super().__init__(path, io.FileIO(path))
            self.size = os.fstat(self._file.fileno()).st_size
        self._open_direct(self.size, os.O_RDONLY)

    def read(self, offset: int, length: int, scratch: memoryview) -> memoryview:
        length = max(min(length, self.size - offset), 0)
        skip, done = offset % PAGE, 0
        try:
            if self._use_direct:
                pages = scratch[: -(-(skip + length) // PAGE) * PAGE]
                done = max(self._directly(os.preadv, [pages], offset - skip) - skip, 0)
            if done < length:
                done += self.read_buffered(offset + done, scratch[skip + done : skip + length])
        except OSError as error:
            raise _explain(error, "read", self._path) from error
        return scratch[skip : skip + min(done, length)]

    def read_cached(self, offset: int, into: memoryview) -> bool:
        try:
            return self._is_cached and os.preadv(self._file.fileno(), [into], offset) == len(into)
        except OSError as error:
            raise _explain(error, "read", self._path) from error

    def map_cached(self, start: int, stop: int) -> memoryview | None:
        """A view of those bytes, if the file is in memory. Reading it raises SIGBUS should the file be cut short."""
        if not self._is_cached or stop > self.size:
            return None
        skip = start % mmap.ALLOCATIONGRANULARITY
        with suppress(ValueError):
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mapped = mmap.mmap(self._file.fileno(), skip + stop - start, flags, mmap.PROT_READ, offset=start - skip)
            return memoryview(mapped)[skip:]
        return None

    @cached_property
    def _is_cached(self) -> bool:
        # Of a file that the asker may not write, Linux says that all is there.
        if sys.platform != "linux" or self.size < _DIRECT_FROM or not os.access(self._path, os.W_OK):
            return False
        with suppress(OSError, ValueError), mmap.mmap(self._file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
            base, state = ctypes.addressof(ctypes.c_char.from_buffer(mapped)), ctypes.c_ubyte()
            step = len(mapped) // _PROBES // mmap.PAGESIZE * mmap.PAGESIZE
            pages = (ctypes.c_void_p(base + probe * step) for probe in range(_PROBES))
            return all(not _libc().mincore(page, 1, ctypes.byref(state)) and state.value & 1 for page in pages)
        return False

    def read_buffered(self, offset: int, into: memoryview) -> int:
        done = 0
        with self._seeking:
            self._file.seek(offset)
            while done < len(into) and (count := self._file.readinto(into[done:])):
                done += count
        return done


class LocalWriter(_File):
    """The `Writer` of a local file, for several threads at once. The last of them to leave closes it.

    On a disk they write side by side. On a mount that may be a bucket they take turns, as one plain stream.
    """

    def __init__(self, path: Path, size: int) -> None:
        with explained("create", path):
            super().__init__(path, io.FileIO(path, "x"))
        self._counting = threading.Condition()
        self._users, self._is_over = 0, False
        # Where a stream has got to.
        self._end = 0
        self._is_stream = not takes_any_order(self._file.fileno())
        if not self._is_stream:
            self._open_direct(size, os.O_WRONLY)
        if self._use_direct and sys.platform == "linux":
            # Lets direct writes run side by side. Not os.posix_fallocate, which writes every block on a
            # file system without the call. A failure shows again in the writes.
            _libc().fallocate(self._file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def write(self, offset: int, block: memoryview) -> None:
        done = 0
        with self._in_use():
            if self._is_stream:
                self._append(offset, block)
                return
            if self._use_direct and len(block) >= PAGE:
                done = self._directly(os.pwrite, block[: len(block) // PAGE * PAGE], offset)
            with self._seeking:
                self._file.seek(offset + done)
                while done < len(block):
                    done += self._file.write(block[done:])

    def _append(self, offset: int, block: memoryview) -> None:
        if not block:
            return
        with self._counting:
            self._counting.wait_for(lambda: self._is_over or self._end == offset)
            self._require_open()
        done = 0
        while done < len(block):
            done += self._file.write(block[done:])
        with self._counting:
            self._end += done
            self._counting.notify_all()

    def finish(self, size: int | None = None) -> None:
        with self._in_use():
            if size is not None and not self._is_stream:
                self._file.truncate(size)
            flush(self._file.fileno())
            self._is_over = True

    def abort(self) -> None:
        """Closes as soon as no thread is writing: while a deleted file is open, its space is not free."""
        with suppress(OSError), self._in_use(), self._counting:
            self._is_over = True
            self._counting.notify_all()

    def _require_open(self) -> None:
        if self._is_over:
            raise OSError(errno.ECANCELED, "the save was given up")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with explained("write", self._path):
            with self._counting:
                self._require_open()
                self._users += 1
            try:
                yield
            finally:
                with self._counting:
                    self._users -= 1
                    is_last = self._is_over and not self._users
                if is_last:
                    self.close()
