"""Finding checkpoints without reading them, and without importing torch."""

from collections.abc import Mapping
from typing import Any

from tensorkeep.api.checkpoint import Checkpoint, ForeignCheckpoint, choose
from tensorkeep.errors import NotFoundError
from tensorkeep.run import history
from tensorkeep.run.choose import Chooser, warn_of, warn_of_none
from tensorkeep.runtime import log
from tensorkeep.storage import Location, Place

StorageOptions = Mapping[str, Any] | None


def nothing_at(place: Place) -> NotFoundError:
    return NotFoundError(f"There is no checkpoint at {place.store.location}. Pass a checkpoint's folder or a root.")


def open(path: Location, *, storage_options: StorageOptions = None) -> Checkpoint:
    """The checkpoint at `path`, or the newest of the root there, ours or another tool's. Values are read on demand."""
    place = Place(path, storage_options)
    chooser = Chooser(place.store, None)
    record, found = choose(place, chooser)
    if found:
        foreign = ForeignCheckpoint(found, place.store, place)
        # Opened now, for its step and for its errors.
        foreign._source = foreign._open()
        return foreign
    if record is None:
        warn_of_none(place.store.location, chooser.passed_over)
        raise nothing_at(place)
    checkpoint = Checkpoint(record.store(place.store), record.manifest)
    warn_of(record, checkpoint.path, chooser.passed_over)
    return checkpoint


def checkpoints(root: Location, *, storage_options: StorageOptions = None) -> list[Checkpoint]:
    """The committed checkpoints of `root`, oldest first."""
    store = Place(root, storage_options).store
    found = history.survey(store)
    for why in (found.damaged | found.orphans).values():
        log.warn(f"Not listed: {why}.")
    return [Checkpoint(record.store(store), record.manifest) for record in found.records]
