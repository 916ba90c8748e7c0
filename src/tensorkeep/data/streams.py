"""The rows of one of Hugging Face's streams, with a place that is checked before it is trusted.

The whole pass is read again if that check fails, if a `map` draws random numbers for rows that then wait in a shuffle,
or if the installed `datasets` shuffles otherwise than 5.2. The last is tried on a small stream, once in each process.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import xxhash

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

    Its bookmark is the stream's state before the last batch, what that batch drew from, and a fingerprint of it. A
    resume reads that batch again, and so finds out if the stream's state is wrong.
    """

    _taken: int
    _drew: bool
    _first_draws: dict[str, Any]
    _last: dict[str, Any]

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._generators = WatchedGenerators(global_generators() | find_generators({"dataset": dataset}))
        self._reads_ahead = streams.reads_ahead(dataset)
        self._open()

    @property
    def has_bookmarks(self) -> bool:
        """Not if the first batch drew random numbers for rows that wait: no state gives those draws back."""
        return self._taken > 0 and not (self._reads_ahead and self._first_draws)

    def take(self, count: int) -> list[Any]:
        state = self._stream.state_dict() if self._taken else None
        rows, outcome = self._read(count)
        self._last = {"state": state, "count": count, "start": self._taken, "outcome": outcome}
        self._drew = self._drew or bool(outcome["draws"])
        if not self._taken:
            self._first_draws = outcome["draws"]
        self._taken += len(rows)
        return rows

    def _read(self, count: int) -> tuple[list[Any], dict[str, Any]]:
        """The rows, and all by which to know them again. `draws` has the states from which they were drawn."""
        before = self._generators.read()
        rows = list(islice(self._rows, count))
        after = {name: state for name, state in self._generators.read().items() if state != before[name]}
        return rows, {
            "rows": (len(rows), fingerprint(rows)),
            "draws": {name: before[name] for name in after},
            "after": {name: xxhash.xxh32_intdigest(repr(state).encode()) for name, state in after.items()},
        }

    def bookmark(self) -> dict[str, Any]:
        return {"taken": self._taken, "last": self._last, "drew": self._drew, "first_draws": self._first_draws}

    def go_to(self, bookmark: Mapping[str, Any]) -> tuple[int, bool]:
        """Returns the number of rows that were handed out again, and whether the last are those of the saved run."""
        last, is_same = bookmark["last"], False
        wanted = last["outcome"]
        again = wanted["rows"][0]
        # The stream's code raises all kinds of errors on a state that it gets wrong.
        with suppress(Exception), self._generators.preserved():
            self._open(last["state"])
            self._generators.write(wanted["draws"])
            # A generator function runs again up to the state, and what it draws on the way shows here.
            is_same = self._read(last["count"])[1] == wanted
        if not is_same:
            self._open()
            self._generators.write(bookmark["first_draws"])
            deque(islice(self._rows, last["start"]), maxlen=0)
            again, is_same = bookmark["taken"], self._read(last["count"])[1]["rows"] == wanted["rows"]
        self._taken, self._last = bookmark["taken"], last
        self._drew, self._first_draws = bookmark["drew"], bookmark["first_draws"]
        return again, is_same and not (self._drew and self._reads_ahead)

    def _open(self, state: Any = None) -> None:
        # A copy, since a state that is loaded into a stream stays there for every later pass.
        self._stream = streams.with_shuffles(self._dataset, exact_shuffle)
        if state is not None:
            self._stream.load_state_dict(state)
        self._rows: Iterator[Any] = iter(self._stream)
        self._taken, self._drew, self._first_draws, self._last = 0, False, {}, {}
