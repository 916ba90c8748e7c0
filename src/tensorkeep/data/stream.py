"""One copy of an iterable dataset, read in batches: in a worker, or in the training process."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tensorkeep.data.belongings import Attributes, has_state, load_own_state, own_state
from tensorkeep.devices.generators import GeneratorSet


@dataclass
class Stream:
    """Cuts an iterable into batches, as torch does."""

    dataset: Any
    attributes: Attributes
    collate: Callable[[Any], Any]
    batch_size: int | None = None
    drop_last: bool = False

    def open(self, skip: int = 0, bookmark: Mapping[str, Any] | None = None) -> "Stream":
        """Start at a `bookmark`, or else after `skip` samples."""
        if bookmark:
            load_own_state(self.dataset, bookmark["dataset"])
        self._items: Iterator[Any] = iter(self.dataset)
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

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        wanted = self.batch_size or 1
        samples = list(islice(self._items, wanted))
        self._ended = len(samples) < wanted
        if not samples or (self._ended and self.drop_last):
            raise StopIteration
        return self.collate(samples if self.batch_size else samples[0])


class StreamJob:
    """A worker's stream. Without bookmarks its state is that at the start of the pass, to replay from."""

    def __init__(self, stream: Stream) -> None:
        self.dataset = stream.dataset
        self.collate = stream.collate
        self._stream = stream
        self._is_open = False

    def restore(self, state: Mapping[str, Any], generators: GeneratorSet) -> None:
        load_own_state(self.dataset, state.get("dataset"))
        if "attributes" in state:
            self._stream.attributes.restore(state["attributes"])
        generators.write(state)
        if state.get("bookmark"):
            with generators.preserved():
                self._stream.open(bookmark=state["bookmark"])
            self._is_open = True

    def run(self, order: tuple[int, int]) -> tuple[Any, int | None]:
        """The next batch. A stream that is not open yet first passes the samples and batches given."""
        if not self._is_open:
            samples, batches = order
            next(islice(self._stream.open(samples), batches, batches), None)
            self._is_open = True
        for batch in self._stream:
            return batch, 1
        return None, None

    def report(self) -> dict[str, Any] | None:
        return {"bookmark": self._stream.bookmark()} if self._is_open and self._stream.has_bookmarks else None

    def take_stock(self) -> dict[str, Any]:
        self._is_open = False
        return {
            "bookmark": None,
            "dataset": own_state(self.dataset),
            "attributes": self._stream.attributes.snapshot(),
        }
