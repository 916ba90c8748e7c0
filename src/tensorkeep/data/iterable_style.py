"""Iterable data: a resume goes to its own bookmark if it keeps one, and else reads the pass again."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from inspect import isgeneratorfunction
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from tensorkeep.compat import loaders
from tensorkeep.data.attributes import Attributes
from tensorkeep.data.batcher import Batcher, Findings, IterableFetcher
from tensorkeep.data.generator_search import WatchedGenerators, find_generators
from tensorkeep.data.lifetime import protecting_workers
from tensorkeep.data.replay import MOST_NOTES, ReplayableIterator, only_opening, opening_of
from tensorkeep.data.settings import LoaderSettings, length_of, settings_of
from tensorkeep.data.style import OpenPass, pinned
from tensorkeep.data.workers import PoolState, WorkerPool, WorkerPools, draw_seed, fresh_pool_state, unchanged
from tensorkeep.devices.generators import Generator, global_generators
from tensorkeep.runtime.log import logger, warn

_TRY_REPLAY = "(save and restore with replay=True in tk.resumable to read the pass again instead)"


@dataclass
class _IterableProgress:
    """What was consumed of each copy of the dataset: so many samples, and then so many batches."""

    offsets: list[int]
    batches: list[int]
    turn: int = 0


class IterableStyle:
    """The passes over a `DataLoader`'s iterable dataset; or, if `opaque`, over a loader of any make.

    Only the iterating thread uses it.
    """

    def __init__(self, loader: Any, *, opaque: bool, replay: bool) -> None:
        self.replay = replay
        self._loader = loader
        self._opaque = opaque
        data = getattr(loader, "dataset", None)
        self._length = length_of(loader if data is None else data)
        if opaque:
            self.attributes = Attributes(loader, ignoring=None if isinstance(data, IterableDataset) else data)
            self._batcher = Batcher(loader, self.attributes, unchanged, replay=replay)
        else:
            self.attributes = Attributes(data)
            self._batcher = Batcher(
                data, self.attributes, loader.collate_fn, loader.batch_size, loader.drop_last, replay
            )
        self.pools = WorkerPools(loader, partial(IterableFetcher, self._batcher))

    def settings(self) -> LoaderSettings:
        kind = f"a {type(self._loader).__name__}" if self._opaque else "iterable data"
        settings = settings_of(self._loader, kind, length=self._length)
        if self._opaque:
            return settings
        # With many ranks, the length of an iterable dataset is often that of one rank's share.
        return replace(settings, in_order=True, length=self._length if settings.ranks == 1 else None)

    def roots(self) -> dict[str, object]:
        return {"dataset": self._batcher.dataset, "collate": self._batcher.collate}

    def generators(self) -> dict[str, Generator]:
        generator = getattr(self._loader, "generator", None)
        return find_generators({"generator": generator} | self.roots())

    def local_dataset(self) -> object:
        return self._batcher.dataset if self._is_local() and self._batcher.uses_state else None

    def _is_local(self) -> bool:
        return self._opaque or not self._loader.num_workers

    def shares_order(self) -> bool:
        return False

    def begin(self) -> OpenPass:
        attributes = self.attributes.snapshot()
        if not self._is_local():
            pool = self.pools.reuse() or self.pools.start()
            count = len(pool.state.states)
            return _worker_pass(pool, _IterableProgress([0] * count, [0] * count), attributes)
        if not self._opaque:
            draw_seed(self._loader)
        return self._local_pass(_IterableProgress([0], [0]), attributes, None)

    def resume(self, position: Mapping[str, Any], attributes: Mapping[str, Any] | None) -> OpenPass:
        saved = position["progress"]
        progress = _IterableProgress(list(saved["offsets"]), list(saved["batches"]), saved["turn"])
        self.attributes.restore(position["attributes"])
        if position["workers"]:
            # The dataset splits itself by the number of workers, so this pass keeps the number it had.
            opened = _worker_pass(self.pools.start(PoolState.of(position["workers"])), progress, position["attributes"])
        else:
            opened = self._local_pass(progress, position["attributes"], position)
        if attributes and not position["bookmark"]:
            self.attributes.carry(position["attributes"], attributes, only_untouched=True)
        return opened

    def inexact_reasons(self, position: Mapping[str, Any], saved: LoaderSettings) -> list[str]:
        now = self.settings()
        if now.resized_from(saved):
            return ["iterable data splits itself among ranks, so this pass may repeat or miss samples"]
        is_marked = position["bookmark"] and self._batcher.can_use(position["bookmark"])
        if self._opaque and now.differences(saved) and not is_marked:
            return ["its batches can only be counted, so this pass may repeat or miss samples"]
        inner = [part for part in self.attributes.holders if isinstance(part, DataLoader) and part.persistent_workers]
        if inner or (self._opaque and now.workers and now.persistent):
            return [f"the generators in the persistent workers of {now.kind} are out of reach"]
        if self._opaque and now.workers and is_marked:
            return [f"the generators in the workers of {now.kind} are out of reach {_TRY_REPLAY}"]
        starts_late = isinstance(self._loader, DataLoader) and isgeneratorfunction(self._loader.__iter__)
        if starts_late and is_marked:
            return [f"{now.kind} draws a new seed when it goes on from its own state {_TRY_REPLAY}"]
        return []

    def adapt(self, position: Mapping[str, Any], saved: LoaderSettings) -> dict[str, Any]:
        now, adapted = self.settings(), dict(position)
        resized = now.resized_from(saved)
        if resized or (now.batch_size != saved.batch_size and not self._opaque):
            progress = position["progress"]
            size = 1 if self._opaque else saved.batch_size or 1
            offsets = [
                (offset + batches * size) * saved.ranks // now.ranks
                for offset, batches in zip(progress["offsets"], progress["batches"], strict=True)
            ]
            adapted["progress"] = asdict(_IterableProgress(offsets, [0] * len(offsets), progress["turn"]))
            adapted["draws"] = position["draws"] and opening_of(position["draws"], calls=1)
        if resized:
            adapted["bookmark"] = adapted["check"] = None
            workers = position["workers"]
            adapted["workers"] = workers and fresh_pool_state(len(workers["states"]), position, now.rank)
        return adapted

    def _local_pass(self, progress: _IterableProgress, attributes: Any, saved: Mapping[str, Any] | None) -> OpenPass:
        """A pass that this process reads."""
        batcher, began = replace(self._batcher), time.monotonic()
        generators = WatchedGenerators(global_generators() | self.generators())
        bookmark, size = saved and saved["bookmark"], batcher.batch_size or 1
        if bookmark and not batcher.can_use(bookmark):
            progress.offsets[0], progress.batches[0] = progress.offsets[0] + progress.batches[0] * size, 0
        assignments = _Assignments(self.attributes, saved.get("assignments", ()) if saved else ())
        start = partial(batcher.open, progress.offsets[0], bookmark or None, saved and saved.get("check"))
        draws = ReplayableIterator(start, generators, draws_late=True)
        starting = partial(protecting_workers, self._loader) if self._opaque else nullcontext
        with starting():
            if saved:
                draws.replay(saved["draws"], used=saved["draws"]["calls"], before=assignments.repeat)
                batcher.findings.samples_read += 0 if bookmark else progress.batches[0] * size
                assignments.repeat(None)
                _tell(batcher.findings, began)
            else:
                draws.begin()
        assignments.mark()

        def position() -> dict[str, Any]:
            # Until its first sample, a dataset's state may still be that of the pass before.
            marked = batcher.has_bookmarks and (bookmark or progress.batches[0])
            assignments.note(draws.calls)
            with generators.preserved():
                return {
                    "progress": asdict(progress),
                    "attributes": attributes,
                    "assignments": list(assignments.notes),
                    "draws": only_opening(draws.state()) if marked else draws.state(),
                    "check": batcher.check,
                    "bookmark": batcher.bookmark() if marked else None,
                    "workers": None,
                }

        reader = _LocalBatches(batcher, draws, assignments, progress, starting)
        return OpenPass(reader if self._opaque else pinned(reader, self._loader), position)


class _Assignments:
    """What the script has assigned to the dataset's attributes between batches, as `(call, path, value)`."""

    def __init__(self, attributes: Attributes, notes: Iterable[tuple[int, str, Any]]) -> None:
        self._attributes = attributes
        self.notes = deque(notes, maxlen=MOST_NOTES)
        self._to_repeat = deque(self.notes)
        self._bindings: list[dict[str, Any]] | None = None

    def mark(self) -> None:
        self._bindings = self._attributes.bindings()

    def note(self, call: int) -> None:
        """Take down what was assigned since the last `mark`."""
        if self._bindings and (assigned := self._attributes.assigned_since(self._bindings)):
            self.notes.extend((call, path, value) for path, value in assigned)
            self.mark()

    def unmark(self) -> None:
        self._bindings = None

    def repeat(self, call: int | None) -> None:
        """Make the assignments that came before `call`, or all."""
        while self._to_repeat and (call is None or self._to_repeat[0][0] <= call):
            self._attributes.set(*self._to_repeat.popleft()[1:])


@dataclass
class _LocalBatches(Iterator[Any]):
    """Counts the batches that the iterating thread reads in this process."""

    batcher: Batcher
    draws: ReplayableIterator
    assignments: _Assignments
    progress: _IterableProgress
    starting: Callable[[], AbstractContextManager[None]] | None
    """Surrounds the first batch: an `__iter__` that yields does its setting up only then."""

    def __next__(self) -> Any:
        if self.starting:
            starting, self.starting = self.starting, None
            with starting():
                return next(self)
        self.assignments.note(self.draws.calls)
        self.assignments.unmark()
        batch = next(self.batcher if self.batcher.has_bookmarks else self.draws)
        self.progress.batches[0] += 1
        self.assignments.mark()
        return batch


def _tell(findings: Findings, began: float) -> None:
    if findings.samples_read:
        seconds = time.monotonic() - began
        logger.info("Read %d samples again to find the place in the data, in %.1f s", findings.samples_read, seconds)
    if findings.differs:
        warn(
            "Reading the pass again may have given other samples than in the saved run, so the rest of it may repeat "
            "or miss some. Give every shuffle in the dataset a seed, and save and restore with replay=True in "
            "tk.resumable if its own state is at fault."
        )


@dataclass
class _WorkerBatches(Iterator[Any]):
    """Counts the batches that the iterating thread takes from each worker, until all workers have run out."""

    pool: WorkerPool
    progress: _IterableProgress
    ended: set[int] = field(default_factory=set)
    began: float = field(default_factory=time.monotonic)

    def __next__(self) -> Any:
        progress = self.progress
        while len(self.ended) < len(progress.batches):
            worker, batch, size = next(self.pool)
            while self.pool.findings:
                _tell(self.pool.findings.pop(), self.began)
            progress.turn = (worker + 1) % len(progress.batches)
            if size is None:
                self.ended.add(worker)
                continue
            progress.batches[worker] += size
            return loaders.raise_if_error(batch)
        self.pool.end_pass()
        raise StopIteration


def _worker_pass(pool: WorkerPool, progress: _IterableProgress, attributes: Any) -> OpenPass:
    pool_state = pool.state
    tasks = list(enumerate(zip(progress.offsets, progress.batches, strict=True)))
    pool.begin(cycle(tasks[progress.turn :] + tasks[: progress.turn]), turn=progress.turn)

    def position() -> dict[str, Any]:
        return {
            "progress": asdict(progress),
            "attributes": attributes,
            "draws": None,
            "bookmark": None,
            "workers": pool_state.as_dict(),
        }

    return OpenPass(_WorkerBatches(pool, progress), position)
