"""To and from other tools' formats."""

from contextlib import nullcontext
from pathlib import Path

import msgspec
import torch

from tensorkeep.api import functions, listing
from tensorkeep.api.checkpoint import Checkpoint, ForeignCheckpoint
from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.write.save import Options, Saver
from tensorkeep.errors import StorageError, UnsupportedError
from tensorkeep.foreign import on_demand
from tensorkeep.foreign.export.targets import Export, Progress, Target
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.writer import FolderWriter
from tensorkeep.state.selection import Patterns
from tensorkeep.storage import Location, Place
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import Store


def export(
    source: Location,
    path: Location,
    *,
    to: Target,
    only: Patterns = None,
    skip: Patterns = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str | None = None,
    config: Location | None = None,
    force: bool = False,
    storage_options: StorageOptions = None,
) -> Path:
    """Write the checkpoint at `source` to the local `path` as "safetensors", "hf", "torch" or "dcp".

    It appears there whole or not at all, and replaces nothing without `force`. Needs no process group.
    """
    job = Export(to, only, skip, dtype, max_shard_size, config, force)
    return run_export(job, source, path, storage_options, lambda _: nullcontext(lambda _: None))


def run_export(job: Export, source: Location, path: Location, options: StorageOptions, progress: Progress) -> Path:
    place, target = Place(source, options), Place(path, options).store
    if not isinstance(target, LocalStore):
        raise UnsupportedError(f"An export is written to a local path, not to {target.location}. Upload it afterwards.")
    functions.read_alone(place, "export", lambda checkpoint: job.run(checkpoint._open(), target.path, progress))
    return target.path


class _ImportWriter(FolderWriter):
    """Notes in the manifest where the values came from, so that they are restored as that tool's would be."""

    def __init__(self, store: Store, origin: str | None) -> None:
        super().__init__(store)
        self._origin = origin

    def begin(self, label: Label) -> tuple[None, Manifest]:
        folder, draft = super().begin(label)
        return folder, msgspec.structs.replace(draft, origin=self._origin)


def import_checkpoint(source: Location, path: Location, force: bool, progress: Progress) -> Checkpoint:
    place, foreign = Place(path), listing.open(source)
    if not isinstance(foreign, ForeignCheckpoint):
        raise ValueError(f"{foreign.path} is a tensorkeep checkpoint already. `tensorkeep copy` copies it.")
    if not force and manifest.NAME in place.store.list().files:
        raise StorageError(f"{place.store.location} has a checkpoint. Pass --force to replace it.")
    saver = Saver(Ranks("self", 1), Options(reuse=False).streaming(), Checkpoint)
    with progress(sum(stored.size for stored in on_demand.handles(foreign._tree))) as advance:
        state, writer = on_demand.state(foreign._source, advance), _ImportWriter(place.store, foreign._origin)
        return saver.save(state, place, writer, lambda: Label(foreign.step)).result()
