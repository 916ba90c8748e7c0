"""What a resumable loader needs from each kind of data."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from tensorkeep.data.belongings import Attributes
from tensorkeep.data.layout import Layout
from tensorkeep.data.workers import Crews, unchanged
from tensorkeep.devices.generators import Generator


class Pass(NamedTuple):
    batches: Iterator[Any]
    position: Callable[[], dict[str, Any]]
    """Must not refer to `batches`: workers end when a loop drops those, and the position stays."""


class Source(Protocol):
    """A kind of data. Every position has the keys `attributes`, `draws` and `workers`."""

    attributes: Attributes
    crews: Crews

    def layout(self) -> Layout: ...

    def generators(self) -> dict[str, Generator]:
        """Those that the loader and its parts own."""

    def dataset_in_use(self) -> object:
        """The dataset if this process reads it, else None."""

    def begin(self) -> Pass:
        """A new pass, which draws from every generator just as the bare loader would."""

    def resume(self, position: Mapping[str, Any]) -> Pass:
        """The rest of a pass. Leaves every generator as it is."""

    def doubts(self, position: Mapping[str, Any], saved: Layout) -> list[str]:
        """Why the rest of this pass may differ, beyond a difference in layout."""

    def adapt(self, position: Mapping[str, Any], saved: Layout) -> dict[str, Any]:
        """The position in terms of this loader's layout."""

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
