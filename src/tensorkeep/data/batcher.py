"""One copy of an iterable dataset, read in batches: in a worker, or in the training process."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tensorkeep.data.attributes import Attributes, has_state, load_own_state, own_state
from tensorkeep.devices.generators import GeneratorSet


@dataclass
class Batcher(Iterator[Any]):
    """Cuts an iterable into batches, as torch does. It is empty until `open`. Only the iterating thread uses it."""

    dataset: Any
    attributes: Attributes
    collate: Callable[[Any], Any]
    batch_size: int | None = None
    drop_last: bool = False
    _items: Iterator[Any] = field(default_factory=lambda: iter(()), init=False)
    _ended: bool = field(default=False, init=False)

    def open(self, skip: int = 0, bookmark: Mapping[str, Any] | None = None) -> "Batcher":
        """Start at a `bookmark`, or else after `skip` samples."""
        if bookmark:
            load_own_state(self.dataset, bookmark["dataset"])
        self._items = iter(self.dataset)
        self._ended = False
        if bookmark:
            load_own_state(self._items, bookmark["iterator"])
            if bookmark["ended"]:
                # Nothing more is read, so the place just loaded would spill into the next pass.
                self.attributes.restore(bookmark["ended"])
                self._ended = True
        else:
            next(islice(self._items, skip, skip), None)
        return self

    @property
    def has_bookmarks(self) -> bool:
        return has_state(self.dataset) or has_state(self._items)

    def bookmark(self) -> dict[str, Any]:
        # A dataset that ran out in filling the last batch may already describe its next pass.
        return {
            "dataset": own_state(self.dataset),
            "iterator": None if self._items is self.dataset else own_state(self._items),
            "ended": self.attributes.snapshot() if self._ended else None,
        }

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        wanted = self.batch_size or 1
        samples = list(islice(self._items, wanted))
        self._ended = len(samples) < wanted
        if not samples or (self._ended and self.drop_last):
            raise StopIteration
        return self.collate(samples if self.batch_size else samples[0])


class IterableFetcher:
    """The `Fetcher` of an iterable dataset, used by a worker's main thread.

    Without bookmarks, its state is that at the start of the pass, to replay from.
    """

    def __init__(self, batcher: Batcher) -> None:
        self.dataset = batcher.dataset
        self.collate = batcher.collate
        self._batcher = batcher
        self._is_open = False

    def restore(self, state: Mapping[str, Any], generators: GeneratorSet) -> None:
        load_own_state(self.dataset, state.get("dataset"))
        if "attributes" in state:
            self._batcher.attributes.restore(state["attributes"])
        generators.write(state)
        if state.get("bookmark"):
            with generators.preserved():
                self._batcher.open(bookmark=state["bookmark"])
            self._is_open = True

    def run(self, skip: tuple[int, int]) -> tuple[Any, int | None]:
        """The next batch. A batcher that is not open yet first passes the samples and batches given."""
        if not self._is_open:
            samples, batches = skip
            next(islice(self._batcher.open(samples), batches, batches), None)
            self._is_open = True
        for batch in self._batcher:
            return batch, 1
        return None, None

    def report(self) -> dict[str, Any] | None:
        return {"bookmark": self._batcher.bookmark()} if self._is_open and self._batcher.has_bookmarks else None

    def end_pass(self) -> dict[str, Any]:
        self._is_open = False
        return {
            "bookmark": None,
            "dataset": own_state(self.dataset),
            "attributes": self._batcher.attributes.snapshot(),
        }
