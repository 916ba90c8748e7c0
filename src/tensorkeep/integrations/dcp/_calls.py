"""`save`, `async_save` and `load`, with the signatures of DCP's."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata

from tensorkeep.compat.dcp import AsyncCheckpointerType, AsyncSaveResponse
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import UnsupportedError
from tensorkeep.format.manifest import Label
from tensorkeep.integrations.dcp import _arguments, _folder, _loading, _names
from tensorkeep.integrations.dcp._metadata import StoredMetadata
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Group, Ranks
from tensorkeep.runtime import interrupts, log
from tensorkeep.session.reader import nothing_at
from tensorkeep.session.session import Session
from tensorkeep.session.tracker import Tracker, wait_for_loose_saves
from tensorkeep.state import fence, stepped, wrappers
from tensorkeep.storage.place import Location, Place

stepped.track()

# Nothing tells which tensors are frozen, and each save has a new folder, so no files are shared.
_OPTIONS = SaveOptions(reuse=False, unnamed=stepped.optimizers)
# Shared by the sessions, so that the next call raises a failure that nobody has looked at.
_tracker = Tracker(is_loose=True)
# By the ranks that take part. Each keeps its staging memory for as long as the process lives.
_sessions: dict[tuple[int, ...], Session] = {}
_ranks: dict[tuple[int, ...], Ranks] = {}


def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: Location | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Group = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Metadata:
    """Save a checkpoint, in place of one that is there, atomically. All ranks of the group call this.

    The save needs about 100 MiB of memory. If the folder has a checkpoint of DCP's, its files are deleted after the
    commit.

    Frameworks recognize a checkpoint by its `.metadata` file, so the save writes one after the commit. It holds only a
    sentence, which DCP's own reader quotes in its error. `tensorkeep copy` copies the file, and pruning deletes it
    first.

    Args:
        state_dict: Tensors and plain values, nested at will, and entries with `state_dict()`.
        checkpoint_id: The checkpoint's folder or URL. The folder may hold other files. All ranks pass the same path,
            unless `no_dist` is set.
        storage_writer: A `FileSystemWriter`, or an `FsspecWriter` without options. Only its path and its `overwrite`
            are used. tensorkeep chooses its own threads, files and serialization, and always syncs.
        planner: A `DefaultSavePlanner`. Its options do not affect what a load gets, and plans are always cached.
        process_group: The ranks that save. By default all do. No collective is used, so it needs no CPU backend.
        no_dist: Save from this process alone.
        use_collectives: Must be `True`.

    Returns:
        DCP's `Metadata`. Its `state_dict_metadata` is read from the checkpoint when you first ask for it. It has no
            `planner_data` or `storage_data`.

    Raises:
        UnsupportedError: The writer or planner has another class, even a subclass. Or the writer has `_extensions`, or
            a value cannot be stored without pickle.
        StorageError: The store refused or failed.
        RankError: Another rank failed, disagreed or did not answer.

    Examples:
        >>> dcp.save({"model": model.state_dict()}, checkpoint_id="step-100")
    """
    ranks = Ranks("self" if no_dist else process_group)
    with interrupts.held(), ranks.exchange("save") as exchange:
        state, folder = _to_save(state_dict, checkpoint_id, storage_writer, planner, use_collectives, exchange)
    return _session(ranks).save(state, folder, Label, blocking=True, result=StoredMetadata).result()


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: Location | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Group = None,
    async_checkpointer_type: AsyncCheckpointerType = AsyncCheckpointerType.THREAD,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[Metadata] | AsyncSaveResponse:
    """Like `save`, but return once training can go on. It first waits for the save before.

    The moments of torch's optimizers are copied in the background, and their next `step()` waits for that. To change
    them in any other way, first call `result()` on the future or on `staging_completion`. Otherwise the save fails. A
    write through `.data` is noticed only on the CPU, and only by sampling about 64 places in each moment, so it may get
    into the checkpoint.

    The staging memory, one copy of this rank's shards, is kept until the process ends.

    Args:
        state_dict: As for `save`.
        checkpoint_id: As for `save`.
        storage_writer: As for `save`.
        planner: As for `save`.
        process_group: As for `save`.
        async_checkpointer_type: Either type. The save runs on threads.
        async_stager: A `DefaultStager` or `BlockingAsyncStager`. It only decides what is returned, since tensorkeep
            stages in memory of its own.
        no_dist: As for `save`.
        use_collectives: As for `save`.

    Returns:
        A future of the `Metadata`, or an `AsyncSaveResponse` for a stager with `use_async_staging`. If the save fails
            and nobody has asked its future, the next call raises the error.

    Raises:
        UnsupportedError: As for `save`, or the stager has another class.
        CheckpointError: The save before this one has failed.

    Examples:
        >>> future = dcp.async_save({"model": model.state_dict()}, checkpoint_id="step-100")
    """
    ranks = Ranks("self" if no_dist else process_group)
    with interrupts.held(), ranks.exchange("save") as exchange:
        wants_two = _arguments.wants_two_futures(async_stager, async_checkpointer_type)
        state, folder = _to_save(state_dict, checkpoint_id, storage_writer, planner, use_collectives, exchange)
    future: Future[Any] = _session(ranks).save(state, folder, Label, result=StoredMetadata)
    return AsyncSaveResponse(_Staged(), future) if wants_two else future


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: Location | None = None,
    storage_reader: Any = None,
    planner: Any = None,
    process_group: Group = None,
    no_dist: bool = False,
) -> None:
    """Load the values that `state_dict` has, from a checkpoint of tensorkeep's or of DCP's.

    Values are matched by their dotted names, as in DCP. The two differ in these cases:

    - If ranks saved different values under one name, each gets its own back, where DCP gives all the same one. On
      another number of ranks, each gets the first rank's, with a warning.
    - If no rank asks for part of a `Stateful` entry or of an optimizer's moments, a warning says that it is left out.
      This happens with a new optimizer. `allow_partial_load` turns the warning off.
    - A load that matches nothing raises a `MismatchError`, even if it is partial or empty. DCP does nothing.
    - If a tensor or a dict with keys is wanted and a plain value such as `None` is stored, that is a `MismatchError`.
      DCP replaces the wanted value.
    - The tensors in a tuple are filled in place, so their shapes must fit. DCP replaces the tuple.
    - A dtype is converted only between floats, or between complex types. Any other change is a `MismatchError`.
    - If DCP has saved into a folder of tensorkeep's, the load refuses to choose between the two checkpoints.

    Args:
        state_dict: Its tensors are filled in place, and its other values are replaced. An entry with `state_dict()`
            is asked for that, and gets it back through `load_state_dict`.
        checkpoint_id: The checkpoint's folder or URL.
        storage_reader: A `FileSystemReader`, or an `FsspecReader` without options. Only its path is used.
        planner: A `DefaultLoadPlanner`. With `allow_partial_load`, values that are not stored stay as they are. Its
            `flatten_state_dict` is honoured too.
        process_group: The ranks that load. By default all do.
        no_dist: Load in this process alone.

    Raises:
        UnsupportedError: The reader or planner has another class, even a subclass.
        NotFoundError: There is no checkpoint.
        MismatchError: A value is not stored, or has another shape. Nothing has been changed.
        CorruptError: The checkpoint is damaged. The tensors may be partly overwritten.
        RankError: Another rank failed or did not answer.

    Examples:
        >>> dcp.load({"model": model}, checkpoint_id="step-100")
    """
    ranks = Ranks("self" if no_dist else process_group)
    with interrupts.held(), ranks.exchange("restore") as exchange:
        place = _arguments.place_to_read(checkpoint_id, storage_reader, planner)
        _check_is_dict(state_dict)
        wait_for_loose_saves()
        # In one order on all ranks, since `state_dict()` may be a collective.
        entries = {key: state_dict[key] for key in sorted(state_dict, key=str)}
        objects = {key: entry for key, entry in entries.items() if wrappers.is_stateful(entry)}
        state = _unwrapped(entries)
        flatten, partial = (planner.flatten_state_dict, planner.allow_partial_load) if planner else (True, False)
        loading = _loading.Load(state, ranks, flatten=flatten, partial=partial)
        folder = _folder.to_read(place, is_leader=ranks.rank == 0)
        _check_same_place(place, exchange)
    if _session(ranks).restore(loading.live, lambda: folder, view=loading.view) is None:
        raise nothing_at(place)
    loading.finish()
    loading.warn([*map(str, objects), *_loading.optimizers(state)])
    for key, value in state.items():
        if key in objects:
            objects[key].load_state_dict(value)
        else:
            state_dict[key] = value


def save_state_dict(
    state_dict: Mapping[str, Any],
    storage_writer: Any,
    process_group: Group = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> Metadata:
    """DCP's older spelling of `save`, with the same arguments, result and errors. `coordinator_rank` must be 0."""
    _check_coordinator(coordinator_rank)
    return save(
        state_dict, storage_writer=storage_writer, planner=planner, process_group=process_group, no_dist=no_dist
    )


def load_state_dict(
    state_dict: dict[str, Any],
    storage_reader: Any,
    process_group: Group = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
) -> None:
    """DCP's older spelling of `load`, with the same arguments and errors. `coordinator_rank` must be 0."""
    _check_coordinator(coordinator_rank)
    load(state_dict, storage_reader=storage_reader, planner=planner, process_group=process_group, no_dist=no_dist)


def _to_save(
    state_dict: Mapping[str, Any],
    checkpoint_id: Location | None,
    writer: Any,
    planner: Any,
    use_collectives: bool,
    exchange: Exchange,
) -> tuple[dict[str, Any], _folder.MarkedFolder]:
    place = _arguments.place_to_write(checkpoint_id, writer, planner, use_collectives)
    _check_is_dict(state_dict)
    state = _unwrapped(state_dict)
    # A load could not tell two values of one name apart.
    _names.slots(state, flatten=True)
    wait_for_loose_saves()
    _check_same_place(place, exchange)
    return state, _folder.MarkedFolder(place, overwrite=writer is None or writer.overwrite)


def _unwrapped(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entry.state_dict() if wrappers.is_stateful(entry) else entry for key, entry in entries.items()}


def _session(ranks: Ranks) -> Session:
    members = ranks.members
    _ranks[members] = ranks
    if members not in _sessions:
        _sessions[members] = Session(_OPTIONS, lambda: _ranks[members], tracker=_tracker)
    return _sessions[members]


def _check_same_place(place: Place, exchange: Exchange) -> None:
    """With DCP each rank goes to its own path, and here the leader's would count for all."""

    def decide(spellings: list[str]) -> None:
        if len(distinct := list(dict.fromkeys(spellings))) > 1:
            raise UnsupportedError(
                f"The ranks have passed different paths: {log.some(distinct, 3)}. Pass the same on all, "
                "or no_dist=True if each has a checkpoint of its own."
            )

    exchange.ask(place.spelling, decide)


def _check_is_dict(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f'state_dict is a dict such as {{"model": model}}, not a {type(state_dict).__name__}.')


def _check_coordinator(rank: int) -> None:
    if rank:
        raise UnsupportedError(f"coordinator_rank={rank} is not supported: the first rank of the group coordinates.")


class _Staged(Future[None]):
    """Training may go on at once. Whoever asks for the result also waits for what is copied in the background."""

    def __init__(self) -> None:
        super().__init__()
        self.set_result(None)

    def result(self, timeout: float | None = None) -> None:
        fence.wait_for_all()
