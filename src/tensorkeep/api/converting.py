"""To and from other tools' formats."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.read.source import Source
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.errors import StorageError, UnsupportedError
from tensorkeep.foreign import on_demand
from tensorkeep.foreign.export.targets import Export, Progress, Target
from tensorkeep.foreign.source import Foreign
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.format.notes import Notes
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.choose import Which
from tensorkeep.runtime.futures import Pending
from tensorkeep.session import fallback
from tensorkeep.session.destinations import Folder
from tensorkeep.session.reader import CheckpointReader, open_newest
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.state.kinds.noted import with_notes
from tensorkeep.state.selection import Patterns
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.place import Location, Place


def export(
    source: Location,
    path: Location,
    *,
    to: Target,
    which: Which = None,
    only: Patterns = None,
    skip: Patterns = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    config: Location | None = None,
    force: bool = False,
    storage_options: StorageOptions = None,
) -> Path:
    """Write a checkpoint in another tool's format. It appears whole or not at all. No process group is needed.

    Args:
        source: One checkpoint, or a root. It may be another tool's.
        path: The local file to write, or for `"hf"`, `"peft"` and `"dcp"` the folder.
        to: `"hf"` or `"peft"` for a folder that `from_pretrained` opens, `"safetensors"` for one file of tensors,
            `"torch"` for one that `torch.load` opens, or `"dcp"` for a folder of `torch.distributed.checkpoint`.
        which: In a root: a step, a tag or a `tk.Best`. By default the newest good checkpoint is taken.
        only: Write only the paths that these patterns cover.
        skip: Leave out the paths that these patterns cover.
        dtype: Cast floating-point tensors, but not an optimizer's, such as to `torch.bfloat16`.
        max_shard_size: For `"hf"`: the most bytes in one file. The default is `"5GB"`.
        config: For `"hf"`: the `config.json` to put beside the weights, in place of the one that was saved.
        force: Replace what is at `path`.
        storage_options: Settings of the object store or peer, if `source` is a URL.

    Returns:
        The absolute path of what was written.

    Raises:
        NotFoundError: There is no such checkpoint.
        UnsupportedError: The format cannot hold a value, or `path` is not local.
        StorageError: Something is at `path` and `force` is not set, or the disk refused.

    Examples:
        >>> tk.export("runs/gpt2", "model.safetensors", to="safetensors", only="model")
        >>> tk.export("runs/gpt2", "best", to="hf", which=tk.Best("val_loss", "min"))
    """
    job = Export(to, only, skip, dtype, max_shard_size, config, force)
    return run_export(job, source, which, path, storage_options, lambda _: nullcontext(lambda _: None))


def run_export(
    job: Export, source: Location, which: Which, path: Location, options: StorageOptions, progress: Progress
) -> Path:
    place, target = place_at(source, options), place_at(path, options).store
    if not isinstance(target, LocalStore):
        raise UnsupportedError(f"An export is written to a local path, not to {target.location}. Upload it afterwards.")
    fallback.read_alone(place, "export", lambda reader: job.run(reader.open(), target.path, progress), which)
    return target.path


def import_checkpoint(
    source: Location, which: Which, path: Location, force: bool, progress: Progress
) -> CheckpointReader:
    foreign = open_newest(place_at(source), which)
    if not isinstance(opened := foreign.source, Foreign):
        raise ValueError(f"{foreign.path} is a tensorkeep checkpoint already. `tensorkeep copy` copies it.")
    return save_source(opened, opened.notes_with_tokenizer(), foreign.manifest, free_place(path, force), progress)


def free_place(path: Location, force: bool) -> Place:
    place = place_at(path)
    if not force and manifest.NAME in place.store.list().files:
        raise StorageError(f"{place.store.location} has a checkpoint. Pass --force to replace it.")
    return place


def save_source(source: Source, notes: Notes, about: Manifest, place: Place, progress: Progress) -> CheckpointReader:
    """Stream the source's values into a checkpoint, with the step and the origin in `about`."""
    session = Session(SaveOptions(reuse=False), partial(Ranks, "self"))
    with progress(sum(stored.size for stored in on_demand.handles(source.tree()))) as advance:
        state, folder = with_notes(on_demand.state(source, advance), notes), Folder(place, origin=about.origin)
        saved: Pending[CheckpointReader] = session.save(state, folder, partial(Label, about.step), blocking=True)
    return saved.result()
