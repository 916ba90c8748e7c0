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
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tensorkeep.compat import loaders
from tensorkeep.data.generator_search import HeldGenerators, WatchedGenerators
from tensorkeep.data.lifetime import protect_worker, starting_workers
from tensorkeep.devices.generators import GeneratorSet, global_generators, set_state, state_of

# Numbers of the tasks that make no batch: one lets a worker's turn go by, one ends its pass.
_SKIP_TURN = -1
_END_PASS = -2


class Fetcher(Protocol):
    """What each worker does with its copy of the dataset."""

    dataset: Any
    collate: Callable[[Any], Any]

    def restore(self, state: Mapping[str, Any], generators: GeneratorSet) -> None:
        """Go on from the worker's merged reports, which are empty for a new worker."""

    def run(self, request: Any) -> tuple[Any, int | None]:
        """A batch and its number of samples; None for the number when this worker has no more."""

    def report(self) -> dict[str, Any] | None:
        """What has to be kept beside the generators after a batch; None if not even those."""

    def remarks(self) -> dict[str, Any]:
        """What has to be kept after a batch in any case. `findings` go to the pool, and are not kept."""

    def end_pass(self) -> dict[str, Any]:
        """Leave the pass, and say what has to be kept for the next one."""


@dataclass
class PoolState:
    """All that is needed to make the same workers again, as of the batches that were consumed."""

    seed: bytes
    states: list[dict[str, Any]]

    def as_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "states": [dict(state) for state in self.states]}

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "PoolState":
        return cls(saved["seed"], [dict(state) for state in saved["states"]])


def draw_seed(loader: DataLoader[Any]) -> bytes:
    """Draw the workers' seed as each new iterator of torch does. Returns the state that gives it."""
    source = loader.generator or torch.default_generator
    state: bytes = state_of(source)
    torch.empty((), dtype=torch.int64).random_(generator=source)
    return state


def fresh_pool_state(count: int, *salt: object) -> dict[str, Any] | None:
    """Workers for a pass that is under way, with streams that no earlier worker or other rank had."""
    seed = torch.Generator().manual_seed(xxhash.xxh32_intdigest(repr(salt).encode()))
    return PoolState(state_of(seed), [{} for _ in range(count)]).as_dict() if count else None


class WorkerPool(Iterator[tuple[int, Any, int | None]]):
    """One set of worker processes. They start with the first pass and end with this object.

    Only the iterating thread uses it.
    """

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, pool_state: PoolState, *, persistent: bool) -> None:
        self.state = pool_state
        self.findings: list[Any] = []
        self._tasks = _Tasks()
        self._results: Iterator[Any] = iter(())
        self._in_pass = False
        seed = torch.Generator()
        set_state(seed, pool_state.seed)
        self._loader = DataLoader(
            _Worker(fetcher, loader.worker_init_fn, pool_state.states),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=unchanged,
            num_workers=len(pool_state.states),
            worker_init_fn=_start_worker,
            generator=seed,
            persistent_workers=persistent,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            # The workers of an iterable dataset are told apart by their turns.
            in_order=loader.in_order or isinstance(fetcher.dataset, IterableDataset),
        )

    def begin(self, tasks: Iterable[tuple[int, Any]], *, turn: int = 0) -> None:
        """Start on `tasks`, pairs of a number and a request. Worker `turn` gets the first."""
        self._tasks.items = chain(repeat((_SKIP_TURN, None), turn), tasks)
        self._in_pass = True
        with starting_workers(self._loader.multiprocessing_context):
            self._results = iter(self._loader)
        if self._loader.in_order:
            # Each makes room for a task, so the workers are then as far ahead as those of the saved run.
            for _ in range(turn):
                next(self._results)

    def __next__(self) -> tuple[int, Any, int | None]:
        """The next task's number, batch and size. The batch may stand for an error: see `raise_if_error`."""
        while True:
            try:
                number, batch, size, worker, report = next(self._results)
            except StopIteration:
                self._in_pass = False
                raise
            if report:
                changes = pickle.loads(report)
                if "findings" in changes:
                    self.findings.append(changes.pop("findings"))
                self.state.states[worker].update(changes)
            if number >= 0:
                return number, batch, size

    def end_pass(self) -> None:
        """Learn the state of persistent workers, which have also worked on batches that nobody took."""
        if self._in_pass and self._loader.persistent_workers:
            self.begin(repeat((_END_PASS, None), len(self.state.states)))
            # None of these tasks has a batch, so this reads them all.
            with suppress(StopIteration):
                next(self)


class WorkerPools:
    """A new pool for each pass, or a persistent one for all. Only the iterating thread uses it."""

    def __init__(self, loader: DataLoader[Any], make_fetcher: Callable[[], Fetcher]) -> None:
        self._loader = loader
        self._make_fetcher = make_fetcher
        self._pool: WorkerPool | None = None
        self.state: PoolState | None = None

    def reuse(self) -> WorkerPool | None:
        """The persistent pool of earlier passes, ready for another."""
        if self._pool is not None:
            self._pool.end_pass()
        elif self.state is not None:
            return self.start(self.state)
        return self._pool

    def start(self, pool_state: PoolState | None = None) -> WorkerPool:
        count = self._loader.num_workers
        pool_state = pool_state or PoolState(draw_seed(self._loader), [{} for _ in range(count)])
        persistent = self._loader.persistent_workers and len(pool_state.states) == count
        pool = WorkerPool(self._loader, self._make_fetcher(), pool_state, persistent=persistent)
        if persistent:
            self._pool, self.state = pool, pool_state
        return pool

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        self._pool, self.state = None, PoolState.of(saved) if saved else None


def unchanged(item: Any) -> Any:
    return item


class _Tasks:
    """The inner loader's sampler. torch may ask for its iterator twice; there is only the one."""

    items: Iterator[tuple[int, Any]] = iter(())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.items


class _Worker(Dataset[Any]):
    """The inner loader's dataset. Each worker's main thread carries out tasks on its own copy."""

    def __init__(self, fetcher: Fetcher, init: Callable[[int], None] | None, states: list[dict[str, Any]]) -> None:
        self.fetcher = fetcher
        self._init = init
        self._states = states
        self._id = -1
        self._generators = GeneratorSet({})
        self._held = HeldGenerators({})
        self._made: list[str] = []
        self._sent: dict[str, Any] = {}

    def start(self, worker: int) -> None:
        protect_worker(self._init, worker)
        self._id = worker
        self._held = HeldGenerators({"dataset": self.fetcher.dataset, "collate": self.fetcher.collate})
        saved = self._states[worker]
        self._held.put({name: saved[name] for name in (*saved.get("made", ()), *self._held.find()) if name in saved})
        self._find_generators()
        self.fetcher.restore(saved, self._generators)

    def _find_generators(self) -> None:
        self._made = list(self._held.made())
        self._generators = WatchedGenerators(global_generators() | self._held.find())

    def __getitem__(self, task: tuple[int, Any]) -> tuple[int, Any, int | None, int, bytes]:
        number, request = task
        if number == _SKIP_TURN:
            return number, None, 0, self._id, b""
        if number == _END_PASS:
            self._sent = {}
            return number, None, 0, self._id, pickle.dumps(self.fetcher.end_pass() | self._generator_states())
        try:
            batch, size = self.fetcher.run(request)
        except Exception:
            batch, size = loaders.wrap_error(self._id), 0
        report = self.fetcher.report()
        changes = {} if report is None else report | self._generator_states()
        changes |= self.fetcher.remarks()
        # As bytes it is safe from later batches and from `pin_memory`. It only ever crosses the pipe.
        return number, batch, size, self._id, pickle.dumps(changes) if changes else b""

    def _generator_states(self) -> dict[str, Any]:
        """Those that have changed since they were last sent."""
        if not self._sent or self._held.may_have_changed():
            self._find_generators()
        sent, self._sent = self._sent, self._generators.read() | {"made": self._made}
        return {name: state for name, state in self._sent.items() if state != sent.get(name)}


def _start_worker(worker: int) -> None:
    info: Any = get_worker_info()
    inner = info.dataset
    # The user's code expects to find the user's dataset here.
    loaders.set_worker_dataset(inner.fetcher.dataset)
    inner.start(worker)
