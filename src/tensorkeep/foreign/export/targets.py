"""What each target is given, and the order of an export: select, plan, then write."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from tensorkeep.engine.read.source import Source
from tensorkeep.errors import MismatchError
from tensorkeep.foreign import names
from tensorkeep.foreign.export import distributed, output, pretrained, values, weights
from tensorkeep.foreign.export.archive import Archive
from tensorkeep.foreign.export.prefetch import Feed, OutputTensor, prefetching
from tensorkeep.format import dtypes
from tensorkeep.format.tree import Tree
from tensorkeep.state.hub.derived import Derived
from tensorkeep.state.selection import Patterns, Selection
from tensorkeep.state.trees import all_values, warn_of_first_values
from tensorkeep.storage.place import Location

Target = Literal["safetensors", "hf", "peft", "torch", "dcp"]
# Is given the number of bytes to come, and yields the call that counts them.
Progress = Callable[[int], AbstractContextManager[Callable[[int], None]]]

_TARGETS = get_args(Target)
_SHORT = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "float": "float32"}
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def _float(dtype: Any) -> torch.dtype | None:
    name = str(dtype).lower().removeprefix("torch.")
    if dtype is not None and (name := _SHORT.get(name, name)) not in _FLOATS:
        raise ValueError(f"The dtype to export in is one of {', '.join(_FLOATS)}, not {dtype!r}")
    return None if dtype is None else dtypes.named(name)


@dataclass
class Export:
    """An export's options, for one thread. They are checked when it is made, before any checkpoint is opened."""

    to: str
    only: Patterns = None
    skip: Patterns = None
    dtype: torch.dtype | str | None = None
    max_shard_size: int | str | None = None
    config: Location | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.to not in _TARGETS:
            raise ValueError(f"The format to export to is one of {', '.join(_TARGETS)}, not {self.to!r}")
        if self.to != "hf" and (self.max_shard_size is not None or self.config is not None):
            raise ValueError(f"A config and a size of shards are for the format hf, not for {self.to}")
        self._selection, self._dtype = Selection(self.only, self.skip), _float(self.dtype)
        self._limit = weights.shard_size("5GB" if self.max_shard_size is None else self.max_shard_size)
        self._config = None if self.config is None else pretrained.read_config(Path(self.config).expanduser())

    def run(self, source: Source, path: Path, progress: Progress) -> None:
        replaces = {"hf": pretrained.HF_FILES, "peft": pretrained.PEFT_FILES, "dcp": distributed.FILES}.get(self.to)
        tensors = Derived(source)
        items, write = self._plan(source, tensors, values.with_tensors(self._select(source), self._dtype), path)
        with (
            output.atomically(path, self.force, replaces) as draft,
            progress(sum(item.size for item in items)) as advance,
            prefetching(tensors, items, advance) as feed,
        ):
            write(draft, feed)

    def _select(self, source: Source) -> Tree:
        stored, _ = self._selection.apply(all_values(source))
        self._selection.check_used(source.location)
        if not stored:
            raise MismatchError(f"Nothing in {source.location} is selected, so there is nothing to export.")
        warn_of_first_values(stored, source.per_rank)
        return stored

    def _plan(
        self, source: Source, tensors: Derived, chosen: Tree, path: Path
    ) -> tuple[list[OutputTensor], Callable[[Path, Feed], None]]:
        """The tensors in the order that they are written, and the call that writes everything."""
        if self.to == "safetensors":
            named = weights.ordered(weights.all_tensors(chosen))
            return list(named.values()), lambda path, feed: weights.write_file(path, named, feed)
        if self.to in ("hf", "peft"):
            model = pretrained.Model(source, tensors, chosen, self.to, self._selection)
            if self.to == "hf":
                files, others = model.for_transformers(self._config, path, self._dtype, self._limit)
            else:
                files, others = model.for_peft()
            items = [item for named in files.values() for item in named.values()]
            return items, partial(weights.write_folder, files, others)
        simple = values.simplified(chosen, source)
        if self.to == "dcp":
            folder = distributed.DcpFolder(distributed.without_entries(simple, source.tree()))
            return folder.items, folder.write
        archive = Archive(names.each_optimizer(simple, values.by_position))
        return archive.items, partial(_write_archive, archive)


def _write_archive(archive: Archive, path: Path, feed: Feed) -> None:
    with output.new_file(path) as file:
        archive.write(file, feed)
