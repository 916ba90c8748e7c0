"""Keeps a second writer out of a local folder, where the file system can.

There are two `flock`s. That on a regular file reaches other nodes, and names its holder. That on the folder is local to
a node on network file systems, and is the one that the first release takes.
"""

import atexit
import os
import re
import socket
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkeep.errors import StorageError
from tensorkeep.runtime import exits, forks
from tensorkeep.storage.mounts import Locks, locks_of

if sys.platform != "win32":
    import fcntl

NAME = ".tensorkeep.lock"


@dataclass(eq=False)
class _Hold:
    """The descriptors of one folder's lock. One thread takes it, and any may release it."""

    folder: Path
    on_folder: int | None = None
    on_file: int | None = None
    # Whether the file is this holder's to delete.
    owns_file: bool = False
    is_shared: bool = False


_held: dict[_Hold, None] = {}


def acquire(folder: Path) -> Callable[[], None]:
    """Lock `folder` as far as the system can, and return the call that ends this."""
    if sys.platform == "win32":
        return lambda: None
    hold = _Hold(folder)

    def release() -> None:
        _release(hold)

    # Ctrl-C may come before the caller has put `release` anywhere.
    weakref.finalize(release, _release, hold).atexit = False
    try:
        _held[hold] = None
        hold.on_folder = os.open(folder, os.O_RDONLY)
        _lock(hold.on_folder, folder)
        locks = locks_of(folder)
        # Nothing would delete a file that is made this late.
        if locks is not Locks.NONE and not exits.is_in_exit_handler():
            hold.is_shared = _lock_file(hold) and locks is Locks.SHARED
    except BaseException:
        release()
        raise
    return release


def is_exclusive(folder: Path) -> bool:
    """Whether this process holds a lock on `folder` that every other writer would have met."""
    return any(hold.is_shared and hold.folder == folder for hold in list(_held))


def _lock_file(hold: _Hold) -> bool:
    """Whether the lock is seen to work."""
    path = hold.folder / NAME
    while not hold.owns_file:
        try:
            hold.on_file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:
            return False
        _lock(hold.on_file, hold.folder)
        # The holder before may have deleted the file between the two calls.
        with suppress(OSError):
            hold.owns_file = os.path.samestat(os.fstat(hold.on_file), path.stat())
        if not hold.owns_file:
            descriptor, hold.on_file = hold.on_file, None
            os.close(descriptor)
    assert hold.on_file is not None
    with suppress(OSError):
        os.ftruncate(hold.on_file, 0)
        os.write(hold.on_file, f"{_describe(forks.Owner().pid)}\n".encode())
    with suppress(OSError), open(path, "r+b") as again:
        return _is_taken(again.fileno())
    return False


def _is_taken(descriptor: int) -> bool:
    """File systems that have no locks say so with many different errors."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _lock(descriptor: int, folder: Path) -> None:
    if not _is_taken(descriptor):
        return
    holder, advice = _local_holder(descriptor), ""
    if not holder:
        with suppress(OSError), open(folder / NAME, errors="replace") as file:
            holder = file.readline(300).strip()
            advice = f" If its machine has crashed, delete {NAME} there." * bool(holder)
    raise StorageError(
        f"{folder} is locked by another writer{f', {holder}' * bool(holder)}. Stop that process or close its "
        f"Checkpointer, or save somewhere else.{advice}"
    )


def _local_holder(descriptor: int) -> str:
    """Linux knows a holder on this machine, even one that has written no file."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
        if found := re.search(rf"FLOCK +\w+ +WRITE +([1-9]\d*) {file} ", Path("/proc/locks").read_text()):
            return _describe(int(found[1]))
    return ""


def _describe(pid: int) -> str:
    return f"process {pid} on {socket.gethostname()}"


def _delete_file(hold: _Hold) -> None:
    if hold.owns_file and hold.on_file is not None:
        hold.owns_file = hold.is_shared = False
        with suppress(OSError):
            # A user may have deleted it, and another writer made its own.
            if os.path.samestat(os.fstat(hold.on_file), (hold.folder / NAME).stat()):
                (hold.folder / NAME).unlink()


def _release(hold: _Hold) -> None:
    if _held.pop(hold, True):
        return
    try:
        _delete_file(hold)
        # A child that was forked a moment ago may not have closed its copies yet.
        for descriptor in _descriptors(hold):
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        _close(hold)


def _descriptors(hold: _Hold) -> list[int]:
    return [descriptor for descriptor in (hold.on_file, hold.on_folder) if descriptor is not None]


def _close(hold: _Hold) -> None:
    for descriptor in _descriptors(hold):
        with suppress(OSError):
            os.close(descriptor)


@atexit.register
def delete_files() -> None:
    """For a process that is about to end, which releases its locks."""
    for hold in list(_held):
        _delete_file(hold)


@forks.in_child
def _drop_in_child() -> None:
    # The lock lives as long as any copy of its descriptor, and a loader's workers can outlive a crash.
    while _held:
        _close(_held.popitem()[0])
