"""A DeepSpeed engine's two checkpoint calls, with the engine first. The folder is an ordinary root."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tensorkeep.engine.read.restore import load
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import CheckpointError, CorruptError, MismatchError, NotFoundError, require_extra
from tensorkeep.ranks.group import Ranks
from tensorkeep.run import history, pruning
from tensorkeep.run.label import label
from tensorkeep.runtime import log
from tensorkeep.session.destinations import Folder, RootForOneSave
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.state.allocate import CPU
from tensorkeep.state.kinds.deepspeed.engine import Engine, is_engine
from tensorkeep.storage.place import Location
from tensorkeep.storage.store import Readable, committable

__all__ = ["load_checkpoint", "save_checkpoint"]

_MODEL = "model"
_CLIENT = "client_state"

_session = Session(SaveOptions())


def save_checkpoint(
    engine: Any, save_dir: Location, tag: object = None, client_state: dict[Any, Any] | None = None
) -> bool:
    """Save a DeepSpeed engine, and wait until the checkpoint is durable. Call it on all ranks.

    The checkpoint's folder is `checkpoint_<global_steps>`, and the tag is in its manifest. A second tag at the same
    step gets the next free number. No `latest` file is written, so there is no `save_latest` argument. As with the
    engine's own call, the global random generators are not saved.

    Args:
        engine: The engine from `deepspeed.initialize()`.
        save_dir: The root, a folder or URL.
        tag: The checkpoint's name, which is any text that is not empty. By default `global_step<N>`. An older
            checkpoint with this tag is deleted after the new one is committed.
        client_state: Values of your own, which `load_checkpoint` returns. They are not pickled, so a namespace, a
            dataclass or an object with `state_dict()` comes back as its data.

    Returns:
        `True`, once the checkpoint is durable.

    Raises:
        TypeError: The first argument is no engine, or a value cannot be stored.
        StorageError: The store refused or failed.
        RankError: Another rank failed or did not answer.

    Examples:
        >>> save_checkpoint(engine, "runs/zero", client_state={"epoch": epoch})
    """
    with Ranks().exchange("save") as exchange:
        _check(engine, save_dir)
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        place = place_at(save_dir)
        step = exchange.ask(None, lambda _: _step(place.store, engine.global_steps, name))
    state = {_MODEL: engine, _CLIENT: dict(client_state or {})}
    root = RootForOneSave(place, then=partial(_delete_replaced, place.store, name))
    _session.save(state, root, partial(label, step, name, None), blocking=True)
    return True


def load_checkpoint(
    engine: Any,
    load_dir: Location,
    tag: object = None,
    load_module_strict: bool = True,
    load_optimizer_states: bool = True,
    load_lr_scheduler_states: bool = True,
    load_module_only: bool = False,
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    """Restore a DeepSpeed engine from tensorkeep's checkpoint or from DeepSpeed's own. Call it on all ranks.

    The master weights are restored under every option, and the low-precision weights are set from them. At stage 3
    each rank reads only its own pieces. If the checkpoint records `engine.sparse_tensor_module_names`, as under
    DeepSpeed 0.16.9, that set follows the checkpoint for the parameters that both models have.

    DeepSpeed's own checkpoint is taken only if tensorkeep has none to take. The engine's `load_checkpoint` then reads
    it, with pickle and with that call's limits.

    Args:
        engine: The engine from `deepspeed.initialize()`.
        load_dir: The root, a folder or URL.
        tag: The checkpoint's name. By default the newest good one.
        load_module_strict: If false, names that only one side has are passed over. A different shape is still an error.
        load_optimizer_states: If false, the moments, the groups' settings and the loss scale stay as they are.
        load_lr_scheduler_states: If false, the scheduler stays as it is.
        load_module_only: Restore only the weights and buffers, and not even the step counters.

    Returns:
        The checkpoint's path and its client state, or `(None, None)` if no tag is given and there is no checkpoint.
            The client state is what you saved and nothing else. At stage 3, on the same number of ranks, each rank
            gets its own. At the other stages, all get rank 0's.

    Raises:
        NotFoundError: No checkpoint has the tag.
        MismatchError: The checkpoint does not fit the engine.
        CorruptError: Every checkpoint that could be taken is damaged.

    Examples:
        >>> path, client_state = load_checkpoint(engine, "runs/zero")
    """
    name = None if tag is None else str(tag)
    with Ranks().exchange("restore") as exchange:
        _check(engine, load_dir)
        theirs = exchange.ask(None, lambda _: _deepspeeds_own(place_at(load_dir, None).store, name))
    if theirs:
        options = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
        loaded: tuple[str, dict[Any, Any]] = engine.load_checkpoint(*theirs, *options)
        return loaded

    parts = Engine(engine, (_MODEL,)).parts()
    optimizer, scheduler, progress = (f"{_MODEL}.{part}" for part in ("optimizer", "lr_scheduler", "engine"))
    unwanted = {
        optimizer: optimizer in parts and (load_module_only or not load_optimizer_states),
        scheduler: scheduler in parts and (load_module_only or not load_lr_scheduler_states),
        progress: load_module_only,
        f"{progress}/loss_scale": not load_optimizer_states,
    }
    skip = [path for path, is_unwanted in unwanted.items() if is_unwanted]
    try:
        restored = _session.restore(
            {_MODEL: engine}, lambda: Folder(place_at(load_dir)), name, strict=load_module_strict, skip=skip
        )
    except MismatchError as error:
        raise MismatchError(
            f"{error}\nHere strict is load_module_strict; skip and rename are for tk.restore()."
        ) from None
    if restored is None:
        log.warn(f"There is no checkpoint at {load_dir}, so nothing was loaded.")
        return None, None
    return restored.reader.path, _client_state(engine, restored.reader) if _CLIENT in restored.report.skipped else {}


def _client_state(engine: Any, reader: CheckpointReader) -> Any:
    """DeepSpeed gives each rank its own at stage 3, and rank 0's at the others."""
    if not engine.zero_optimization_partition_weights():
        return reader.load(_CLIENT)
    if reader.source.ranks == (ranks := Ranks()).size:
        # It is data, as at the other stages. A restore would warn of each class that it does not bring back.
        return load(reader.source, reader.source.tree(ranks.rank).get(_CLIENT, {}), CPU)
    state = {_CLIENT: None}
    _session.restore(state, lambda: Folder(place_at(reader.path)))
    return state[_CLIENT]


def _check(engine: object, root: Location) -> None:
    if not is_engine(engine):
        require_extra("deepspeed", __name__)
        raise TypeError(f"The first argument is the engine from deepspeed.initialize(), not a {type(engine).__name__}.")
    if not root:
        raise ValueError(f"The checkpoints' folder is a path or a URL, not {root!r}")


def _step(root: Readable, global_steps: int, tag: str) -> int | None:
    """The engine's step, unless that folder holds another checkpoint: then the next free number."""
    try:
        there = history.read_manifest(root.child(history.folder_name(global_steps)))
    except (NotFoundError, CorruptError):
        return global_steps
    return global_steps if there.tag == tag else None


def _delete_replaced(root: Readable, tag: str) -> None:
    """Of those with this tag the newest stays, and so does the newest without NaN."""
    try:
        records = [record for record in history.scan(root).records if record.manifest.tag == tag]
        kept = [*records[-1:], *[record for record in records if not record.manifest.nan][-1:]]
        older = [record for record in records if record not in kept]
        if older and pruning.are_whole(committable(root), kept):
            pruning.delete(committable(root), older)
    except CheckpointError as error:
        log.warn(f"Could not delete the older checkpoint with the tag {tag!r}: {error}")


def _deepspeeds_own(root: Readable, tag: str | None) -> tuple[str, str] | None:
    """The folder and tag of a checkpoint that DeepSpeed wrote, if there is none of ours to take instead."""
    found = history.survey(root)
    if found.damaged or any(tag in (None, record.manifest.tag) for record in found.records):
        return None
    top = Path(root.location)
    if tag is None and (top / "latest").is_file():
        tag = (top / "latest").read_text().strip()
    elif tag is None or not _has_model_states(top / tag):
        return None
    if ".." in Path(tag).parts or Path(tag).is_absolute():
        raise NotFoundError(f"{top} has no checkpoint with the tag {tag!r}, and a tag cannot lead out of it.")
    return str(top), tag


def _has_model_states(place: Path) -> bool:
    # Any text is a tag, also one that is too long for a path or has a null in it.
    with suppress(OSError, ValueError):
        return any(place.glob("*_model_states.pt"))
    return False
