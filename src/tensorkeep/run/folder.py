"""Deleting in one checkpoint's folder. What goes is always an attempt that a draft explains, never "all else"."""

import errno
import os
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.format import manifest
from tensorkeep.run import drafts, marker
from tensorkeep.run.drafts import Contents, Draft, Purpose
from tensorkeep.runtime import log
from tensorkeep.storage.files import explained
from tensorkeep.storage.store import Committable, Readable


@contextmanager
def tidying(store: Readable) -> Iterator[None]:
    """What cannot be deleted is no reason to fail a save."""
    try:
        yield
    except CheckpointError as error:
        log.warn(f"Could not tidy {store.location}, so it takes more space than it should: {error}")


def delete(
    store: Committable,
    attempt: str | None = None,
    spare: Container[str] = (),
    tag: str | None = None,
    *,
    if_unreadable: bool = False,
) -> bool:
    """Delete the checkpoint, if it is still `attempt`'s and nobody is saving there. Returns whether that was so.

    `tag` is the one that it was known to have: if it has been given another since, it stays.
    Without `attempt`, whatever the folder holds goes; with `if_unreadable`, only while it has no sound manifest.
    The files of an attempt in `spare` stay, for a later `sweep`.
    """
    if os.path.islink(store.location):
        # What a user has linked into the root belongs to another run, or to an archive.
        with explained("delete", Path(store.location)), suppress(FileNotFoundError):
            os.unlink(store.location)
        return True
    with _announced(store, "prune", [attempt] if attempt else Contents(store).attempts) as own:
        found = Contents(store, [own.name])
        is_other = found.checkpoint.attempt not in own.attempts if found.checkpoint else attempt is not None
        is_retagged = attempt is not None and found.checkpoint is not None and found.checkpoint.tag != tag
        if is_other or is_retagged or (if_unreadable and found.checkpoint) or found.live("save", "unknown"):
            erase(found, [own], ())
            return False
        _delete_spares(found, own.attempts)
        if marker.is_in(store, found.files):
            store.delete([marker.NAME])
            store.sync()
        store.delete([manifest.NAME])
        erase(found, [own], own.attempts, spare)
    if found.dead:
        sweep(store, spare)
    return True


def sweep(store: Committable, spare: Container[str] = (), *, keep_folder: bool = False) -> None:
    """Delete what dead saves and deletions have left, except the attempts in `spare`. Then an empty folder goes."""
    if os.path.islink(store.location) and not keep_folder:
        return
    found = Contents(store)
    stale = {one for draft in found.dead for one in draft.attempts if one not in spare} & found.attempts
    if stale := stale and deletable(found, stale):
        with _announced(store, "sweep", stale) as own:
            dead, found = found.dead, Contents(store, [own.name])
            erase(found, [*dead, own], deletable(found, stale), spare, keep_folder=keep_folder)
    elif not (found.dead and found.is_damaged):
        erase(found, found.dead, (), spare, keep_folder=keep_folder)


def deletable(found: Contents, attempts: Iterable[str]) -> set[str]:
    """Those that are not committed, and that no copy is writing again. A damaged manifest may be any one's."""
    if found.is_damaged:
        return set()
    return set(attempts).difference(found.committed, *(draft.attempts for draft in found.live("save", "unknown")))


def erase(
    found: Contents,
    ended: Iterable[Draft],
    attempts: Collection[str],
    spare: Container[str] = (),
    *,
    keep_folder: bool = False,
) -> None:
    """Delete the files of `attempts`, and then the drafts that explain nothing any more."""
    store, going = found.store, {attempt for attempt in attempts if attempt not in spare}
    if stale := [name for name in found.files if manifest.attempt_of(name) in going and not manifest.is_draft(name)]:
        _delete_spares(found, going)
        # What made these stale must be durable first, or a power cut could bring back a manifest without them.
        store.sync()
        store.delete(stale)
    spared = {attempt for attempt in found.attempts if attempt in spare}
    if done := [draft.file for draft in ended if not draft.attempts & spared]:
        store.delete(done)
    if not keep_folder:
        store.remove()


def _delete_spares(found: Contents, attempts: Iterable[str]) -> None:
    if spares := [name for name in map(manifest.spare_name, attempts) if name in found.files]:
        found.store.delete(spares)


@contextmanager
def _announced(store: Committable, purpose: Purpose, attempts: Iterable[str]) -> Iterator[Draft]:
    draft = drafts.begin(purpose, attempts)
    try:
        try:
            store.put(draft.file, draft.encode())
        except StorageError as error:
            # A full disk must not keep files from going, and it takes nobody else's commit either.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        yield draft
    finally:
        drafts.end(draft)
