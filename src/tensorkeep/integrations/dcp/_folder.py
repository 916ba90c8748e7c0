"""The destination of a save: a folder that frameworks know by its `.metadata`."""

from collections.abc import Callable

from tensorkeep.errors import MismatchError, StorageError
from tensorkeep.foreign.locate import is_local_file
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.run import history, marker
from tensorkeep.session.destinations import Destination, Folder
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import writable


class MarkedFolder(Destination):
    """As with DCP, the folder may hold other files, and without `overwrite` it must hold no checkpoint."""

    def __init__(self, place: Place, *, overwrite: bool) -> None:
        self.place, self.writer = place, _Writer(place, overwrite)


def to_read(place: Place, *, is_leader: bool) -> Destination:
    """DCP knows no manifest, so it saves beside a checkpoint of ours and not over it."""
    files = place.store.list().files if is_leader and not is_local_file(place.store) else []
    if manifest.is_checkpoint(files) and marker.NAME in files and not marker.is_in(place.store, files):
        raise MismatchError(
            f"{place.store.location} holds both a checkpoint of tensorkeep's and one of DCP's. "
            f"Delete {manifest.NAME} to load DCP's, or {marker.NAME} to load tensorkeep's."
        )
    return Folder(place)


class _Writer:
    def __init__(self, place: Place, overwrite: bool) -> None:
        self._store, self._overwrite, self._writer = place.store, overwrite, Folder(place, among_others=True).writer
        self.previous, self.prepare = self._writer.previous, self._writer.prepare

    def begin(self, label: Label) -> tuple[str | None, Manifest]:
        store = self._store
        files, folders = store.list()
        if not self._overwrite and marker.NAME in files:
            raise StorageError(f"{store.location} holds a checkpoint, and the storage_writer has overwrite=False.")
        numbered = (store.child(name) for name in folders if history.step_of(name) is not None)
        if any(manifest.NAME in child.list().files for child in numbered):
            raise StorageError(f"{store.location} is a root of checkpoints. Save to a new folder.")
        return self._writer.begin(label)

    def commit(self, finished: Manifest) -> Manifest:
        committed = self._writer.commit(finished)
        # If this fails, the save fails on all ranks, since the framework would not find the checkpoint.
        marker.write(writable(self._store))
        return committed

    def end(self, make_room: Callable[[], None] = lambda: None) -> None:
        self._writer.end(make_room)
