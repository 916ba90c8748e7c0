"""What a resumable loader needs from each style of dataset: map-style or iterable."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from tensorkeep.data.attributes import Attributes
from tensorkeep.data.settings import LoaderSettings
from tensorkeep.data.workers import WorkerPools, unchanged
from tensorkeep.devices.generators import Generator


class OpenPass(NamedTuple):
    """A pass that is under way: its remaining batches, and a function that tells how far it has come."""

    batches: Iterator[Any]
    position: Callable[[], dict[str, Any]]
    """Must not refer to `batches`: workers end when a loop drops those, and the position stays."""


class DatasetStyle(Protocol):
    """Starts and resumes passes. Every position has the keys `attributes`, `draws` and `workers`."""

    attributes: Attributes
    pools: WorkerPools
    replay: bool

    def settings(self) -> LoaderSettings: ...

    def roots(self) -> dict[str, object]:
        """The parts of the loader that may make generators."""

    def generators(self) -> dict[str, Generator]:
        """Those that the loader and its parts own."""

    def local_dataset(self) -> object:
        """The dataset if this process reads it and its own state counts, else None."""

    def begin(self) -> OpenPass:
        """A new pass, which draws from every generator just as the bare loader would."""

    def resume(self, position: Mapping[str, Any], attributes: Mapping[str, Any] | None) -> OpenPass:
        """The rest of a pass, with the `attributes` that it has by now. Leaves every generator as it is."""

    def inexact_reasons(self, position: Mapping[str, Any], saved: LoaderSettings) -> list[str]:
        """Why the rest of this pass may differ, beyond a difference in settings."""

    def adapt(self, position: Mapping[str, Any], saved: LoaderSettings) -> dict[str, Any]:
        """The position in terms of this loader's settings."""

    def shares_order(self) -> bool:
        """Whether ranks need equal samplers to split the data between them."""


def pinned(batches: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
    """Batches made in this process, pinned if the loader asks for that and torch can."""
    if not loader.pin_memory:
        return batches
    return iter(
        DataLoader(
            _Echo(),
            batch_size=None,
            sampler=batches,
            collate_fn=unchanged,
            pin_memory=True,
            generator=torch.Generator(),
        )
    )


class _Echo(Dataset[Any]):
    def __getitem__(self, batch: Any) -> Any:
        return batch
