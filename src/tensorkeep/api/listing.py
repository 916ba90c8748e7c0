"""Finding checkpoints without reading them, and without importing torch."""

from collections.abc import Mapping
from typing import Any

from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.run import history
from tensorkeep.run.choose import Which
from tensorkeep.runtime import log
from tensorkeep.session.reader import CheckpointReader, open_newest
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.place import Location

StorageOptions = Mapping[str, Any] | None


def open(path: Location, *, which: Which = None, storage_options: StorageOptions = None) -> Checkpoint:
    """Open a checkpoint, to read single values from it.

    Args:
        path: One checkpoint, or a root. It may be another tool's.
        which: In a root: a step, a tag or a `tk.Best`. By default the newest checkpoint is taken.
        storage_options: Settings of the object store or peer, if `path` is a URL.

    Raises:
        NotFoundError: There is no such checkpoint.
        CorruptError: Every manifest there is damaged.
        StorageError: The store cannot be read.

    Examples:
        >>> bias = tk.open("runs/gpt2")["model/head.bias"]
        >>> tk.open("runs/gpt2", which=tk.Best("val_loss", "min")).step
    """
    return Checkpoint(open_newest(place_at(path, storage_options), which))


def checkpoints(root: Location, *, storage_options: StorageOptions = None) -> list[Checkpoint]:
    """List the committed checkpoints of a root, oldest first. One whose manifest is damaged gets a warning.

    In a folder that has no `checkpoint_<step>`, it lists tensorkeep's checkpoints of any name, such as a `Trainer`'s
    `checkpoint-500` or Lightning's `last.ckpt`, in the order of their times. Other tools' checkpoints are not listed.

    Args:
        root: The folder or URL that a run saves to. It need not exist.
        storage_options: Settings of the object store or peer, if `root` is a URL.

    Raises:
        StorageError: The store cannot be listed.

    Examples:
        >>> [checkpoint.step for checkpoint in tk.checkpoints("runs/gpt2")]
    """
    store = place_at(root, storage_options).store
    found = history.browse(store)
    for why in (found.damaged | found.orphans).values():
        log.warn(f"Not listed: {why}.")
    return [Checkpoint(CheckpointReader(record.store(store), record.manifest)) for record in found.records]
