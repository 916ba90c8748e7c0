"""The save pipeline: leaves, plan, stage, then in the background hash, write, agree and commit."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Generator, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import msgspec

from tensorkeep.devices.arena import BLOCK, Arena
from tensorkeep.engine import lossy
from tensorkeep.engine.write import agree, layout
from tensorkeep.engine.write.job import Earlier, Job, Staged, Target
from tensorkeep.engine.write.layout_cache import LayoutCache
from tensorkeep.engine.write.transfer import Transfer
from tensorkeep.errors import CheckpointError, RankError
from tensorkeep.format.index import Index
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import collector, interrupts, log
from tensorkeep.runtime.threads import cores
from tensorkeep.state.capture import Overlap, capture
from tensorkeep.storage import Place
from tensorkeep.storage.store import Store

Result = TypeVar("Result")
# The leader's word on a save: its place, folder and draft, the checkpoint before it, and `codecs`.
_Opening = tuple[str, str | None, Manifest, Earlier, dict[str, str]]
_STREAMING_LIMIT = 12 * BLOCK


class Pending(Future[Result]):
    """A future that can also be awaited. It cannot be cancelled."""

    # Whether anybody has asked for the outcome.
    was_seen = False

    def done(self) -> bool:
        # Without the lock, which Ctrl-C could leave taken.
        return self._state == "FINISHED"

    @interrupts.held()
    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    @interrupts.held()
    def exception(self, timeout: float | None = None) -> BaseException | None:
        interrupts.wait(lambda seconds: futures.wait([self], seconds).done, timeout)
        interrupts.deliver()
        error = super().exception(0)
        self.was_seen = True
        return error

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()


@dataclass(frozen=True)
class Options:
    overlap: Overlap = "optimizer"
    rng: bool = False
    staging_limit: int | float | None = None
    compress: bool = False
    reuse: bool = True
    codecs: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if self.overlap not in ("none", "optimizer", "all"):
            raise ValueError(f'overlap is "none", "optimizer" or "all", not {self.overlap!r}')
        limit = self.staging_limit
        if limit is not None and (type(limit) not in (int, float) or not 0 < limit < 2**63):
            raise ValueError(f"staging_limit is a positive number of bytes, such as 2 * 2**30, not {limit!r}")
        for name in ("compress", "reuse"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} is True or False, not {getattr(self, name)!r}")
        if self.codecs is not None:
            lossy.check(self.codecs)
            object.__setattr__(self, "codecs", dict(self.codecs))

    def streaming(self) -> "Options":
        """For a save that blocks anyway: it needs no snapshot, only enough memory to keep the store busy."""
        limit = min(self.staging_limit or _STREAMING_LIMIT, _STREAMING_LIMIT)
        return replace(self, overlap="none", staging_limit=limit)


class Saver(Generic[Result]):
    """Saves one after another, with one in flight at a time, in the same memory."""

    def __init__(self, ranks: Ranks, options: Options, result: Callable[[Store, Manifest], Result]) -> None:
        self.arena = Arena(None if options.staging_limit is None else int(options.staging_limit))
        # What the last save took from training, in seconds.
        self.cost: float | None = None
        self._ranks, self._options, self._result = ranks, options, result
        self._agreement = agree.Agreement(ranks.members)
        self._filing = LayoutCache(self.arena.block, options.compress, options.reuse)
        self._in_flight: tuple[int, Future[Result]] | None = None
        self._calling = threading.Lock()
        self._shared: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return self._in_flight is not None and not self._in_flight[1].done()

    def wait(self) -> None:
        """Finish the save in flight, and raise its failure, once."""
        if self._in_flight is None:
            return
        process, future = self._in_flight
        # A forked child has the future, but not the thread that would complete it.
        error = future.exception() if process == os.getpid() else None
        self._in_flight = None
        if error:
            raise error

    @interrupts.held()
    def save(
        self, state: Mapping[Any, Any], place: Place, target: Target, label: Callable[[], Label]
    ) -> Pending[Result]:
        """`label` is called where its errors reach the other ranks."""
        if self._calling.locked():
            raise CheckpointError(
                "save() was called again before it had returned, from another thread or a signal handler. "
                "Save from one place; with every=, maybe_save() handles signals."
            )
        with self._calling:
            started = time.perf_counter()
            job = Job(self._ranks.exchange("save"), target, self._shared)
            return self._start(job, lambda: self._stage(job, state, place, label()), started)

    def _start(self, job: Job, stage: Callable[[], Staged], started: float) -> Pending[Result]:
        future: Pending[Result] = Pending()
        future.set_running_or_notify_cancel()
        # Ctrl-C can come when the thread runs already. Whoever takes this ends the job.
        claim = threading.Lock()

        def finish(staged: Staged, blocked: float) -> None:
            if claim.acquire(blocking=False):
                self._finish(job, staged, future, started, blocked)

        try:
            self.wait()
            with collector.paused():
                staged = stage()
                job.take_snapshot(staged)
            self._in_flight = os.getpid(), future
            blocked = time.perf_counter() - started
            # No daemon: a normal exit waits for it.
            threading.Thread(target=finish, args=(staged, blocked), name="tensorkeep-save", daemon=False).start()
        except BaseException as error:
            if claim.acquire(blocking=False):
                if self._in_flight == (os.getpid(), future):
                    self._in_flight = None
                job.end(error)
            raise
        return future

    def _stage(self, job: Job, state: Mapping[Any, Any], place: Place, label: Label) -> Staged:
        exchange, filing = job.exchange, self._filing
        snapshot = capture(state, self._options.overlap, self._options.rng)

        def begin(notes: list[Any]) -> _Opening:
            _check_same(notes, exchange)
            return place.spelling, *job.begin(label), dict(self._options.codecs or {})

        (spelling, folder, draft, earlier, wishes), catalog = self._agreement.plan(
            exchange, snapshot.leaves, [label.step, label.tag], begin, _Opening
        )
        root = place.of_leader(spelling)
        store = root.child(folder) if folder else root
        codecs = filing.codecs(wishes, catalog, snapshot.values)
        parts, tensors, own = layout.share(snapshot.leaves, catalog, exchange.rank, codecs)
        filing.arrange(parts, earlier and (root.child(earlier[0]) if earlier[0] else root, earlier[1]), exchange.rank)
        names = filing.layout.names(draft.attempt, exchange.rank)
        transfer = Transfer(filing.layout, tensors, self.arena, store, names, filing.reuse)
        index = Index([], [], snapshot.values, own, snapshot.generators)
        if exchange.rank == 0:
            index = msgspec.structs.replace(index, catalog=catalog, codecs=codecs)
        fenced = snapshot.fenced if any(part.deferred for part in parts) else []
        return Staged(spelling, store, draft, index, filing, transfer, fenced)

    def _finish(self, job: Job, staged: Staged, future: Future[Result], started: float, blocked: float) -> None:
        location, transfer = staged.store.location, staged.transfer
        try:
            committed = job.write(staged)
            durable = time.perf_counter() - started
        except BaseException as error:
            log.logger.error("Saving %s failed: %s", location, error)
            try:
                job.end(error)
            finally:
                future.set_exception(error)
            return
        try:
            job.end(None)
            self.cost = blocked + transfer.waited + (transfer.threads.cpu_time + time.thread_time()) / cores()
            log.logger.info(
                "Saved %s: %s, blocked %.1f ms, durable after %.2f s",
                *(location, log.size_text(committed.size), blocked * 1e3, durable),
            )
            if committed.nan:
                log.warn(
                    f"{location} has NaN in its parameters. The newest checkpoint without NaN is kept, and is the "
                    "one that restore() takes."
                )
        finally:
            future.set_result(self._result(staged.store, committed))


def _check_same(notes: list[Any], exchange: Exchange) -> None:
    odd = [rank for rank, note in enumerate(notes) if note != notes[0]]
    if odd:
        calls = [
            f"rank {exchange.members[rank]} step {notes[rank][0]}" + f" tag {notes[rank][1]!r}" * bool(notes[rank][1])
            for rank in (0, *odd)
        ]
        raise RankError(f"Every rank must save the same step and tag, but they passed: {log.some(calls)}.")
