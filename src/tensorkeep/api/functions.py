"""One checkpoint at a time: `save`, `restore` and `load`."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any, Literal, overload

from tensorkeep.api.checkpoint import Checkpoint, Restored, as_restored
from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.read import restore as restoring
from tensorkeep.engine.read.restore import RestoreOptions
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.ranks.group import Group, Ranks
from tensorkeep.run.choose import Which
from tensorkeep.run.label import label
from tensorkeep.runtime import interrupts
from tensorkeep.runtime.futures import Pending
from tensorkeep.session import fallback, observer
from tensorkeep.session.destinations import Folder
from tensorkeep.session.reader import CheckpointReader, nothing_at
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.session.tracker import Tracker, wait_for_loose_saves
from tensorkeep.state import allocate
from tensorkeep.state.allocate import MapLocation
from tensorkeep.state.capture import Overlap
from tensorkeep.state.selection import Patterns, Rename
from tensorkeep.state.trees import all_values, warn_of_shards
from tensorkeep.storage.place import Location

# Shared by all calls of `save`, so that the next one raises a failure that nobody has looked at.
_tracker = Tracker(is_loose=True)


@overload
def save(
    state: dict[Any, Any],
    path: Location,
    *,
    blocking: Literal[True] = True,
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
) -> Checkpoint: ...
@overload
def save(
    state: dict[Any, Any],
    path: Location,
    *,
    blocking: Literal[False],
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
) -> Pending[Checkpoint]: ...
def save(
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
    """Save one checkpoint to a folder. A checkpoint that is there is replaced atomically.

    It holds just what it is given. Unlike a `Checkpointer`, this does not save the global generators.

    Args:
        state: A dict, nested at will, of modules, optimizers, objects with `state_dict`, tensors and plain values.
        path: The checkpoint's folder or URL. A file, a root, or another folder with content is refused.
        blocking: With `False`, return a future as soon as the snapshot is taken. If that save fails and nobody has
            asked the future, the next `tk.save` raises its error.
        step: The step to record.
        metrics: Numbers, or tensors of one element, to record by name.
        overlap: What is copied after a call with `blocking=False` has returned, as for `Checkpointer`.
        staging_limit: The most bytes of host memory for the snapshot.
        compress: Compress the tensors, without loss.
        reuse: Share the files of unchanged tensors with the checkpoint that is replaced.
        codecs: A lossy codec for each pattern, as for `Checkpointer`.
        group: The process group that saves, or `"self"` for this process alone. By default all ranks call this.
        timeout: How long each wait for another rank may take, in seconds or as a `timedelta`.
        storage_options: Settings of the object store, if `path` is a URL.

    Returns:
        The durable `Checkpoint`, or with `blocking=False` a `concurrent.futures.Future` of it.

    Raises:
        UnsupportedError: Values cannot be stored. The error lists them all.
        StorageError: The store refused or failed.
        RankError: Another rank failed, disagreed or did not answer.

    Examples:
        >>> tk.save({"model": model, "optim": optim, "epoch": 3}, "final")
    """
    ranks = Ranks(group, timeout)
    try:
        folder = Folder(place_at(path, storage_options))
        options = SaveOptions(overlap, staging_limit=staging_limit, compress=compress, reuse=reuse, codecs=codecs)
    except Exception as error:
        # The other ranks must not wait for this one.
        ranks.exchange("save").leave(error)
        raise
    wait_for_loose_saves()
    session, describe = Session(options, lambda: ranks, tracker=_tracker), partial(label, step, None, metrics)

    def result(reader: CheckpointReader) -> Checkpoint:
        # Before the future is done, so that the next call finds the memory.
        session.release(keep_pinned=True)
        return Checkpoint(reader)

    with interrupts.held():
        try:
            future = session.save(state, folder, describe, blocking=blocking, result=result)
        except BaseException:
            session.release()
            raise
        future.add_done_callback(lambda _: session.release())
    return future.result() if blocking else future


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
    resize: Patterns = None,
    group: Group = None,
    timeout: float | timedelta = 600,
    storage_options: StorageOptions = None,
) -> Restored:
    """Restore a checkpoint into live objects. Tensors are filled in place, and the dicts of `state` are updated.

    It chooses a checkpoint as `Checkpointer.restore` does, whose text has the detail of the options. Unlike that, it
    does not restore the global generators, and a path with no checkpoint is an error.

    Args:
        state: A dict like the one that was saved, or a part of it.
        path: One checkpoint, or a root. It may be another tool's.
        which: In a root: a step, a tag or a `tk.Best`. By default the newest good checkpoint is taken.
        strict: With `False`, missing and unexpected paths are listed in the result instead of being an error.
        only: Restore only the paths that these patterns cover, such as `"model/encoder.*"`.
        skip: Leave the paths that these patterns cover as they are.
        rename: A dict from stored prefixes to live ones, or a function from a stored path to a live one.
        map_location: The device of the tensors that have no live one to go into.
        resize: The tensors that these patterns cover may have other sizes.
        group: The process group that restores, or `"self"` for this process alone. By default all ranks call this.
        timeout: How long each wait for another rank may take, in seconds or as a `timedelta`.
        storage_options: Settings of the object store or peer, if `path` is a URL.

    Returns:
        What was restored.

    Raises:
        NotFoundError: There is no such checkpoint.
        MismatchError: The checkpoint does not fit the state. Nothing has been changed.
        CorruptError: Every checkpoint that could be taken is damaged. The live state may be partly overwritten.
        StorageError: The store cannot be read.
        RankError: Another rank failed or did not answer.

    Examples:
        >>> tk.restore({"model": model}, "runs/gpt2", which=tk.Best("val_loss", "min"))
    """
    outcome = Session(SaveOptions(), partial(Ranks, group, timeout)).restore(
        state,
        lambda: Folder(place_at(path, storage_options)),
        which,
        strict=strict,
        only=only,
        skip=skip,
        rename=rename,
        map_location=map_location,
        resize=resize,
    )
    if outcome is None:
        raise nothing_at(place_at(path, storage_options))
    return as_restored(outcome)


def load(
    path: Location,
    *,
    which: Which = None,
    only: Patterns = None,
    skip: Patterns = None,
    map_location: MapLocation = "cpu",
    storage_options: StorageOptions = None,
) -> dict[Any, Any]:
    """Read the nested values of a checkpoint, whole and unsharded. It needs no model and no process group.

    A module or an optimizer comes back as its `state_dict()`.

    Args:
        path: One checkpoint, or a root. It may be another tool's.
        which: In a root: a step, a tag or a `tk.Best`. By default the newest good checkpoint is taken.
        only: Read only the paths that these patterns cover.
        skip: Leave out the paths that these patterns cover.
        map_location: The device of the tensors.
        storage_options: Settings of the object store or peer, if `path` is a URL.

    Raises:
        NotFoundError: There is no such checkpoint.
        MismatchError: A pattern matches nothing.
        CorruptError: Every checkpoint that could be taken is damaged.
        StorageError: The store cannot be read.

    Examples:
        >>> weights = tk.load("final", only="model")["model"]
        >>> best = tk.load("runs/gpt2", which=tk.Best("val_loss", "min"))
    """
    place, options = place_at(path, storage_options), RestoreOptions(only=only, skip=skip, map_location=map_location)

    def read(reader: CheckpointReader) -> dict[Any, Any]:
        source, selection = reader.open(), options.selection()
        stored, _ = selection.apply(all_values(source))
        selection.check_used(reader.path, " tk.open(path).keys() lists its paths.")
        warn_of_shards(stored, reader.path)
        loaded: dict[Any, Any] = restoring.load(source, stored, allocate.device_of(map_location) or allocate.CPU)
        observer.current.restored(place.spelling, reader, {})
        return loaded

    return fallback.read_alone(place, "load", read, which)
