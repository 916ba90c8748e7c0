"""The mean of several checkpoints, in memory or as a new checkpoint."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from tensorkeep.api import converting
from tensorkeep.api.checkpoint import Checkpoint, reader_of
from tensorkeep.engine.read import restore
from tensorkeep.engine.read.mean import Mean
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.read.source import Source
from tensorkeep.errors import UnsupportedError
from tensorkeep.foreign import hub
from tensorkeep.foreign.export.targets import Progress
from tensorkeep.foreign.source import Foreign
from tensorkeep.format import paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.notes import Note, Notes
from tensorkeep.run import history
from tensorkeep.runtime import interrupts, log
from tensorkeep.session.reader import CheckpointReader, open_newest
from tensorkeep.session.schemes import place_at
from tensorkeep.session.tracker import wait_for_loose_saves
from tensorkeep.state.allocate import CPU
from tensorkeep.state.selection import Patterns
from tensorkeep.storage.place import Location


def average(checkpoints: Iterable[Location], *, only: Patterns = None) -> dict[Any, Any]:
    """Read the values of the last checkpoint, with each floating tensor replaced by its mean over all of them.

    The result has the form that `tk.load` gives, on the CPU. Tensors are read piece by piece, so it takes the memory
    of the result and at most one tensor or about 50 MB more. It needs no model and no process group.

    A mean is worked out in float64 and rounded to the tensor's own dtype. Complex tensors, floating buffers and an
    optimizer's floating state are averaged too, and tied tensors stay tied. Integer tensors, NumPy arrays and plain
    values come from the last checkpoint. So do sparse tensors, tensor subclasses, and quantized tensors with their
    scales, with a warning if they differ between the checkpoints. Scales that are plain tensors are known by the
    names that bitsandbytes, GPTQ, AWQ and 8-bit float models give them. Of a tensor that differed between ranks,
    the first rank's is averaged, with a warning.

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
        _, mean = _open(checkpoints, only)
        values: dict[Any, Any] = restore.load(mean, mean.tree(), CPU)
        return values


def save_average(
    checkpoints: Iterable[Location], path: Location, only: Patterns, force: bool, progress: Progress
) -> tuple[CheckpointReader, CheckpointReader]:
    """Returns the last of `checkpoints`, and the new one. That has its step, but no metrics: they would not hold."""
    readers, mean = _open(checkpoints, only)
    _check_destination(place_at(path).store.location, readers)
    place = converting.free_place(path, force)
    if bound := [paths.join(keys) for keys, leaf in tree.leaves(mean.tree()) if _has_scales_per_rank(leaf)]:
        raise UnsupportedError(
            f"Each rank has scales of its own for {log.some(bound)}, which one checkpoint of one rank cannot hold. "
            "Pass --only with the other paths."
        )
    last = readers[-1]
    return last, converting.save_source(mean, _notes(last.source), last.manifest, place, progress)


def _check_destination(location: str, readers: list[CheckpointReader]) -> None:
    parent, name = os.path.split(location)
    if history.step_of(name) is not None:
        raise ValueError(
            f"A run would take {location} for one of its own checkpoints, and resume from it or prune it. "
            f"Choose another name, such as {parent}/mean."
        )
    is_in_source = any(isinstance(reader.source, NativeSource) and reader.path == parent for reader in readers)
    if is_in_source or history.step_of(os.path.basename(parent)) is not None:
        raise ValueError(f"{location} is inside a checkpoint, and would be deleted with it. Choose another folder.")


def _has_scales_per_rank(leaf: Any) -> bool:
    is_sharded = isinstance(leaf, Composite) and bool(leaf.about.get("mesh"))
    return is_sharded and any(part.rank is not None for part in tree.handles(leaf))


def _notes(source: Source) -> Notes:
    """With the files that an export takes from the source's folder, which the new checkpoint does not have."""
    if isinstance(source, Foreign):
        return source.notes_with_tokenizer()
    note = (notes := source.notes(0)).get("model", Note())
    files = hub.trainers_files(source.store, configs=not note.adapters) if isinstance(source, NativeSource) else {}
    return notes | {"model": replace(note, files=files | note.files)} if files else notes


def _open(checkpoints: Iterable[Location], only: Patterns) -> tuple[list[CheckpointReader], Mean]:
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
    counts = Counter(reader.key for reader in readers)
    if repeated := [path for (path, _), count in counts.items() if count > 1]:
        log.warn(f"These are named more than once, and count that often in the mean: {log.some(repeated)}.")
    return readers, mean
