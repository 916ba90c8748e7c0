"""The loaders of a `Trainer`: a position for each that it trains on, and the generators of the others."""

from collections.abc import Iterator
from typing import Any

from tensorkeep.data import Resumable, cursor_of, resumable
from tensorkeep.data.attributes import has_state
from tensorkeep.data.generator_search import HeldGenerators
from tensorkeep.errors import MismatchError

_PARTS = ("generator", "sampler", "batch_sampler", "dataset", "collate_fn")


class Feed:
    """What Lightning reads in place of `loader`. It has no `state_dict`, which Lightning would ask on one rank."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.source = loader, resumable(loader)
        self.is_held = False
        """Lightning starts its loaders before the fit has its place again. Until then, this one is empty."""
        cursor_of(self.source).after_break = "continue"

    def __iter__(self) -> Iterator[Any]:
        return iter(() if self.is_held else self.source)

    def __len__(self) -> int:
        return len(self.source)

    def __getattr__(self, name: str) -> Any:
        if name not in ("sampler", "batch_sampler", "dataset"):
            raise AttributeError(name)
        return getattr(self.loader, name)


def can_feed(loader: Any) -> bool:
    """Lightning itself stores and loads the state of other loaders that have one."""
    return isinstance(loader, Resumable) or not (has_state(loader) or isinstance(loader, Iterator))


def load(feeds: list[Feed], positions: list[Any]) -> list[str]:
    """Returns why the batches will differ. Loaders that have changed too much start afresh."""
    if len(feeds) != len(positions):
        return ["the training loaders are others, and start afresh"]
    try:
        reasons = [feed.source.review(position) for feed, position in zip(feeds, positions, strict=True)]
    except MismatchError as error:
        return [f"the training loaders start afresh, since {error}"]
    for feed, position in zip(feeds, positions, strict=True):
        feed.source.load_state_dict(position)
    return [reason for reason in reasons if reason]


def generators_of(loaders: list[Any]) -> HeldGenerators:
    return HeldGenerators(
        {f"{part} {number}": getattr(loader, part, None) for number, loader in enumerate(loaders) for part in _PARTS}
    )
