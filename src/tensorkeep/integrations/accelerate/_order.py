"""How a prepared loader deals a pass to the ranks, and how the rest of a pass is dealt anew."""

from array import array
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import PartialState
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SkipBatchSampler
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tensorkeep.data.generator_search import find_generators
from tensorkeep.data.replay import first_states
from tensorkeep.devices.generators import Generator, GeneratorSet, global_generators, set_state

# Their order follows from one generator, whatever the number of ranks.
_RETRACEABLE = (RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)


def _source(loader: Any) -> Any:
    """What yields this rank's indices, a batch at a time."""
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler


def _unsharded(loader: Any) -> Any:
    """What yields the batches of all ranks."""
    source = _source(loader)
    return source.batch_sampler if isinstance(source, BatchSamplerShard) else source


def sampler_of(loader: Any) -> Any:
    unsharded = _unsharded(loader)
    return loader.sampler if unsharded is None else getattr(unsharded, "sampler", unsharded)


def generators_of(loader: Any) -> dict[str, Generator]:
    """Those that the loader and its parts own. The names do not depend on the number of ranks."""
    parts = {"sampler": sampler_of(loader), "generator": loader.generator, "collate": loader.collate_fn}
    own = find_generators(parts, ignoring=[loader.dataset])
    return own | find_generators({"dataset": loader.dataset}, ignoring=own.values())


def skipped_by(loader: Any) -> int:
    """The `num_batches` that `skip_first_batches` made this loader with."""
    count, source = int(loader.skip_batches), _source(loader)
    while isinstance(source, SkipBatchSampler):
        count, source = count + source.skip_batches, source.batch_sampler
    return count


def stride(loader: Any) -> int:
    """How many batches of the underlying `DataLoader` are read for one that is yielded."""
    is_dealt = isinstance(loader, DataLoaderDispatcher) and not (loader.split_batches or loader.submesh_tp)
    return int(PartialState().num_processes) if is_dealt else 1


def width(loader: Any) -> int:
    """The samples in one step of all ranks. A batch of unknown size counts as one."""
    source = _source(loader)
    size = int(getattr(source, "batch_size", None) or 1)
    if isinstance(source, BatchSamplerShard):
        return size if source.split_batches else size * int(source.num_processes)
    if isinstance(loader.dataset, IterableDataset) and not isinstance(loader, DataLoaderDispatcher):
        return size * int(PartialState().num_processes)
    return size * stride(loader)


def retrace(loader: Any, position: Mapping[str, Any] | None) -> bytes | None:
    """All indices of the pass in which a `Resumable` had `position`. `None` if they cannot be known."""
    sampler = sampler_of(loader)
    if type(_unsharded(loader)) is not BatchSampler or not isinstance(sampler, _RETRACEABLE):
        return None
    # A rank that is sent its batches has no position, and needs only the number of indices.
    opening = first_states(position["draws"]) if position else {}
    # Accelerate gives a sampler a generator of its own on several ranks, and none on one.
    generator = None
    if own := [state for name, state in opening.items() if name.startswith("sampler")]:
        generator = torch.Generator()
        set_state(generator, own[0])
    attributes, shared = dict(vars(sampler)), GeneratorSet(global_generators())
    with shared.preserved():
        shared.write(opening)
        vars(sampler)["generator"] = generator
        try:
            return array("q", sampler).tobytes()
        finally:
            sampler.__dict__ = attributes


def over(loader: Any, indices: bytes) -> DataLoader[Any]:
    """A `DataLoader` like the one underneath `loader`, which gives this rank its share of `indices`."""
    source, unsharded = _source(loader), _unsharded(loader)
    batches = BatchSampler(array("q", indices), unsharded.batch_size, unsharded.drop_last)
    if source is not unsharded:
        batches = BatchSamplerShard(
            batches, source.num_processes, source.process_index, source.split_batches, source.even_batches
        )
    settings = {name: getattr(loader, name) for name in _SETTINGS}
    if source is loader.sampler:
        return DataLoader(loader.dataset, sampler=batches, batch_size=loader.batch_size, **settings)
    return DataLoader(loader.dataset, batch_sampler=batches, **settings)
