"""The mean of several checkpoints, in memory or as a new checkpoint."""

import os
from collections.abc import Iterable
from typing import Any

from tensorkeep.api import converting
from tensorkeep.api.checkpoint import Checkpoint, reader_of
from tensorkeep.engine.read import restore
from tensorkeep.engine.read.mean import Mean
from tensorkeep.errors import UnsupportedError
from tensorkeep.foreign.export.targets import Progress
from tensorkeep.foreign.source import Foreign
from tensorkeep.format import paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.runtime import interrupts, log
from tensorkeep.session.reader import CheckpointReader, open_newest
from tensorkeep.session.schemes import place_at
from tensorkeep.session.tracker import wait_for_loose_saves
from tensorkeep.state.allocate import CPU
from tensorkeep.state.selection import Patterns
from tensorkeep.state.trees import warn_of_first_values, warn_of_shards
from tensorkeep.storage.place import Location


def average(checkpoints: Iterable[Location], *, only: Patterns = None) -> dict[Any, Any]:
    """Read the values of the last checkpoint, with each floating tensor replaced by its mean over all of them.

    The result has the form that `tk.load` gives, on the CPU. Tensors are read piece by piece, so it takes the memory
    of the result and at most one tensor or about 50 MB more. It needs no model and no process group.

    A mean is worked out in float64 and rounded to the tensor's own dtype. Complex tensors, floating buffers and an
    optimizer's floating state are averaged too, and tied tensors stay tied. Integer tensors, NumPy arrays and plain
    values come from the last checkpoint. So do sparse tensors, tensor subclasses, and quantized tensors with their
    scales, with a warning if they differ between the checkpoints. Scales that are plain tensors are known by the
    names that bitsandbytes, GPTQ, AWQ and 8-bit float models give them.

    Args:
        checkpoints: Items of `tk.checkpoints`, or paths. A root stands for its newest, and a path may be another
            tool's checkpoint. For a URL that needs `storage_options`, pass what `tk.open` returns.
        only: Read only the paths that these patterns cover, such as `"model"`.

    Returns:
        The nested values, with a module as its `state_dict()`.

    Raises:
        ValueError: `checkpoints` is empty.
        NotFoundError: There is no checkpoint at one of the paths.
        MismatchError: The tensors differ in their paths, shapes or dtypes, or a pattern matches nothing.
        CorruptError: A checkpoint is damaged, or was pruned meanwhile.
        StorageError: A store cannot be read.

    Examples:
        >>> mean = tk.average(tk.checkpoints("runs/gpt2")[-3:], only="model")
        >>> model.load_state_dict(mean["model"])
    """
    with interrupts.held():
        last, mean = _open(checkpoints, only)
        warn_of_shards(mean.tree(), last.path, "averaged")
        values: dict[Any, Any] = restore.load(mean, mean.tree(), CPU)
        return values


def save_average(
    checkpoints: Iterable[Location], path: Location, only: Patterns, force: bool, progress: Progress
) -> tuple[CheckpointReader, CheckpointReader]:
    """Returns the last of `checkpoints`, and the new one. That has its step, but no metrics: they would not hold."""
    place = converting.free_place(path, force)
    last, mean = _open(checkpoints, only)
    own = {keys: leaf for keys, leaf in tree.leaves(mean.tree()) if any(s.rank is not None for s in tree.handles(leaf))}
    if bound := [
        paths.join(keys) for keys, leaf in own.items() if isinstance(leaf, Composite) and leaf.about.get("mesh")
    ]:
        raise UnsupportedError(
            f"Each rank has scales of its own for {log.some(bound)}, which one checkpoint of one rank cannot hold. "
            "Pass --only with the other paths."
        )
    warn_of_first_values(mean.tree(), last.source.per_rank)
    notes = last.source.notes_with_tokenizer() if isinstance(last.source, Foreign) else mean.notes(0)
    return last, converting.save_source(mean, notes, last.manifest, place, progress)


def _open(checkpoints: Iterable[Location], only: Patterns) -> tuple[CheckpointReader, Mean]:
    if isinstance(checkpoints, str | bytes | os.PathLike) or not isinstance(checkpoints, Iterable):
        raise TypeError(
            f"tk.average takes a list of checkpoints or paths, such as tk.checkpoints(root)[-3:], not {checkpoints!r}"
        )
    wait_for_loose_saves()
    readers = [reader_of(one) if isinstance(one, Checkpoint) else open_newest(place_at(one)) for one in checkpoints]
    if not readers:
        raise ValueError("There is nothing to average: the list of checkpoints is empty.")
    mean = Mean([reader.source for reader in readers], only)
    if diverged := [reader.path for reader in readers if reader.manifest.nan]:
        log.warn(f"The mean is taken over weights with NaN or infinity in them. Leave out {log.some(diverged)}.")
    return readers[-1], mean
