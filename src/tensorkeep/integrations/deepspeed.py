"""A DeepSpeed engine's two checkpoint calls, with the engine first. The folder is an ordinary root."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.errors import CheckpointError, CorruptError, MismatchError, NotFoundError, require_extra
from tensorkeep.integrations._saving import Saves
from tensorkeep.ranks.group import Ranks
from tensorkeep.run import folder, history
from tensorkeep.runtime import log
from tensorkeep.state.deepspeed import Engine, is_engine
from tensorkeep.storage import Location, Place
from tensorkeep.storage.store import Store

__all__ = ["load_checkpoint", "save_checkpoint"]

_MODEL = "model"
_CLIENT = "client_state"
_TIMEOUT = 600

_saves = Saves(timeout=_TIMEOUT)


def save_checkpoint(
    engine: Any, save_dir: Location, tag: object = None, client_state: dict[Any, Any] | None = None
) -> bool:
    """Save under `tag`, by default `global_step<N>`, in place of a checkpoint with that tag. Call it on all ranks.

    Returns `True` once the checkpoint is durable.
    """
    with Ranks(None, _TIMEOUT).exchange("save") as exchange:
        _check(engine, save_dir)
        name = f"global_step{engine.global_steps}" if tag is None else str(tag)
        root = Place(save_dir, None).store
        step = exchange.ask(None, lambda _: _step(root, engine.global_steps, name))
    state = {_MODEL: engine, _CLIENT: dict(client_state or {})}
    _saves.to_root(state, save_dir, step=step, tag=name, then=partial(_delete_replaced, root, name))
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
    """Restore the checkpoint with `tag`, or the newest good one. Call it on all ranks.

    Returns its path and its client state; `(None, None)` if no tag is given and there is no checkpoint.
    """
    name = None if tag is None else str(tag)
    with Ranks(None, _TIMEOUT).exchange("restore") as exchange:
        _check(engine, load_dir)
        theirs = exchange.ask(None, lambda _: _deepspeeds_own(Place(load_dir, None).store, name))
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
        restored = _saves.restore({_MODEL: engine}, load_dir, name, strict=load_module_strict, skip=skip)
    except MismatchError as error:
        raise MismatchError(
            f"{error}\nHere strict is load_module_strict; skip and rename are for tk.restore()."
        ) from None
    if restored.checkpoint is None:
        log.warn(f"There is no checkpoint at {load_dir}, so nothing was loaded.")
        return None, None
    return restored.checkpoint.path, _client_state(engine, restored.checkpoint) if _CLIENT in restored.skipped else {}


def _client_state(engine: Any, checkpoint: Checkpoint) -> Any:
    """DeepSpeed gives each rank its own at stage 3, and rank 0's at the others."""
    if not engine.zero_optimization_partition_weights():
        return checkpoint[_CLIENT]
    state = {_CLIENT: None}
    _saves.restore(state, checkpoint.path)
    return state[_CLIENT]


def _check(engine: object, root: Location) -> None:
    if not is_engine(engine):
        require_extra("deepspeed", __name__)
        raise TypeError(f"The first argument is the engine from deepspeed.initialize(), not a {type(engine).__name__}.")
    if not root:
        raise ValueError(f"The checkpoints' folder is a path or a URL, not {root!r}")


def _step(root: Store, global_steps: int, tag: str) -> int | None:
    """The engine's step, unless that folder holds another checkpoint: then the next free number."""
    try:
        there = history.read_manifest(root.child(history.folder_name(global_steps)))
    except (NotFoundError, CorruptError):
        return global_steps
    return global_steps if there.tag == tag else None


def _delete_replaced(root: Store, tag: str) -> None:
    """Of those with this tag the newest stays, and so does the newest without NaN."""
    try:
        records = [record for record in history.scan(root).records if record.manifest.tag == tag]
        kept = [*records[-1:], *[record for record in records if not record.manifest.nan][-1:]]
        for record in records:
            if record not in kept:
                folder.delete(record.store(root))
    except CheckpointError as error:
        log.warn(f"Could not delete the older checkpoint with the tag {tag!r}: {error}")


def _deepspeeds_own(root: Store, tag: str | None) -> tuple[str, str] | None:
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
