"""Iterable data: a resume goes to its own bookmark if it keeps one, and else reads the pass again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from inspect import isgeneratorfunction
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from tensorkeep.data.belongings import Attributes, find_generators
from tensorkeep.data.layout import Layout, layout_of, length_of
from tensorkeep.data.lifetime import lasting_workers
from tensorkeep.data.replay import Recorded, opening_of
from tensorkeep.data.source import Pass, pinned
from tensorkeep.data.stream import Stream, StreamJob
from tensorkeep.data.workers import (
    Crew,
    Crews,
    Roster,
    delivered,
    draw_seed,
    fresh_roster,
    unchanged,
)
from tensorkeep.devices.generators import Generator, GeneratorSet, global_generators


@dataclass
class _Progress:
    """What was consumed of each copy of the dataset: so many samples, and then so many batches."""

    offsets: list[int]
    batches: list[int]
    turn: int = 0


class Streamed:
    """The passes over a `DataLoader`'s iterable dataset; or, if `opaque`, over a loader of any make."""

    def __init__(self, loader: Any, *, opaque: bool) -> None:
        self._loader = loader
        self._opaque = opaque
        data = getattr(loader, "dataset", None)
        self._length = length_of(loader if data is None else data)
        if opaque:
            self.attributes = Attributes(loader, ignoring=None if isinstance(data, IterableDataset) else data)
            self._stream = Stream(loader, self.attributes, unchanged)
        else:
            self.attributes = Attributes(data)
            self._stream = Stream(data, self.attributes, loader.collate_fn, loader.batch_size, loader.drop_last)
        self.crews = Crews(loader, partial(StreamJob, self._stream))

    def layout(self) -> Layout:
        kind = f"a {type(self._loader).__name__}" if self._opaque else "iterable data"
        layout = layout_of(self._loader, kind, length=self._length)
        if self._opaque:
            return layout
        # With many ranks, the length of an iterable dataset is often that of one rank's share.
        return replace(layout, in_order=True, length=self._length if layout.ranks == 1 else None)

    def generators(self) -> dict[str, Generator]:
        generator = getattr(self._loader, "generator", None)
        stream = self._stream
        return find_generators({"generator": generator, "dataset": stream.dataset, "collate": stream.collate})

    def dataset_in_use(self) -> object:
        return self._stream.dataset if self._opaque or not self._loader.num_workers else None

    def shares_order(self) -> bool:
        return False

    def begin(self) -> Pass:
        attributes = self.attributes.snapshot()
        if self.dataset_in_use() is None:
            crew = self.crews.carried_over() or self.crews.hire()
            count = len(crew.roster.states)
            return _from_crew(crew, _Progress([0] * count, [0] * count), attributes)
        if not self._opaque:
            draw_seed(self._loader)
        return self._here(_Progress([0], [0]), attributes, None)

    def resume(self, position: Mapping[str, Any]) -> Pass:
        saved = position["progress"]
        progress = _Progress(list(saved["offsets"]), list(saved["batches"]), saved["turn"])
        self.attributes.restore(position["attributes"])
        if position["workers"]:
            # The dataset splits itself by the number of workers, so this pass keeps the number it had.
            return _from_crew(self.crews.hire(Roster.of(position["workers"])), progress, position["attributes"])
        return self._here(progress, position["attributes"], position)

    def doubts(self, position: Mapping[str, Any], saved: Layout) -> list[str]:
        now = self.layout()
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

    def adapt(self, position: Mapping[str, Any], saved: Layout) -> dict[str, Any]:
        now, adapted = self.layout(), dict(position)
        resized = now.resized_from(saved)
        if resized or (now.batch_size != saved.batch_size and not self._opaque):
            progress = position["progress"]
            size = 1 if self._opaque else saved.batch_size or 1
            offsets = [
                (offset + batches * size) * saved.ranks // now.ranks
                for offset, batches in zip(progress["offsets"], progress["batches"], strict=True)
            ]
            adapted["progress"] = asdict(_Progress(offsets, [0] * len(offsets), progress["turn"]))
            adapted["draws"] = position["draws"] and opening_of(position["draws"], calls=1)
        if resized:
            adapted["bookmark"] = None
            workers = position["workers"]
            adapted["workers"] = workers and fresh_roster(len(workers["states"]), position, now.rank)
        return adapted

    def _here(self, progress: _Progress, attributes: Any, saved: Mapping[str, Any] | None) -> Pass:
        """A pass that this process reads."""
        stream = replace(self._stream)
        generators = GeneratorSet(global_generators() | self.generators())
        bookmark = saved["bookmark"] if saved else None

        draws = Recorded(partial(stream.open, progress.offsets[0], bookmark), generators, draws_late=True)
        starting = partial(lasting_workers, self._loader) if self._opaque else nullcontext
        with starting():
            if saved:
                draws.replay(saved["draws"], used=saved["draws"]["calls"])
            else:
                draws.begin()
        reader = _Reader(stream if stream.has_bookmarks else draws, progress, starting)

        def position() -> dict[str, Any]:
            # Until its first sample, a dataset's state may still be that of the pass before.
            marked = stream.has_bookmarks and (bookmark or progress.batches[0])
            with generators.preserved():
                return {
                    "progress": asdict(progress),
                    "attributes": attributes,
                    "draws": draws.state(),
                    "bookmark": stream.bookmark() if marked else None,
                    "workers": None,
                }

        return Pass(reader if self._opaque else pinned(reader, self._loader), position)


@dataclass
class _Reader:
    batches: Iterator[Any]
    progress: _Progress
    starting: Callable[[], AbstractContextManager[None]] | None
    """Surrounds the first batch: an `__iter__` that yields does its setting up only then."""

    def __iter__(self) -> "_Reader":
        return self

    def __next__(self) -> Any:
        if self.starting:
            starting, self.starting = self.starting, None
            with starting():
                return next(self)
        batch = next(self.batches)
        self.progress.batches[0] += 1
        return batch


@dataclass
class _FromCrew:
    crew: Crew
    progress: _Progress
    ended: set[int] = field(default_factory=set)

    def __iter__(self) -> "_FromCrew":
        return self

    def __next__(self) -> Any:
        progress = self.progress
        while len(self.ended) < len(progress.batches):
            worker, batch, size = self.crew.receive()
            progress.turn = (worker + 1) % len(progress.batches)
            if size is None:
                self.ended.add(worker)
                continue
            progress.batches[worker] += size
            return delivered(batch)
        self.crew.take_stock()
        raise StopIteration


def _from_crew(crew: Crew, progress: _Progress, attributes: Any) -> Pass:
    roster = crew.roster
    tasks = list(enumerate(zip(progress.offsets, progress.batches, strict=True)))
    crew.begin(cycle(tasks[progress.turn :] + tasks[: progress.turn]), turn=progress.turn)

    def position() -> dict[str, Any]:
        return {
            "progress": asdict(progress),
            "attributes": attributes,
            "draws": None,
            "bookmark": None,
            "workers": roster.state(),
        }

    return Pass(_FromCrew(crew, progress), position)
