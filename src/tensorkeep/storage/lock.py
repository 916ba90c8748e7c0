"""One writer to a local folder: a `flock` on the folder itself, which leaves no file."""

import errno
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tensorkeep.errors import StorageError
from tensorkeep.runtime import forks

if sys.platform != "win32":
    import fcntl

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF, errno.EINVAL)
_held: dict[object, int] = {}


def acquire(folder: Path) -> Callable[[], None]:
    """Lock `folder` where the system can. Elsewhere a second writer is found by its commits."""
    if sys.platform == "win32":
        return lambda: None
    token = object()

    def release() -> None:
        _release(token)

    # Ctrl-C may come before the caller has put `release` anywhere.
    weakref.finalize(release, _release, token).atexit = False
    try:
        _held[token] = os.open(folder, os.O_RDONLY)
        _lock(_held[token], folder)
    except BaseException:
        release()
        raise
    return release


def _lock(descriptor: int, folder: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StorageError(
            f"{folder} is locked by another writer. Stop that process or close its Checkpointer, "
            "or save somewhere else."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise


def _release(token: object) -> None:
    if token in _held:
        try:
            # A child that was forked a moment ago may not have closed its copy yet.
            with suppress(OSError):
                fcntl.flock(_held[token], fcntl.LOCK_UN)
        finally:
            os.close(_held.pop(token))


@forks.in_child
def _drop_in_child() -> None:
    # The lock lives as long as any copy of its descriptor, and a loader's workers can outlive a crash.
    while _held:
        os.close(_held.popitem()[1])
