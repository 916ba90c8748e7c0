"""How a loader cuts up a pass, and what follows when that differs from the checkpoint's."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from tensorkeep.errors import MismatchError


@dataclass(frozen=True)
class LoaderSettings:
    """What decides the batches of a pass. Stored under the key `layout`, with these field names."""

    kind: str
    length: int | None
    sampler: str | None
    batch_size: int | None
    drop_last: bool
    workers: int
    persistent: bool
    in_order: bool
    ranks: int
    rank: int
    replicas: int | None
    """Among how many a `DistributedSampler` deals the samples, if one does."""

    def resized_from(self, saved: "LoaderSettings") -> bool:
        """Whether the position is not this rank's own, but one that stands for all."""
        return (self.ranks, self.rank, self.replicas) != (saved.ranks, saved.rank, saved.replicas)

    def check(self, saved: "LoaderSettings") -> None:
        """Refuse a position that means nothing to this loader."""
        if self.kind != saved.kind:
            raise MismatchError(f"the position was saved for {saved.kind}, and this is {self.kind}")
        if None not in (self.length, saved.length) and self.length != saved.length:
            raise MismatchError(
                f"the position was saved for a dataset of {saved.length} samples, and this one has {self.length}"
            )

    def differences(self, saved: "LoaderSettings") -> list[str]:
        """Why the batches will not be those of the run that was saved."""
        settings = {
            "the number of ranks": (saved.ranks, self.ranks),
            "the sampler's num_replicas": (saved.replicas, self.replicas),
            "the sampler": (saved.sampler, self.sampler),
            "batch_size": (saved.batch_size, self.batch_size),
            "drop_last": (saved.drop_last, self.drop_last),
            "num_workers": (saved.workers, self.workers),
            "persistent_workers": (saved.persistent, self.persistent),
        }
        found = [f"{name} was {was} and is {now}" for name, (was, now) in settings.items() if was != now]
        if self.ranks == saved.ranks and self.rank != saved.rank:
            found.append(f"only the position of rank {saved.rank} was saved")
        if not (self.in_order and saved.in_order):
            found.append("with in_order=False, batches come in the order in which workers finish them")
        return found


def settings_of(
    loader: Any, kind: str, *, length: int | None, sampler: str | None = None, replicas: int | None = None
) -> LoaderSettings:
    batch_sampler = getattr(loader, "batch_sampler", None)
    batcher = loader if batch_sampler is None else batch_sampler
    batch_size = getattr(batcher, "batch_size", None)
    workers = getattr(loader, "num_workers", 0)
    grouped = dist.is_available() and dist.is_initialized()
    return LoaderSettings(
        kind=kind,
        length=length,
        sampler=sampler,
        batch_size=batch_size if isinstance(batch_size, int) else None,
        drop_last=bool(getattr(batcher, "drop_last", False)),
        workers=workers,
        persistent=getattr(loader, "persistent_workers", False),
        in_order=not workers or getattr(loader, "in_order", True),
        ranks=dist.get_world_size() if grouped else 1,
        rank=dist.get_rank() if grouped else 0,
        replicas=replicas,
    )


def length_of(dataset: object) -> int | None:
    # Wrappers define `__len__` whether or not what they wrap has one.
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):
        return None
