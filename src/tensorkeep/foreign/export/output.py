"""Output that is written under a hidden name beside its place, and appears there whole."""

import io
import operator
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from tensorkeep.errors import StorageError
from tensorkeep.format import manifest
from tensorkeep.runtime.threads import ThreadGroup, Workers
from tensorkeep.storage.files import explained, flush, takes_any_order
from tensorkeep.storage.local import LocalStore

_SYNC_EVERY = 1 << 25


class Background:
    """Runs one call at a time beside the thread that writes. Leaving `with` waits for it."""

    def __init__(self, name: str) -> None:
        self._name, self._group = name, ThreadGroup()
        self._workers: Workers | None = None

    @property
    def is_idle(self) -> bool:
        return not self._workers or all(end.is_set() for end in self._workers.ends)

    def start(self, work: Callable[[], None]) -> None:
        self.wait()
        self._workers = self._group.start(self._name, 1, [work], operator.call)

    def wait(self) -> None:
        """Raises what the last call raised."""
        if self._workers:
            self._workers.join()
        if self._group.error:
            raise self._group.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self._group.fail(error)
        self.wait()


class _SyncingFile(io.FileIO):
    """Sends what is written on to the disk from `syncer`'s thread, and gives its pages back to be used again.

    Otherwise the disk would begin only at the final sync, and every byte would need a fresh page.
    """

    def __init__(self, path: Path, syncer: Background) -> None:
        super().__init__(path, "x")
        self._syncer, self._unsynced = syncer, 0
        # Some mounts of a bucket end the upload at the first sync.
        self._can_sync = takes_any_order(self.fileno())

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unsynced += count
        if self._can_sync and self._unsynced >= _SYNC_EVERY and self._syncer.is_idle:
            self._syncer.start(self._sync)
            self._unsynced = 0
        return count

    def _sync(self) -> None:
        os.fsync(self.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    syncer = Background("sync")
    with io.BufferedWriter(_SyncingFile(path, syncer)) as file, syncer:
        yield file
        file.flush()
        # The system reports a failed write to one sync only.
        syncer.wait()
        flush(file.fileno())


def _check(path: Path, is_folder: bool, force: bool) -> None:
    if not path.exists():
        return
    if path.is_dir() != is_folder:
        wanted, there = ("folder", "file") if is_folder else ("file", "folder")
        raise StorageError(f"{path} is a {there}, and this format is written as a {wanted}. Give another name.")
    names = os.listdir(path) if is_folder else [path.name]
    if names and not force:
        raise StorageError(f"{path} exists. Pass --force (force=True) to replace it.")
    if any(map(manifest.attempt_of, names)) or any(path.glob(f"*/{manifest.NAME}")) or path.name == manifest.NAME:
        raise StorageError(f"{path} holds tensorkeep's own files, which an export never replaces. Give another name.")
    if is_folder and Path.cwd().is_relative_to(path):
        raise StorageError(f"{path} cannot be replaced while it is the current folder. Name a folder inside it.")


@contextmanager
def atomically(path: Path, force: bool, replaces: re.Pattern[str] | None = None) -> Iterator[Path]:
    """Yields the name to write to. For a folder, `replaces` matches the files of an earlier export that must go."""
    path, is_folder = path.resolve(), replaces is not None
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    with explained("write", path):
        _check(path, is_folder, force)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if is_folder:
                draft.mkdir()
            yield draft
            if is_folder:
                LocalStore(draft).sync()
            _check(path, is_folder, force)
            if replaces and path.exists():
                _swap(draft, path, replaces)
            else:
                os.replace(draft, path)
            LocalStore(path.parent).sync()
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                draft.unlink()


def _swap(draft: Path, path: Path, replaces: re.Pattern[str]) -> None:
    """What else the old folder held, such as a tokenizer, moves to the new one."""
    old = path.rename(draft.with_suffix(".replaced"))
    try:
        draft.rename(path)
    except BaseException:
        old.rename(path)
        raise
    _move_rest(old, path, replaces)


def _move_rest(old: Path, new: Path, replaces: re.Pattern[str]) -> None:
    for entry in list(old.iterdir()):
        if (new / entry.name).is_dir() and entry.is_dir() and not entry.is_symlink():
            _move_rest(entry, new / entry.name, replaces)
        elif replaces.fullmatch(entry.name) or (new / entry.name).exists():
            entry.unlink()
        else:
            entry.rename(new / entry.name)
    old.rmdir()
