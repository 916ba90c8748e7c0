"""Safeguards taken out of tensorkeep from outside, to show that the campaign notices each loss."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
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


# The patches that the processes of a schedule apply to themselves, since they are no forks of this one.
for_nodes: list[Callable[[], Any]] = []


@contextmanager
def _on_every_node(patch: Callable[[], Any]) -> Iterator[None]:
    with patch(), mock.patch(f"{__name__}.for_nodes", [patch]):
        yield


def _without_live_drafts() -> Any:
    """Whatever another process has begun counts as dead."""
    return mock.patch("tensorkeep.run.drafts.Contents._is_dead", lambda *_: True)


def _without_second_writers() -> Any:
    return mock.patch("tensorkeep.run.writer.RootWriter._check_not_rival", lambda *_: None)


SABOTAGES = {
    "file-sync": Sabotage("the sync of files", "power", lambda: _without_sync(stat.S_ISREG)),
    "folder-sync": Sabotage("the sync of folders", "power", lambda: _without_sync(stat.S_ISDIR)),
    "fence": Sabotage("the fence", "overlap", lambda: mock.patch("tensorkeep.state.fence.hold", lambda *_: None)),
    "checksum": Sabotage("the checksum of chunks", "damage", _without_checksums),
    "drafts": Sabotage("the respect for live drafts", "writers", lambda: _on_every_node(_without_live_drafts)),
    "rivals": Sabotage("the look for a second writer", "writers", lambda: _on_every_node(_without_second_writers)),
}
