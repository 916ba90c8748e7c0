"""The one way into the two pipelines, for a `Checkpointer`, the functions and the frameworks alike."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tensorkeep.compat import mkl
from tensorkeep.devices.device import Device
from tensorkeep.engine.read.restore import RestoreOptions
from tensorkeep.engine.write.job import Job
from tensorkeep.engine.write.save import SaveOptions, Saver
from tensorkeep.engine.write.stats import Stats
from tensorkeep.errors import CheckpointError
from tensorkeep.format.manifest import Label
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.choose import Which
from tensorkeep.runtime import exits, interrupts
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.runtime.futures import Pending
from tensorkeep.session import fallback, observer
from tensorkeep.session.destinations import Destination
from tensorkeep.session.fallback import Outcome
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.session.tracker import Tracker, wait_for_loose_saves
from tensorkeep.state.capture import Snapshot

Result = TypeVar("Result")


@dataclass
class _Resources:
    """What a session keeps from save to save, in one process."""

    calling: threading.Lock = field(default_factory=threading.Lock)
    # Those that the savers' plans were made for.
    ranks: Ranks | None = None
    savers: list[Saver] = field(default_factory=list)
    jobs: weakref.WeakSet[Job] = field(default_factory=weakref.WeakSet)


class Session:
    """Saves and restores one after another, in staging memory that stays warm until `close`.

    Every rank makes the same calls, from one thread at a time. Each save ends on a thread of its own.
    A copy, as in a spawned or forked process, has the settings alone.
    """

    def __init__(
        self,
        options: SaveOptions,
        ranks: Callable[[], Ranks] = Ranks,
        *,
        snapshots: int = 1,
        tracker: Tracker | None = None,
    ) -> None:
        """`ranks` is asked at each call, so a process group may be formed later. `snapshots` saves may overlap."""
        self.tracker = tracker or Tracker(is_loose=True)
        self._options, self._find_ranks, self._snapshots = options, ranks, snapshots
        self._resources = PerProcess(_Resources)
        # Of the last save that has succeeded. That save's thread sets it.
        self.stats: Stats | None = None
        exits.prepare()
        mkl.choose_kernels()

    @interrupts.held()
    def save(
        self,
        state: Mapping[Any, Any],
        destination: Destination,
        describe: Callable[[], Label],
        *,
        blocking: bool = False,
        path: str | None = None,
        result: Callable[[CheckpointReader], Result] = lambda reader: reader,  # type: ignore[assignment,return-value]
    ) -> Pending[Result]:
        """Take a snapshot, and write it in the background. `describe` is called where its errors reach all ranks.

        A `blocking` save streams through a little memory, and is durable on return. `path` is for `Tracker.wait`.
        """
        calling = self._resources.get().calling
        if calling.locked():
            raise CheckpointError(
                "save() was called again before it had returned, from another thread or a signal handler. "
                "Save from one place; with every=, maybe_save() handles signals."
            )
        with calling:
            job = Job(self._ranks(), destination.place, destination.writer)
            self._resources.get().jobs.add(job)
            try:
                self.tracker.wait_for_room(self._snapshots)
                self.tracker.raise_failure()
                label = describe()
                observer.current.saving(state, destination, label.step, self.wait)
                finish = self._saver(blocking).stage(job, state, label)
            except BaseException as error:
                job.end(error)
                raise

            def run() -> Result:
                reader = CheckpointReader(*finish())
                self.stats = job.stats
                return result(reader)

            future = self.tracker.start_save(run, job.end, path, not blocking, job.has_made_room)
        if blocking or exits.is_in_exit_handler():
            future.result()
        if exits.is_in_exit_handler():
            destination.flush(together=False, quietly=True)
        return future

    @interrupts.held()
    def restore(
        self, state: dict[Any, Any], destination: Callable[[], Destination], which: Which = None, **options: Any
    ) -> Outcome | None:
        """`None` if there is no checkpoint. `destination` is called where its errors reach all ranks."""
        with self._find_ranks().exchange("restore") as exchange:
            wait_for_loose_saves()
            self.tracker.wait()
            self.tracker.raise_failure()
            source, wanted = destination(), RestoreOptions(**{"rng": self._options.rng, **options})
            outcome, history = fallback.restore(state, source.place, which, wanted, exchange, source.mirrors)
            source.resume(history, exchange)
        reader, inexact = (outcome.reader, outcome.report.inexact) if outcome else (None, {})
        observer.current.restored(source.place.spelling, reader, inexact)
        return outcome

    def clear_the_way(self, patience: float) -> None:
        """Before a rescue, on its thread: wait for the saves that write, and call off one that waits for a rank."""
        for job in self._resources.get().jobs.copy():
            while not job.call_off(patience):
                if not self.tracker.is_busy and not job.has_ended.is_set():
                    raise CheckpointError("training is stuck inside save(), which holds the root")

    def rescue(self, snapshot: Snapshot, step: int, destination: Destination, ranks: Ranks) -> None:
        """Save on the calling thread, which need not be the session's."""
        # A rank shares files with the one that had its position in the save before.
        options = replace(self._options, codecs=None, reuse=self._options.reuse and not snapshot.lost)
        idle = [saver for saver in self._resources.get().savers if saver.options == self._options and not saver.is_busy]
        # Pinning new memory may wait for a stream that is stuck.
        saver = Saver(options, idle[0].arena) if idle else Saver(options.streaming())
        job = Job(ranks, destination.place, destination.writer)
        try:
            finish = saver.stage(job, snapshot, Label(step, is_rescue=True))
        except BaseException as error:
            job.end(error)
            raise
        finish()
        self.stats = job.stats

    def wait(self) -> None:
        """Finish what is in flight, and raise a failure that has not been raised yet."""
        self.tracker.wait()
        self.tracker.raise_failure(even_if_seen=True)

    def close(self) -> None:
        """Like `wait`, then give back the memory. A later save takes it anew."""
        try:
            self.wait()
        finally:
            # After Ctrl-C a save may go on.
            if not self.tracker.is_busy:
                self.release()

    def release(self, *, keep_pinned: bool = False) -> None:
        """`keep_pinned` leaves pinned memory to the next session: pinning it again would take longer than a save."""
        resources = self._resources.get()
        resources.ranks = None
        with suppress(IndexError):
            while True:
                resources.savers.pop().arena.release(keep_pinned=keep_pinned)

    def warm(self, size: int, devices: Sequence[Device]) -> None:
        """Get staging memory ready for the first background save."""
        self._ranks()
        savers = self._resources.get().savers
        (savers[0] if savers else self._saver(blocking=False)).arena.warm(size, devices)

    @property
    def cost(self) -> float | None:
        """What the last save took from training, in seconds."""
        return next((saver.cost for saver in self._resources.get().savers), None)

    def _ranks(self) -> Ranks:
        resources, found = self._resources.get(), self._find_ranks()
        if resources.ranks is None or not found.is_like(resources.ranks):
            self.release()
            resources.ranks = found
        return resources.ranks

    def _saver(self, blocking: bool) -> Saver:
        savers, options = self._resources.get().savers, self._options.streaming() if blocking else self._options
        if not (idle := [saver for saver in savers if saver.options == options and not saver.is_busy]):
            savers += (idle := [Saver(options)])
        return idle[0]
