"""Map-style data: a resume runs the sampler again, and loads no sample that it skips."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain, starmap
from operator import length_hint
from typing import Any

import xxhash
from torch.utils.data import DataLoader

from tensorkeep.compat import loaders
from tensorkeep.data.attributes import Attributes, has_state, load_own_state
from tensorkeep.data.generator_search import WatchedGenerators, find_generators
from tensorkeep.data.order import IndexOrder
from tensorkeep.data.replay import ReplayableIterator, opening_of
from tensorkeep.data.settings import LoaderSettings, length_of, settings_of
from tensorkeep.data.style import OpenPass, pinned
from tensorkeep.data.workers import PoolState, WorkerPool, WorkerPools, draw_seed, fresh_pool_state
from tensorkeep.devices.generators import Generator, GeneratorSet, global_generators
from tensorkeep.runtime.log import warn


@dataclass
class _MapProgress:
    """What was consumed. After a change of settings, batches are numbered anew from `offset`."""

    offset: int = 0
    batches: int = 0
    samples: int = 0
    early: dict[int, int] = field(default_factory=dict)
    """The sizes of the batches that overtook another, by number. They are not in the counts."""

    def consume(self, number: int, size: int) -> None:
        self.early[number] = size
        while self.batches in self.early:
            self.samples += self.early.pop(self.batches)
            self.batches += 1


class _MapFetcher:
    """Makes a batch from its indices, as torch does: on the iterating thread, or as a worker's `Fetcher`."""

    def __init__(self, loader: DataLoader[Any], batched: bool) -> None:
        self.dataset: Any = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self._batched = batched

    def batch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self.collate(dataset[indices])
        if several := getattr(dataset, "__getitems__", None):
            return self.collate(several(indices))
        return self.collate([dataset[index] for index in indices])

    def size(self, indices: Any) -> int:
        return length_hint(indices) if self._batched else 1

    def restore(self, state: Mapping[str, Any], generators: GeneratorSet) -> None:
        load_own_state(self.dataset, state.get("dataset"))
        generators.write(state)

    def run(self, indices: Any) -> tuple[Any, int]:
        # First, since the indices may be an iterator.
        size = self.size(indices)
        return self.batch(indices), size

    def report(self) -> dict[str, Any]:
        return {"dataset": self.dataset.state_dict()} if has_state(self.dataset) else {}

    end_pass = report

    def remarks(self) -> dict[str, Any]:
        return {}


class MapStyle:
    """The passes of `order` over the loader's dataset. Only the iterating thread uses it."""

    replay = False

    def __init__(self, loader: DataLoader[Any], order: IndexOrder) -> None:
        self._loader = loader
        self._order = order
        self.attributes = Attributes(order.source, ignoring=loader.dataset)
        self.pools = WorkerPools(loader, partial(_MapFetcher, loader, order.batched))

    def settings(self) -> LoaderSettings:
        return settings_of(
            self._loader,
            "map-style data",
            length=length_of(self._loader.dataset),
            sampler=type(self._order.sampler).__name__,
            replicas=self._order.replicas,
        )

    def roots(self) -> dict[str, object]:
        return {"dataset": self._loader.dataset, "sampler": self._order.sampler, "collate": self._loader.collate_fn}

    def generators(self) -> dict[str, Generator]:
        loader = self._loader
        found = find_generators({"sampler": self._order.sampler}, ignoring=[loader.dataset])
        others = {"generator": loader.generator, "dataset": loader.dataset, "collate": loader.collate_fn}
        return found | find_generators(others, ignoring=found.values())

    def local_dataset(self) -> object:
        return None if self._loader.num_workers else self._loader.dataset

    def shares_order(self) -> bool:
        return not self._order.unsplit

    def begin(self) -> OpenPass:
        pool = self.pools.reuse()
        if pool is None and self._loader.num_workers:
            # torch starts the sampler both before and after it starts workers, and samplers notice.
            iter(self._order.source)
            pool = self.pools.start()
        attributes = self.attributes.snapshot()
        draws = self._draws(offset=0)
        draws.begin()
        if pool is None:
            draw_seed(self._loader)
        return self._pass(draws, [], _MapProgress(), attributes, pool)

    def resume(self, position: Mapping[str, Any], attributes: Mapping[str, Any] | None) -> OpenPass:
        progress = _MapProgress(**position["progress"])
        progress.early = dict(progress.early)
        self.attributes.restore(position["attributes"])
        draws = self._draws(progress.offset)
        prefetched = draws.replay(position["draws"], used=progress.batches)
        if position["check"] not in (None, _digest(draws.last)):
            warn(
                f"{type(self._order.sampler).__name__} gave other indices than in the saved run, so the "
                "rest of this pass may repeat or miss samples. Its order should follow from its plain "
                "attributes and from generators that are global or that it holds."
            )
        if attributes:
            # A sampler whose batches are cut anew has come less far than it had, and keeps its own counts.
            self.attributes.carry(position["attributes"], attributes, only_untouched=position["check"] is None)
        pool = self.pools.start(PoolState.of(position["workers"])) if position["workers"] else None
        return self._pass(draws, prefetched, progress, position["attributes"], pool)

    def inexact_reasons(self, position: Mapping[str, Any], saved: LoaderSettings) -> list[str]:
        now = self.settings()
        if now.resized_from(saved) and not (now.replicas and saved.replicas):
            return ["without a DistributedSampler on both sides, this pass may repeat or miss samples"]
        if position["progress"]["early"] and _is_rebatched(now, saved):
            return [f"{len(position['progress']['early'])} batches that came out of turn are repeated"]
        return []

    def adapt(self, position: Mapping[str, Any], saved: LoaderSettings) -> dict[str, Any]:
        now, adapted = self.settings(), dict(position)
        resized = now.resized_from(saved)
        if _is_rebatched(now, saved):
            progress = position["progress"]
            offset = progress["offset"] + progress["samples"] * (saved.replicas or 1)
            if resized and not (now.replicas or saved.replicas or self._order.unsplit):
                offset = offset * saved.ranks // now.ranks
            adapted |= {
                "progress": asdict(_MapProgress(offset)),
                "draws": opening_of(position["draws"], calls=2),
                "check": None,
            }
        if resized or now.workers != saved.workers:
            # Ranks that share a replica's samples must also agree on their augmentation.
            replica = self._order.sampler.rank if now.replicas else now.rank
            adapted["workers"] = fresh_pool_state(now.workers, position, replica)
        return adapted

    def _draws(self, offset: int) -> ReplayableIterator:
        generators = WatchedGenerators(global_generators() | self.generators())
        return ReplayableIterator(partial(self._order.after, offset), generators, draws_late=self._order.draws_late)

    def _pass(
        self,
        draws: ReplayableIterator,
        prefetched: list[Any],
        progress: _MapProgress,
        attributes: Any,
        pool: WorkerPool | None,
    ) -> OpenPass:
        tasks: Iterator[tuple[int, Any]] = enumerate(chain(prefetched, draws), progress.batches)
        if early := set(progress.early):
            tasks = (task for task in tasks if task[0] not in early)
        pool_state = pool.state if pool else None

        def position() -> dict[str, Any]:
            return {
                "progress": asdict(progress),
                "attributes": attributes,
                "draws": draws.state(),
                "check": _digest(draws.last),
                "workers": pool_state.as_dict() if pool_state else None,
            }

        def receive(number: int, batch: Any, size: int | None) -> Any:
            progress.consume(number, size or 0)
            return loaders.raise_if_error(batch)

        if pool is not None:
            pool.begin(tasks, turn=progress.batches % len(pool.state.states))
            return OpenPass(starmap(receive, pool), position)
        fetcher = _MapFetcher(self._loader, self._order.batched)

        def load(number: int, indices: Any) -> Any:
            # Counted only afterwards: a save on Ctrl-C or from a signal handler may come while it is being loaded.
            try:
                batch, size = fetcher.run(indices)
            except Exception:
                progress.consume(number, fetcher.size(indices))
                raise
            progress.consume(number, size)
            return batch

        return OpenPass(pinned(starmap(load, tasks), self._loader), position)


def _is_rebatched(now: LoaderSettings, saved: LoaderSettings) -> bool:
    """Whether the saved count of batches means other samples now."""
    cut = (now.batch_size, now.drop_last, now.sampler)
    return now.resized_from(saved) or cut != (saved.batch_size, saved.drop_last, saved.sampler)


def _digest(indices: object) -> int:
    return xxhash.xxh32_intdigest(re.sub(r" at 0x\w+", "", repr(indices)).encode())
