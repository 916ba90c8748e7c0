"""The indices of a pass: what torch's samplers are known to do, and how to enter a pass midway."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

_UNSPLIT = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


@dataclass(frozen=True)
class IndexOrder:
    """A loader's source of indices."""

    source: Iterable[Any]
    """Yields the indices of one batch at a time, or single indices if not `batched`."""
    batched: bool

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "IndexOrder":
        if loader.batch_sampler is None:
            return cls(loader.sampler, batched=False)
        return cls(loader.batch_sampler, batched=True)

    @property
    def sampler(self) -> Any:
        """What decides the order: the sampler, if batches merely cut it up, else the batch sampler."""
        return self.source.sampler if isinstance(self.source, BatchSampler) and self._cuts else self.source

    @property
    def _cuts(self) -> bool:
        origin = type(self.source).__iter__.__module__
        return self.batched and origin in (BatchSampler.__module__, "torchdata.stateful_dataloader.sampler")

    @property
    def replicas(self) -> int | None:
        """The number of ranks, if the sampler deals one order to them in turn."""
        sampler = self.sampler
        if not isinstance(sampler, DistributedSampler):
            return None
        dealt_once = abs(sampler.total_size - len(sampler.dataset)) < sampler.num_replicas  # type: ignore[arg-type]
        return sampler.num_replicas if dealt_once else None

    @property
    def unsplit(self) -> bool:
        """Whether it is known that each rank walks through the data on its own."""
        return type(self.sampler) in _UNSPLIT

    @property
    def draws_late(self) -> bool:
        """Whether random numbers drawn after the first batch may decide later ones."""
        sampler = self.sampler
        if type(sampler) is RandomSampler and sampler.generator is not None:
            return sampler.replacement or sampler.num_samples > len(sampler.data_source)
        return type(sampler) not in (*_UNSPLIT, DistributedSampler)

    def after(self, offset: int) -> Iterator[Any]:
        """The pass without its first `offset` samples, which are counted over all replicas."""
        if not offset:
            return iter(self.source)
        if self.batched and self.sampler is self.source:
            return _batches_after(self.source, offset)
        rest = _share_after(self.sampler, offset) if self.replicas else islice(self.sampler, offset, None)
        if not self.batched:
            return rest
        cutter: Any = self.source
        return iter(BatchSampler(rest, cutter.batch_size, cutter.drop_last))


def _batches_after(batches: Iterable[Any], offset: int) -> Iterator[Any]:
    for batch in batches:
        if offset < len(batch):
            yield batch[offset:]
        offset = max(0, offset - len(batch))


def _share_after(sampler: Any, offset: int) -> Iterator[int]:
    """Deal out what is left as the sampler would: ranks with unequal shares would hang each other."""
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank, whole.drop_last = 1, 0, False
    whole.num_samples = whole.total_size = len(sampler.dataset)
    order = list(whole)
    rest, ranks = order[offset:], sampler.num_replicas
    if sampler.drop_last:
        del rest[len(rest) - len(rest) % ranks :]
    else:
        rest += islice(cycle(order), -len(rest) % ranks)
    return iter(rest[sampler.rank :: ranks])
