"""Iterable data: a resume goes to its own bookmark if it keeps one, and else reads the pass again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from inspect import isgeneratorfunction
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from tensorkeep.compat import loaders
from tensorkeep.data.attributes import Attributes
from tensorkeep.data.batcher import Batcher, IterableFetcher
from tensorkeep.data.generator_search import find_generators
from tensorkeep.data.lifetime import protecting_workers
from tensorkeep.data.replay import ReplayableIterator, opening_of
from tensorkeep.data.settings import LoaderSettings, length_of, settings_of
from tensorkeep.data.style import OpenPass, pinned
from tensorkeep.data.workers import PoolState, WorkerPool, WorkerPools, draw_seed, fresh_pool_state, unchanged
from tensorkeep.devices.generators import Generator, GeneratorSet, global_generators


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

    def __init__(self, loader: Any, *, opaque: bool) -> None:
        self._loader = loader
        self._opaque = opaque
        data = getattr(loader, "dataset", None)
        self._length = length_of(loader if data is None else data)
        if opaque:
            self.attributes = Attributes(loader, ignoring=None if isinstance(data, IterableDataset) else data)
            self._batcher = Batcher(loader, self.attributes, unchanged)
        else:
            self.attributes = Attributes(data)
            self._batcher = Batcher(data, self.attributes, loader.collate_fn, loader.batch_size, loader.drop_last)
        self.pools = WorkerPools(loader, partial(IterableFetcher, self._batcher))

    def settings(self) -> LoaderSettings:
        kind = f"a {type(self._loader).__name__}" if self._opaque else "iterable data"
        settings = settings_of(self._loader, kind, length=self._length)
        if self._opaque:
            return settings
        # With many ranks, the length of an iterable dataset is often that of one rank's share.
        return replace(settings, in_order=True, length=self._length if settings.ranks == 1 else None)

    def generators(self) -> dict[str, Generator]:
        generator = getattr(self._loader, "generator", None)
        batcher = self._batcher
        return find_generators({"generator": generator, "dataset": batcher.dataset, "collate": batcher.collate})

    def local_dataset(self) -> object:
        return self._batcher.dataset if self._opaque or not self._loader.num_workers else None

    def shares_order(self) -> bool:
        return False

    def begin(self) -> OpenPass:
        attributes = self.attributes.snapshot()
        if self.local_dataset() is None:
            pool = self.pools.reuse() or self.pools.start()
            count = len(pool.state.states)
            return _worker_pass(pool, _IterableProgress([0] * count, [0] * count), attributes)
        if not self._opaque:
            draw_seed(self._loader)
        return self._local_pass(_IterableProgress([0], [0]), attributes, None)

    def resume(self, position: Mapping[str, Any]) -> OpenPass:
        saved = position["progress"]
        progress = _IterableProgress(list(saved["offsets"]), list(saved["batches"]), saved["turn"])
        self.attributes.restore(position["attributes"])
        if position["workers"]:
            # The dataset splits itself by the number of workers, so this pass keeps the number it had.
            return _worker_pass(self.pools.start(PoolState.of(position["workers"])), progress, position["attributes"])
        return self._local_pass(progress, position["attributes"], position)

    def inexact_reasons(self, position: Mapping[str, Any], saved: LoaderSettings) -> list[str]:
        now = self.settings()
        if now.resized_from(saved):
            return ["iterable data splits itself among ranks, so this pass may repeat or miss samples"]
        if self._opaque and now.differences(saved) and not position["bookmark"]:
            return ["its batches can only be counted, so this pass may repeat or miss samples"]
        if self._opaque and now.workers and (now.persistent or position["bookmark"]):
            return [f"the generators in the workers of {now.kind} are out of reach"]
        starts_late = isinstance(self._loader, DataLoader) and isgeneratorfunction(self._loader.__iter__)
        if starts_late and position["bookmark"]:
            return [f"{now.kind} draws a new seed when it goes on from its own state"]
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
            adapted["bookmark"] = None
            workers = position["workers"]
            adapted["workers"] = workers and fresh_pool_state(len(workers["states"]), position, now.rank)
        return adapted

    def _local_pass(self, progress: _IterableProgress, attributes: Any, saved: Mapping[str, Any] | None) -> OpenPass:
        """A pass that this process reads."""
        batcher = replace(self._batcher)
        generators = GeneratorSet(global_generators() | self.generators())
        bookmark = saved["bookmark"] if saved else None

        draws = ReplayableIterator(partial(batcher.open, progress.offsets[0], bookmark), generators, draws_late=True)
        starting = partial(protecting_workers, self._loader) if self._opaque else nullcontext
        with starting():
            if saved:
                draws.replay(saved["draws"], used=saved["draws"]["calls"])
            else:
                draws.begin()
        reader = _LocalBatches(batcher if batcher.has_bookmarks else draws, progress, starting)

        def position() -> dict[str, Any]:
            # Until its first sample, a dataset's state may still be that of the pass before.
            marked = batcher.has_bookmarks and (bookmark or progress.batches[0])
            with generators.preserved():
                return {
                    "progress": asdict(progress),
                    "attributes": attributes,
                    "draws": draws.state(),
                    "bookmark": batcher.bookmark() if marked else None,
                    "workers": None,
                }

        return OpenPass(reader if self._opaque else pinned(reader, self._loader), position)


@dataclass
class _LocalBatches(Iterator[Any]):
    """Counts the batches that the iterating thread reads in this process."""

    batches: Iterator[Any]
    progress: _IterableProgress
    starting: Callable[[], AbstractContextManager[None]] | None
    """Surrounds the first batch: an `__iter__` that yields does its setting up only then."""

    def __next__(self) -> Any:
        if self.starting:
            starting, self.starting = self.starting, None
            with starting():
                return next(self)
        batch = next(self.batches)
        self.progress.batches[0] += 1
        return batch


@dataclass
class _WorkerBatches(Iterator[Any]):
    """Counts the batches that the iterating thread takes from each worker, until all workers have run out."""

    pool: WorkerPool
    progress: _IterableProgress
    ended: set[int] = field(default_factory=set)

    def __next__(self) -> Any:
        progress = self.progress
        while len(self.ended) < len(progress.batches):
            worker, batch, size = next(self.pool)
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
