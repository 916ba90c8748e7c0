"""One checkpoint at a time: `save`, `restore` and `load`."""

import os
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Literal, overload

from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.api.listing import StorageOptions, nothing_at
from tensorkeep.engine.read import restore as restoring
from tensorkeep.engine.read.restore import RestoreOptions
from tensorkeep.engine.write.save import Options, Pending, Saver
from tensorkeep.format.manifest import Label
from tensorkeep.ranks.group import Group, Ranks
from tensorkeep.run.choose import Chooser, Which
from tensorkeep.run.label import label
from tensorkeep.run.writer import FolderWriter
from tensorkeep.runtime import interrupts
from tensorkeep.session import reading
from tensorkeep.session.reading import Restored, Value
from tensorkeep.state import allocate
from tensorkeep.state.allocate import MapLocation
from tensorkeep.state.capture import Overlap
from tensorkeep.state.selection import Patterns, Rename
from tensorkeep.storage import Location, Place

# By process: the saves that are running with no Checkpointer to wait for them.
_in_flight: dict[int, set[Future[Checkpoint]]] = {}
# By process: the last `save`, whose failure the next one raises if nobody has looked at it.
_last: dict[int, Pending[Checkpoint]] = {}


def wait_for_background_saves() -> None:
    if running := list(_in_flight.get(os.getpid(), ())):
        interrupts.wait(lambda seconds: not futures.wait(running, seconds).not_done)


@interrupts.held()
def note_background_save(future: Future[Checkpoint]) -> None:
    running = _in_flight.setdefault(os.getpid(), set())
    running.add(future)
    future.add_done_callback(running.discard)


@overload
def save(state: dict[Any, Any], path: Location, *, blocking: Literal[True] = True, **options: Any) -> Checkpoint: ...
@overload
def save(state: dict[Any, Any], path: Location, *, blocking: Literal[False], **options: Any) -> Pending[Checkpoint]: ...
def save(  # type: ignore[misc]
    state: dict[Any, Any],
    path: Location,
    *,
    blocking: bool = True,
    step: int | None = None,
    metrics: dict[str, Any] | None = None,
    overlap: Overlap = "optimizer",
    staging_limit: int | None = None,
    compress: bool = False,
    reuse: bool = True,
    codecs: Mapping[str, str] | None = None,
    group: Group = None,
    timeout: float | timedelta = 600,
    storage_options: StorageOptions = None,
) -> Checkpoint | Pending[Checkpoint]:
    """Save `state` as one checkpoint at `path`, replacing one that is there atomically.

    With `blocking=False` it returns a future once the snapshot is taken.
    """
    ranks = Ranks(group, timeout)
    try:
        place = Place(path, storage_options)
        options = Options(overlap=overlap, staging_limit=staging_limit, compress=compress, reuse=reuse, codecs=codecs)
    except Exception as error:
        # The other ranks must not wait for this one.
        ranks.exchange("save").leave(error)
        raise
    if blocking:
        options = options.streaming()
    wait_for_background_saves()

    def describe() -> Label:
        if (last := _last.pop(os.getpid(), None)) and not last.was_seen:
            last.result()
        return label(step, None, metrics)

    saver = Saver(ranks, options, Checkpoint)
    with interrupts.held():
        future = saver.save(state, place, FolderWriter(place.store), describe)
        if not blocking:
            _last[os.getpid()] = future
        future.add_done_callback(lambda _: saver.arena.release())
        note_background_save(future)
    return future.result() if blocking else future


@interrupts.held()
def restore(
    state: dict[Any, Any],
    path: Location,
    *,
    which: Which = None,
    strict: bool = True,
    only: Patterns = None,
    skip: Patterns = None,
    rename: Rename = None,
    map_location: MapLocation = None,
    group: Group = None,
    timeout: float | timedelta = 600,
    storage_options: StorageOptions = None,
) -> Restored:
    """Restore the checkpoint at `path`, or the newest good one of the root there, into `state`."""
    wait_for_background_saves()
    with Ranks(group, timeout).exchange("restore") as exchange:
        place, wishes = Place(path, storage_options), RestoreOptions(strict, only, skip, rename, map_location)
        restored, _ = reading.restore(state, place, which, wishes, exchange)
    if not restored:
        raise nothing_at(place)
    return restored


def load(
    path: Location,
    *,
    only: Patterns = None,
    skip: Patterns = None,
    map_location: MapLocation = "cpu",
    storage_options: StorageOptions = None,
) -> dict[Any, Any]:
    """The nested values of a checkpoint, whole and unsharded. Needs no model and no process group."""
    place, wishes = Place(path, storage_options), RestoreOptions(only=only, skip=skip, map_location=map_location)

    def read(checkpoint: Checkpoint) -> dict[Any, Any]:
        source, selection = checkpoint._open(), wishes.selection()
        stored, _ = selection.apply(source.tree())
        selection.check_used(checkpoint.path, " tk.open(path).keys() lists its paths.")
        loaded: dict[Any, Any] = restoring.load(source, stored, allocate.device_of(map_location) or allocate.CPU)
        return loaded

    return read_alone(place, "load", read)


@interrupts.held()
def read_alone(place: Place, purpose: str, read: Callable[[Checkpoint], Value]) -> Value:
    wait_for_background_saves()
    found = reading.first_good(place, Chooser(place.store, None), Ranks("self", 1).exchange(purpose), read)
    if found is None:
        raise nothing_at(place)
    return found[1]
