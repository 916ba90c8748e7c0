"""Worker processes that send their state along with each batch, and can start from such a state.

They are torch's own: a plain `DataLoader` hands numbered tasks to a dataset that carries them out.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, Protocol

import torch
import xxhash
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tensorkeep.data.belongings import find_generators
from tensorkeep.data.lifetime import settle_worker, starting_workers
from tensorkeep.devices.generators import GeneratorSet, global_generators, set_state, state_of

# Numbers of the tasks that make no batch: one lets a worker's turn go by, one ends its pass.
_PASS_TURN = -1
_TAKE_STOCK = -2


class Job(Protocol):
    """What each worker does with its copy of the dataset."""

    dataset: Any
    collate: Callable[[Any], Any]

    def restore(self, state: Mapping[str, Any], generators: GeneratorSet) -> None:
        """Go on from the worker's merged reports, which are empty for a new worker."""

    def run(self, order: Any) -> tuple[Any, int | None]:
        """A batch and its number of samples; None for the number when this worker has no more."""

    def report(self) -> dict[str, Any] | None:
        """What has to be kept beside the generators after a batch; None if not even those."""

    def take_stock(self) -> dict[str, Any]:
        """Leave the pass, and say what has to be kept for the next one."""


@dataclass
class Roster:
    """All that is needed to make the same workers again, as of the batches that were consumed."""

    seed: bytes
    states: list[dict[str, Any]]

    def state(self) -> dict[str, Any]:
        return {"seed": self.seed, "states": [dict(state) for state in self.states]}

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Roster":
        return cls(saved["seed"], [dict(state) for state in saved["states"]])


def draw_seed(loader: DataLoader[Any]) -> bytes:
    """Draw the workers' seed as each new iterator of torch does. Returns the state that gives it."""
    source = loader.generator or torch.default_generator
    state: bytes = state_of(source)
    torch.empty((), dtype=torch.int64).random_(generator=source)
    return state


def fresh_roster(count: int, *salt: object) -> dict[str, Any] | None:
    """Workers for a pass that is under way, with streams that no earlier worker or other rank had."""
    seed = torch.Generator().manual_seed(xxhash.xxh32_intdigest(repr(salt).encode()))
    return Roster(state_of(seed), [{} for _ in range(count)]).state() if count else None


class Crew:
    """One set of worker processes. They start with the first pass and end with this object."""

    def __init__(self, loader: DataLoader[Any], job: Job, roster: Roster, *, persistent: bool) -> None:
        self.roster = roster
        self._tasks = _Tasks()
        self._in_pass = False
        seed = torch.Generator()
        set_state(seed, roster.seed)
        self._loader = DataLoader(
            _Worker(job, loader.worker_init_fn, roster.states),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=unchanged,
            num_workers=len(roster.states),
            worker_init_fn=_start_worker,
            generator=seed,
            persistent_workers=persistent,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            # The workers of an iterable dataset are told apart by their turns.
            in_order=loader.in_order or isinstance(job.dataset, IterableDataset),
        )

    def begin(self, tasks: Iterable[tuple[int, Any]], *, turn: int = 0) -> None:
        """Start on `tasks`, pairs of a number and an order. Worker `turn` gets the first."""
        self._tasks.items = chain(repeat((_PASS_TURN, None), turn), tasks)
        self._in_pass = True
        with starting_workers(self._loader.multiprocessing_context):
            self._results = iter(self._loader)

    def receive(self) -> tuple[int, Any, int | None]:
        """The next task's number, batch and size. Hand the batch to `delivered`."""
        while True:
            try:
                number, batch, size, worker, report = next(self._results)
            except StopIteration:
                self._in_pass = False
                raise
            if report:
                self.roster.states[worker].update(pickle.loads(report))
            if number >= 0:
                return number, batch, size

    def take_stock(self) -> None:
        """Learn the state of persistent workers, which have also worked on batches that nobody took."""
        if self._in_pass and self._loader.persistent_workers:
            self.begin(repeat((_TAKE_STOCK, None), len(self.roster.states)))
            # None of these tasks has a batch, so this reads them all.
            with suppress(StopIteration):
                self.receive()


class Crews:
    """A loader's workers over time: a new crew for each pass, or a persistent one for all."""

    def __init__(self, loader: DataLoader[Any], make_job: Callable[[], Job]) -> None:
        self._loader = loader
        self._make_job = make_job
        self._crew: Crew | None = None
        self.roster: Roster | None = None

    def carried_over(self) -> Crew | None:
        """The persistent crew of earlier passes, ready for another."""
        if self._crew is not None:
            self._crew.take_stock()
        elif self.roster is not None:
            return self.hire(self.roster)
        return self._crew

    def hire(self, roster: Roster | None = None) -> Crew:
        count = self._loader.num_workers
        roster = roster or Roster(draw_seed(self._loader), [{} for _ in range(count)])
        persistent = self._loader.persistent_workers and len(roster.states) == count
        crew = Crew(self._loader, self._make_job(), roster, persistent=persistent)
        if persistent:
            self._crew, self.roster = crew, roster
        return crew

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        self._crew, self.roster = None, Roster.of(saved) if saved else None


def delivered(batch: Any) -> Any:
    """The batch, unless it stands for an error in its worker."""
    if isinstance(batch, ExceptionWrapper):
        batch.reraise()
    return batch


def unchanged(item: Any) -> Any:
    return item


class _Tasks:
    """The inner loader's sampler. torch may ask for its iterator twice; there is only the one."""

    items: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.items


class _Worker(Dataset[Any]):
    def __init__(self, job: Job, init: Callable[[int], None] | None, states: list[dict[str, Any]]) -> None:
        self.job = job
        self._init = init
        self._states = states

    def start(self, worker: int) -> None:
        settle_worker(self._init, worker)
        self._id = worker
        own = find_generators({"dataset": self.job.dataset, "collate": self.job.collate})
        self._generators = GeneratorSet(global_generators() | own)
        self._sent: dict[str, Any] = {}
        self.job.restore(self._states[worker], self._generators)

    def __getitem__(self, task: tuple[int, Any]) -> tuple[int, Any, int | None, int, bytes]:
        number, order = task
        if number == _PASS_TURN:
            return number, None, 0, self._id, b""
        if number == _TAKE_STOCK:
            self._sent = {}
            return number, None, 0, self._id, self._with_generators(self.job.take_stock())
        try:
            batch, size = self.job.run(order)
        except Exception:
            batch, size = ExceptionWrapper(where=f"in DataLoader worker process {self._id}"), 0
        report = self.job.report()
        return number, batch, size, self._id, b"" if report is None else self._with_generators(report)

    def _with_generators(self, report: dict[str, Any]) -> bytes:
        sent, self._sent = self._sent, self._generators.read()
        report |= {name: state for name, state in self._sent.items() if state != sent.get(name)}
        # As bytes it is safe from later batches and from `pin_memory`. It only ever crosses the pipe.
        return pickle.dumps(report) if report else b""


def _start_worker(worker: int) -> None:
    info: Any = get_worker_info()
    inner = info.dataset
    # The user's code expects to find the user's dataset here.
    object.__setattr__(info, "dataset", inner.job.dataset)
    inner.start(worker)
