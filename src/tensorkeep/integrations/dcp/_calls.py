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

    Args:
        state_dict: Tensors and plain values, nested at will, and entries with `state_dict()`.
        checkpoint_id: The checkpoint's folder or URL.
        storage_writer: A `FileSystemWriter`, for its path and its `overwrite`.
        planner: A `DefaultSavePlanner`.
        process_group: The ranks that save. By default all do.
        no_dist: Save from this process alone.
        use_collectives: Must be `True`.

    Returns:
        DCP's `Metadata`, with the name, size and chunks of each value.

    Raises:
        UnsupportedError: An argument is not one of these, or a value cannot be stored.
        StorageError: The store refused or failed.
        RankError: Another rank failed, disagreed or did not answer.

    Example:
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

    The moments of torch's optimizers are copied in the background, and their next `step()` waits for that.

    Args:
        state_dict: As for `save`.
        checkpoint_id: As for `save`.
        storage_writer: As for `save`.
        planner: As for `save`.
        process_group: As for `save`. It needs no CPU backend.
        async_checkpointer_type: Either type. The save runs on threads.
        async_stager: One of torch's stagers, which decides what is returned. tensorkeep stages in memory of its own.
        no_dist: As for `save`.
        use_collectives: As for `save`.

    Returns:
        A future of the `Metadata`, or an `AsyncSaveResponse` for a stager with `use_async_staging`. If the save fails
        and nobody has asked its future, the next call raises the error.

    Example:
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

    Args:
        state_dict: Its tensors are filled in place, and its other values are replaced. An entry with `state_dict()`
            is asked for that, and gets it back through `load_state_dict`.
        checkpoint_id: The checkpoint's folder or URL.
        storage_reader: A `FileSystemReader`, for its path.
        planner: A `DefaultLoadPlanner`. With `allow_partial_load`, values that are not stored stay as they are.
        process_group: The ranks that load. By default all do.
        no_dist: Load in this process alone.

    Raises:
        UnsupportedError: An argument is not one of these.
        NotFoundError: There is no checkpoint.
        MismatchError: A value is not stored, or has another shape. Nothing has been changed.
        CorruptError: The checkpoint is damaged. The tensors may be partly overwritten.
        RankError: Another rank failed or did not answer.

    Example:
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
    """DCP's older spelling of `save`. `coordinator_rank` must be 0."""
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
    """DCP's older spelling of `load`. `coordinator_rank` must be 0."""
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
