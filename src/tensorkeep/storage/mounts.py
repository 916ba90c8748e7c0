"""What the file system under a folder does about locks, as far as Linux tells."""

import os
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

# Those that only this machine can mount, and those whose servers always keep the locks.
_SHARED = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "ceph", "gfs2"}
_BUCKETS = {"fuse.s3fs", "fuse.rclone", "fuse.gcsfuse", "fuse.geesefs", "mountpoint-s3", "blobfuse2"}


class Locks(Enum):
    # Every writer of the folder meets the same lock.
    SHARED = auto()
    # They may be local to each node.
    UNKNOWN = auto()
    # A mounted bucket, where a file that stays open is an upload that never ends.
    NONE = auto()


def locks_of(folder: Path) -> Locks:
    with suppress(OSError):
        return locks_in(Path("/proc/self/mountinfo").read_text(errors="surrogateescape"), os.path.realpath(folder))
    return Locks.UNKNOWN


def locks_in(table: str, path: str) -> Locks:
    """`table` is in the form of /proc/self/mountinfo."""
    found, longest = Locks.UNKNOWN, 0
    for line in table.splitlines():
        point = line.split(" ")[4].replace(r"\040", " ").rstrip("/") + "/"
        if f"{path}/".startswith(point) and len(point) >= longest:
            kind, source, options = line.partition(" - ")[2].split(" ", 2)
            found, longest = _locks(kind, source, set(options.split(","))), len(point)
    return found


def _locks(kind: str, source: str, options: set[str]) -> Locks:
    if {kind, source} & _BUCKETS:
        return Locks.NONE
    is_shared = (
        kind in _SHARED
        or (kind in ("nfs", "nfs4") and "local_lock=none" in options and "nolock" not in options)
        or (kind == "lustre" and "flock" in options)
    )
    return Locks.SHARED if is_shared else Locks.UNKNOWN
