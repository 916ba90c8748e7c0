"""Changes to one checkpoint's folder. Only files with names that tensorkeep gives are ever deleted."""

import os
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import METADATA_LIMIT, Label, Manifest
from tensorkeep.run import history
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


def sweep(
    store: Committable, *, only: str | None = None, spare: Container[str] = (), keep_folder: bool = False
) -> None:
    """Delete the files of every attempt, or `only` one, unless it is committed or spared. Then an empty folder goes."""
    files = store.list().files
    try:
        committed = history.read_manifest(store).attempt if manifest.NAME in files else None
    except CorruptError:
        return
    attempts = {attempt for name in files if (attempt := manifest.attempt_of(name)) and attempt not in spare}
    attempts = (attempts & {only} if only else attempts) - {committed}
    if stale := [name for name in files if manifest.attempt_of(name) in attempts]:
        # What made these stale must be durable first, or a power cut could bring back a manifest without them.
        store.sync()
        # Indexes first and drafts last: at no point does the rest look like a checkpoint that has lost its manifest.
        store.delete(sorted(stale, key=lambda name: (name.endswith(".draft"), not name.endswith(".index"))))
    if committed is None and not keep_folder:
        store.remove()


def delete(store: Committable, spare: Container[str] = ()) -> None:
    """Delete the checkpoint. The files of an attempt in `spare` stay, for a later `sweep`."""
    if os.path.islink(store.location):
        # What a user has linked into the root belongs to another run, or to an archive.
        with explained("delete", Path(store.location)):
            os.unlink(store.location)
        return
    for attempt in history.finished_attempts(set(store.list().files)):
        # This shows that the manifest went on purpose. A full disk must not keep it from going.
        with suppress(StorageError):
            store.put(manifest.draft_name(attempt), b"")
    store.delete([manifest.NAME])
    sweep(store, spare=spare)


def occupant(store: Readable) -> tuple[bytes | None, Manifest | None]:
    """The manifest that a commit would take the place of: as it is stored, and decoded unless it is damaged."""
    try:
        data = store.get(manifest.NAME, METADATA_LIMIT)
    except NotFoundError:
        return None, None
    try:
        return data, manifest.decode(data, store.location)
    except CorruptError:
        if any(map(manifest.attempt_of, store.list().files)):
            return data, None
    raise StorageError(f"{store.location} has a {manifest.NAME} that tensorkeep did not write. Pass another folder.")


class Attempt:
    """One save into a folder, which may hold a checkpoint already. The threads of its writer use it."""

    def __init__(self, store: Committable, label: Label, sequence: int, *, is_new: bool = False) -> None:
        self.store = store
        self._replaces, self.replaced = (None, None) if is_new else occupant(store)
        self._is_committed = False
        self.draft = Manifest(
            attempt=manifest.new_attempt(),
            sequence=sequence,
            created=0,
            step=label.step,
            # A tagged checkpoint must not become prunable by being saved again.
            tag=label.tag or (self.replaced.tag if self.replaced else None),
            metrics=label.metrics,
        )

    def commit(self, finished: Manifest) -> None:
        data = manifest.encode(finished)
        self.store.commit(manifest.NAME, data, attempt=finished.attempt, replaces=self._replaces)
        self._is_committed = True

    def tidy(self, spare: Container[str] = ()) -> None:
        """Without a lock, other files may be a live writer's, until a commit of ours has ruled that one out."""
        with tidying(self.store):
            only = None if self._is_committed or self.store.has_lock else self.draft.attempt
            sweep(self.store, only=only, spare=spare)
