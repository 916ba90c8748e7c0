"""Safeguards taken out of tensorkeep from outside, to show that the campaign notices each loss."""

import os
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from unittest import mock


@dataclass(frozen=True)
class Sabotage:
    # What is taken out, in the words of the table.
    title: str
    # The fault that must report failures then.
    fault: str
    # Forks inherit the patch. To enter it raises `AttributeError` if what it replaces is no longer there.
    patch: Callable[[], AbstractContextManager[object]]


def _without_sync(is_left_out: Callable[[int], bool]) -> AbstractContextManager[object]:
    fsync = os.fsync

    def sync_the_rest(descriptor: int) -> None:
        if not is_left_out(os.fstat(descriptor).st_mode):
            fsync(descriptor)

    return mock.patch("os.fsync", sync_the_rest)


def _without_checksums() -> AbstractContextManager[object]:
    """Whatever is read equals the stored checksum."""
    return mock.patch("tensorkeep.format.index.Shard.checksum", lambda *_: mock.ANY)


SABOTAGES = {
    "file-sync": Sabotage("the sync of files", "power", lambda: _without_sync(stat.S_ISREG)),
    "folder-sync": Sabotage("the sync of folders", "power", lambda: _without_sync(stat.S_ISDIR)),
    "fence": Sabotage("the fence", "overlap", lambda: mock.patch("tensorkeep.state.fence.hold", lambda *_: None)),
    "checksum": Sabotage("the checksum of chunks", "damage", _without_checksums),
}
