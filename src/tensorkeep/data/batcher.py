"""One copy of an iterable dataset, read in batches: in a worker, or in the training process."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from inspect import signature
from itertools import islice, repeat
from typing import Any

from tensorkeep.compat import streams
from tensorkeep.data.attributes import Attributes, has_state, load_own_state, own_state
from tensorkeep.data.fingerprints import fingerprint
from tensorkeep.data.streams import StreamRows, can_be_marked
from tensorkeep.devices.generators import GeneratorSet, global_generators

# The first batches get a fingerprint, and then one in so many.
_CHECK_EVERY = 16


@dataclass
class Findings:
    """What came out of finding a place again."""

    samples_read: int = 0
    differs: bool = False


def trusts_state(attributes: Attributes, dataset: Any) -> bool:
    """Whether the dataset's own state may be used. That of Hugging Face's streams drops their shuffle buffer."""
    if any(streams.is_stream(part) and (part is dataset or streams.is_shuffled(part)) for part in attributes.holders):
        return False
    try:
        # litdata's needs counts that only its own loader has.
        signature(getattr(dataset, "state_dict", lambda: None)).bind()
    except (TypeError, ValueError):
        return False
    return True


@dataclass
class Batcher(Iterator[Any]):
    """Cuts an iterable into batches, as torch does. It is empty until `open`. Only the iterating thread uses it."""

    dataset: Any
    attributes: Attributes
    collate: Callable[[Any], Any]
    batch_size: int | None = None
    drop_last: bool = False
    replay: bool = False
    findings: Findings = field(default_factory=Findings, init=False)
    check: tuple[int, int, int] | None = field(default=None, init=False)
    """Of a recent batch: the number of samples before it and in it, and its fingerprint."""
    _items: Iterator[Any] = field(default_factory=lambda: iter(()), init=False)
    _stream: StreamRows | None = field(default=None, init=False)
    _is_marked: bool = field(default=False, init=False)
    _ended: bool = field(default=False, init=False)
    _samples: int = field(default=0, init=False)
    _expected: tuple[int, int, int] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.uses_state = not self.replay and trusts_state(self.attributes, self.dataset)

    def can_use(self, bookmark: Mapping[str, Any]) -> bool:
        return not self.replay and can_be_marked(self.dataset) if "stream" in bookmark else self.uses_state

    def open(self, skip: int = 0, bookmark: Mapping[str, Any] | None = None, check: Any = None) -> "Batcher":
        """Start at a `bookmark`, or else after `skip` samples. The batch that `check` is of is compared with it."""
        self._ended, self._samples, self.check, self._expected = False, skip, check, check
        self._stream, self._is_marked, self.findings = None, False, Findings()
        if bookmark and not self.can_use(bookmark):
            shared = GeneratorSet(global_generators())
            before = shared.read()
            self.open(skip)
            # The saved run did not note these draws, since it counted on its bookmark.
            self.findings.differs = shared.read() != before
            return self
        if not self.replay and (bookmark or not skip) and can_be_marked(self.dataset):
            self._stream = StreamRows(self.dataset)
            if bookmark:
                self.findings.samples_read, is_same = self._stream.go_to(bookmark["stream"])
                self.findings.differs = not is_same
            return self
        if bookmark:
            load_own_state(self.dataset, bookmark["dataset"])
        with streams.not_restarting(self.dataset) if bookmark else nullcontext():
            self._items = iter(self.dataset)
        self._is_marked = self.uses_state and (has_state(self.dataset) or has_state(self._items))
        if bookmark:
            load_own_state(self._items, bookmark["iterator"])
            if bookmark["ended"]:
                # Nothing more is read, so the place just loaded would spill into the next pass.
                self.attributes.restore(bookmark["ended"])
            self._ended = bool(bookmark["ended"]) or streams.would_restart(self.dataset)
        else:
            deque(self._take(skip), maxlen=0)
            self.findings.samples_read = skip
        return self

    @property
    def has_bookmarks(self) -> bool:
        return self._stream.has_bookmarks if self._stream else self._is_marked

    def bookmark(self) -> dict[str, Any]:
        if self._stream:
            return {"stream": self._stream.bookmark()}
        # A dataset that ran out in filling the last batch may already describe its next pass.
        return {
            "dataset": own_state(self.dataset),
            "iterator": None if self._items is self.dataset else own_state(self._items),
            "ended": self.attributes.snapshot() if self._ended else None,
        }

    def _take(self, count: int) -> Iterator[Any]:
        # `islice` would call `iter`, on which a dataset that is its own iterator may start over.
        return map(next, repeat(self._items, count))

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        wanted = self.batch_size or 1
        samples = self._stream.take(wanted) if self._stream else list(self._take(wanted))
        self._ended = len(samples) < wanted
        if not samples or (self._ended and self.drop_last):
            raise StopIteration
        number = self._samples // wanted
        if (number < _CHECK_EVERY or not number % _CHECK_EVERY) and not self.has_bookmarks:
            self.check = (self._samples, len(samples), fingerprint(samples))
            if self._expected and self._expected[:2] == self.check[:2]:
                self.findings.differs |= self._expected != self.check
        self._samples += len(samples)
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
        self._restored: Mapping[str, Any] = {}
        self._generators = GeneratorSet({})
        self._findings: Findings | None = None

    def restore(self, state: Mapping[str, Any], generators: GeneratorSet) -> None:
        if self._batcher.uses_state:
            load_own_state(self.dataset, state.get("dataset"))
        if "attributes" in state:
            self._batcher.attributes.restore(state["attributes"])
        generators.write(state)
        self._restored, self._generators = state, generators

    def run(self, skip: tuple[int, int]) -> tuple[Any, int | None]:
        """The next batch. A batcher that is not open yet first passes the samples and batches given."""
        if not self._is_open:
            self._open(*skip)
        for batch in self._batcher:
            return batch, 1
        return None, None

    def _open(self, samples: int, batches: int) -> None:
        batcher, bookmark = self._batcher, self._restored.get("bookmark")
        size = batcher.batch_size or 1
        # With a bookmark came the generators of that moment.
        with self._generators.preserved() if bookmark else nullcontext():
            if bookmark:
                batcher.open(samples + batches * size, bookmark)
            else:
                deque(islice(batcher.open(samples, check=self._restored.get("check")), batches), maxlen=0)
                batcher.findings.samples_read += batches * size
        self._is_open, self._restored, self._findings = True, {}, batcher.findings

    def report(self) -> dict[str, Any] | None:
        return {"bookmark": self._batcher.bookmark()} if self._is_open and self._batcher.has_bookmarks else None

    def remarks(self) -> dict[str, Any]:
        findings, self._findings = self._findings, None
        return {"check": self._batcher.check} | ({"findings": findings} if findings else {})

    def end_pass(self) -> dict[str, Any]:
        self._is_open, self._restored = False, {}
        return {
            "bookmark": None,
            "check": None,
            "dataset": own_state(self.dataset) if self._batcher.uses_state else None,
            "attributes": self._batcher.attributes.snapshot(),
        }
