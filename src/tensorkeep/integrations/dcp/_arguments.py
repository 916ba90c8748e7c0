"""What DCP's writers, readers, planners and stagers mean here. One whose meaning is not known is refused."""

from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from tensorkeep.compat.dcp import (
    STAGERS,
    AsyncCheckpointerType,
    FsspecReader,
    FsspecWriter,
    has_extensions,
    stages_in_background,
)
from tensorkeep.errors import UnsupportedError
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.place import Location, Place

_USE_TORCHS = "Call torch.distributed.checkpoint for this."


def place_to_write(checkpoint_id: Location | None, writer: Any, planner: Any, use_collectives: bool) -> Place:
    _check_type("storage_writer", writer, FileSystemWriter, FsspecWriter)
    _check_type("planner", planner, DefaultSavePlanner)
    if not use_collectives:
        raise UnsupportedError(
            "use_collectives=False is not supported: the ranks agree on each checkpoint. Leave it out, since they do "
            "so through the rendezvous store, and use no collective."
        )
    if has_extensions(writer):
        raise UnsupportedError(f"The storage_writer's _extensions are not supported. {_USE_TORCHS}")
    return _place(checkpoint_id, writer, "storage_writer")


def place_to_read(checkpoint_id: Location | None, reader: Any, planner: Any) -> Place:
    _check_type("storage_reader", reader, FileSystemReader, FsspecReader)
    _check_type("planner", planner, DefaultLoadPlanner)
    return _place(checkpoint_id, reader, "storage_reader")


def wants_two_futures(stager: Any, checkpointer_type: Any) -> bool:
    """Whether DCP's `async_save` would return an `AsyncSaveResponse`."""
    _check_type("async_stager", stager, *STAGERS, FileSystemWriter, FsspecWriter)
    _check_type("async_checkpointer_type", checkpointer_type, AsyncCheckpointerType)
    return stages_in_background(stager)


def _check_type(argument: str, value: Any, *known: type) -> None:
    # A subclass exists in order to do something else, which would not be done.
    if value is not None and type(value) not in known:
        raise UnsupportedError(
            f"{argument} is a {type(value).__qualname__}, which tensorkeep cannot stand in for. It takes only torch's "
            f"own {' or '.join(kind.__name__ for kind in known)}. {_USE_TORCHS}"
        )


def _place(checkpoint_id: Location | None, storage: Any, argument: str) -> Place:
    if storage is None:
        if not checkpoint_id:
            raise ValueError(f"Pass checkpoint_id or {argument}.")
        return place_at(checkpoint_id)
    if checkpoint_id is not None:
        # As in DCP, it keeps this path for later calls.
        storage.reset(checkpoint_id)
    is_fsspec = type(storage) in (FsspecWriter, FsspecReader)
    if is_fsspec and (options := sorted(storage.fs.fs.storage_options)):
        raise UnsupportedError(
            f"The {argument}'s fsspec options are not supported: {', '.join(options)}. "
            "Set the store's environment variables instead."
        )
    return place_at(checkpoint_id or storage.checkpoint_id)
