"""The rows of one of Hugging Face's streams, with a place that is checked before it is trusted."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from tensorkeep.compat import streams
from tensorkeep.data.fingerprints import fingerprint
from tensorkeep.data.generator_search import WatchedGenerators, find_generators
from tensorkeep.data.shuffle import exact_shuffle, matches_installed
from tensorkeep.devices.generators import global_generators


def can_be_marked(dataset: Any) -> bool:
    if not streams.is_stream(dataset) or streams.has_loaded_state(dataset):
        return False
    return not streams.is_shuffled(dataset) or matches_installed()


class StreamRows:
    """One pass over a stream, a batch's rows at a time. Only the iterating thread uses it.

    Its bookmark is the stream's state before the last batch, and a fingerprint of that batch. A resume reads that batch
    again, and so finds out if the stream's state is wrong.
    """

    _taken: int
    _drew: bool
    _drew_first: bool
    _last: tuple[Any, int, int] | None

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._generators = WatchedGenerators(global_generators() | find_generators({"dataset": dataset}))
        self._reads_ahead = streams.reads_ahead(dataset)
        self._open()

    @property
    def has_bookmarks(self) -> bool:
        """Not if the first batch drew random numbers for rows that wait: no state gives those draws back."""
        return self._taken > 0 and not (self._reads_ahead and self._drew_first)

    def take(self, count: int) -> list[Any]:
        state = self._stream.state_dict() if self._taken else None
        before = self._generators.read()
        rows = list(islice(self._rows, count))
        if self._generators.read() != before:
            self._drew, self._drew_first = True, self._drew_first or not self._taken
        if rows:
            self._last = state, len(rows), fingerprint(rows)
        self._taken += len(rows)
        return rows

    def bookmark(self) -> dict[str, Any]:
        return {"taken": self._taken, "last": self._last, "drew": self._drew}

    def go_to(self, bookmark: Mapping[str, Any]) -> tuple[int, bool]:
        """Returns the number of rows that were handed out again, and whether the last are those of the saved run."""
        state, count, wanted = bookmark["last"]
        is_same, again = False, count
        # The stream's code raises all kinds of errors on a state that it gets wrong.
        with suppress(Exception):
            self._open(state)
            rows = list(islice(self._rows, count))
            is_same = len(rows) == count and (bookmark["drew"] or fingerprint(rows) == wanted)
        if not is_same:
            self._open()
            again = bookmark["taken"]
            is_same = fingerprint(list(islice(self._rows, again - count, again))) == wanted
        self._taken, self._last, self._drew = bookmark["taken"], bookmark["last"], bookmark["drew"]
        return again, is_same and not (self._drew and self._reads_ahead)

    def _open(self, state: Any = None) -> None:
        # A copy, since a state that is loaded into a stream stays there for every later pass.
        self._stream = streams.with_shuffles(self._dataset, exact_shuffle)
        if state is not None:
            self._stream.load_state_dict(state)
        self._rows: Iterator[Any] = iter(self._stream)
        self._taken, self._drew, self._drew_first = 0, False, False
        self._last = None
