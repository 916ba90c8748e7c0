"""A training run's checkpoints: saved as it goes, pruned, and restored when it starts again."""

import sys
import weakref
from collections.abc import Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.read.restore import RestoreOptions
from tensorkeep.engine.write.save import Options, Pending, Saver
from tensorkeep.errors import CheckpointError, Preempted
from tensorkeep.format.manifest import Label
from tensorkeep.ranks.group import Group, Ranks
from tensorkeep.run.choose import Which
from tensorkeep.run.keep import Keep, policies
from tensorkeep.run.label import as_step, label
from tensorkeep.runtime import interrupts, log
from tensorkeep.session import reading, schedule
from tensorkeep.session.home import Home
from tensorkeep.session.pacing import Pacer
from tensorkeep.session.reading import Restored
from tensorkeep.session.schedule import Every
from tensorkeep.state import survey
from tensorkeep.state.allocate import MapLocation
from tensorkeep.state.capture import Overlap
from tensorkeep.state.selection import Patterns, Rename
from tensorkeep.state.steps import Steps
from tensorkeep.storage import Location, Place


class Checkpointer:
    """Saves `state` under `root` and restores it from there. `state` is held by reference.

    With a process group, every rank makes one and makes the same calls on it.
    """

    def __init__(
        self,
        root: Location,
        state: dict[Any, Any],
        *,
        keep: Keep = None,
        every: Every = None,
        overlap: Overlap = "optimizer",
        rng: bool = True,
        start_over: bool = False,
        staging_limit: int | None = None,
        compress: bool = False,
        reuse: bool = True,
        codecs: Mapping[str, str] | None = None,
        group: Group = None,
        timeout: float | timedelta = 600,
        mirror: Location | None = None,
        replicas: int = 0,
        storage_options: StorageOptions = None,
    ) -> None:
        survey.check_state(state)
        cadence = None if every is None else schedule.cadence(every)
        self._state, self._rng = state, rng
        place, self._ranks = Place(root, storage_options), Ranks(group, timeout)
        options = Options(overlap, rng, staging_limit, compress=compress, reuse=reuse, codecs=codecs)
        saver = self._saver = Saver(self._ranks, options, Checkpoint)
        self._home = Home(
            place,
            self._ranks,
            rules=policies(keep),
            start_over=start_over,
            reuse=reuse,
            mirror=None if mirror is None else Place(mirror, storage_options),
            replicas=replicas,
            is_saving=lambda: saver.is_busy,
        )
        self._is_closed = self._is_warm = self._has_warned = False
        me = weakref.proxy(self)
        self._steps = Steps(lambda: me._warm())
        self._steps.watch(survey.optimizers(state))
        self._pacer = Pacer(cadence, self._ranks, lambda: (saver.cost, saver.is_busy)) if cadence else None
        if self._pacer:
            weakref.finalize(self, self._pacer.signals.close).atexit = False

    def register(self, **entries: Any) -> None:
        """Add entries to the state."""
        if taken := [name for name, entry in entries.items() if self._state.get(name, entry) is not entry]:
            raise ValueError(f"The state has {log.some(taken)} already. To replace an entry, assign to the dict.")
        self._state.update(entries)
        self._steps.watch(survey.optimizers(entries))

    @interrupts.held()
    def save(
        self, step: int | None = None, *, tag: str | None = None, metrics: Mapping[str, Any] | None = None
    ) -> Pending[Checkpoint]:
        """Take a snapshot and return. The future, which can also be awaited, is done when it is durable."""
        self._check_open()

        def describe() -> Label:
            self._warn_of_gradients()
            return label(step, tag, metrics)

        future = self._saver.save(self._state, self._home.place, self._home.writer, describe)
        if self._pacer:
            self._pacer.restart(None)
        return future

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> Pending[Checkpoint] | None:
        """Save if `every` says so. After a preemption signal: save, wait, and raise `Preempted`."""
        self._check_open()
        if self._pacer is None:
            log.warn("maybe_save() never saves without every=. Pass that to the Checkpointer, or call save().")
            return None
        self._warm()
        verdict = self._pacer.poll(step if type(step) is int else as_step(step))
        if verdict.is_preempted:
            self.save(step, metrics=metrics)
            self.wait()
            self._home.finish_mirror(together=True, quietly=True)
            self._pacer.signals.pass_on()
            raise Preempted(step)
        return self.save(step, metrics=metrics) if verdict.is_due else None

    @interrupts.held()
    def restore(
        self,
        which: Which = None,
        *,
        strict: bool = True,
        only: Patterns = None,
        skip: Patterns = None,
        rename: Rename = None,
        map_location: MapLocation = None,
    ) -> Restored:
        """Restore the newest good checkpoint, or the one with a step, a tag or the `Best` metric."""
        self._check_open()
        with self._ranks.exchange("restore") as exchange:
            self._saver.wait()
            wishes = RestoreOptions(strict, only, skip, rename, map_location, self._rng)
            home = self._home
            restored, history = reading.restore(self._state, home.place, which, wishes, exchange, home.shelves)
            home.replenish(history, exchange)
        home.writer.go_on_from(history)
        if self._pacer:
            self._pacer.restart(restored.step)
        return restored

    def wait(self) -> None:
        """Finish the save in flight, and raise if it failed."""
        self._saver.wait()

    def close(self) -> None:
        """Like `wait`, and wait for the mirror. Then give back the lock, the staging memory and the signal handlers."""
        self._close(None)

    @interrupts.held()
    def _close(self, error: BaseException | None) -> None:
        # An error that is on its way up may be this rank's alone, and the others may never come.
        together = sys.exception() is None
        try:
            try:
                self._saver.wait()
            except Exception:
                self._home.finish_mirror(together=False, quietly=True)
                raise
            if not isinstance(error, Preempted):
                self._home.finish_mirror(together=together, quietly=error is not None)
        finally:
            # After Ctrl-C the save may go on, and it still needs the lock.
            if not self._saver.is_busy:
                self._release()

    def _release(self) -> None:
        self._is_closed = True
        self._home.release()
        self._saver.arena.release()
        self._steps.close()
        if self._pacer:
            self._pacer.close()
        self._ranks.close()
        if self._pacer:
            self._pacer.signals.pass_on()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._close(error)

    def _check_open(self) -> None:
        if self._is_closed:
            raise CheckpointError("This Checkpointer is closed. Make a new one.")

    def _warm(self) -> None:
        """Once training is under way the optimizer has its state, and the size of a save is known."""
        if not self._is_warm:
            self._is_warm = True
            self._saver.arena.warm(*survey.footprint(self._state, self._ranks.size))

    def _warn_of_gradients(self) -> None:
        self._steps.watch(survey.optimizers(self._state))
        if not self._has_warned and self._steps.has_pending_gradients():
            self._has_warned = True
            log.warn(
                "This save comes between backward() and step(). Pending gradients are not saved, so a resume "
                "from it will differ. Save after step()."
            )
