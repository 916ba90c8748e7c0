"""A training run's checkpoints: saved as it goes, pruned, and restored when it starts again."""

import sys
import weakref
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self

from tensorkeep.api.checkpoint import Checkpoint, Restored, as_restored
from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.engine.write.stats import Stats
from tensorkeep.errors import CheckpointError, Preempted, RankError
from tensorkeep.format.manifest import Label
from tensorkeep.ranks.group import Group, Ranks
from tensorkeep.run.choose import Which
from tensorkeep.run.keep import Keep, policies, positive
from tensorkeep.run.label import as_step, label
from tensorkeep.runtime import interrupts, log
from tensorkeep.runtime.futures import Pending
from tensorkeep.session import observer, schedule
from tensorkeep.session.destinations import Destination, MirroredRoot, ReplicatedRoot, Root
from tensorkeep.session.dropped import DroppedMetrics
from tensorkeep.session.pacing import Pacer
from tensorkeep.session.rescue import NoRescue, Rescuer
from tensorkeep.session.schedule import Every
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tensorkeep.session.stuck import StuckExit
from tensorkeep.session.takeover import Tenant
from tensorkeep.session.tracker import Tracker
from tensorkeep.state import given, survey
from tensorkeep.state.allocate import MapLocation
from tensorkeep.state.capture import Overlap, warn_of_refusals
from tensorkeep.state.selection import Patterns, Rename
from tensorkeep.state.steps import StepWatcher
from tensorkeep.storage.place import Location, Place, is_same
from tensorkeep.storage.store import Readable


class Checkpointer:
    """Saves a training run's state as it goes, prunes old checkpoints, and restores the state in the next run.

    With a process group, every rank makes one and makes the same calls on it. Call it from one thread at a time.

    The first save takes the root's lock and clears what killed saves have left. Of two writers in one root, one gets a
    `StorageError`. Restoring needs no lock.

    Args:
        root: The folder or URL that holds the run's checkpoints.
        state: A dict, nested at will, of modules, optimizers, objects with `state_dict` and `load_state_dict`, tensors
            and plain values. It is held by reference: a restore fills its objects in place and updates its dicts.
            Values that cannot be stored get a warning here, and an error if they are still there at a save. What a
            module or a `state_dict()` holds is first seen by the save.
        keep: Which checkpoints stay: a number, `tk.Last`, `tk.Best`, `tk.MultipleOf`, or a list of them, whose union
            stays. By default all stay. The newest, the newest without NaN, and tagged ones always do. One that this
            run's `restore` has found damaged does not count. Pruning follows a commit, so the root needs room for one
            checkpoint more than it keeps.
        every: When `maybe_save` saves. It also makes SIGTERM and SIGUSR1 lead to a last save.

            - A number, such as `500`: when the step reaches or passes a multiple of it. It waits for a save in flight.
            - A `timedelta`, or text such as `"90s"`, `"10min"` or `"1h 30m"`: that long after the last save or
              restore, once no save is in flight. The units are `ms`, `s`, `m`, `h` and `d`, and may be spelled out.
            - `"auto"`: at the first call, and then as often as keeps saves under 1% of the time, never while one is in
              flight. A save's cost is the time for which it blocks training or stalls a GPU, its background CPU time
              divided by the cores, and what it slows the steps by. A run of a few seconds loses more than 1%.
        overlap: What is copied after `save` has returned. You promise to change those tensors only through `step()`.
            If the copy is unfinished, the next `step()` of any optimizer that has them waits for it, before your own
            step hooks run.

            - `"optimizer"`: the state of `torch.optim`'s optimizers.
            - `"all"`: also the parameters that those optimizers own.
            - `"none"`: nothing.
        rng: Save and restore each rank's global generators of Python, NumPy and torch.
        start_over: Allow a first save, with no `restore` before it, into a root that has checkpoints. `keep` may then
            prune the old run.
        staging_limit: The most bytes of host memory for snapshots. By default a snapshot is a whole copy of the state.
            Past the limit, `save` and the next `step()` wait for the store. Less than 128 KiB counts as 128 KiB.
        compress: Compress the tensors, without loss.
        reuse: Share the files of unchanged tensors with the checkpoint before. Damage to such a file hits every
            checkpoint that shares it, so pass `False` for independent copies.
        codecs: A lossy codec for each pattern, such as `{"optim/*": "float16"}`. The codecs are `"float16"`,
            `"meanstd_float16"` and `"quantile_8bit"`. The first pattern that covers a tensor counts. Rank 0's option
            holds for all ranks. A pattern that matches no tensor is a `MismatchError` from `save`.
        group: The process group that takes part, or `"self"` for this process alone. By default all ranks take part.
        timeout: How long each wait for another rank may take, in seconds or as a `timedelta`.
        mirror: A second root, which is filled in the background and read when it has the newest checkpoint.
        replicas: If `root` is on each node's own disk: how many other nodes keep a copy of each file.
        storage_options: Settings of the object store or peer, if `root` or `mirror` is a URL.
        rescue: Save the step of the last `maybe_save` from memory when an exception leaves the `with` block, or when a
            rank fails, dies or is stuck at SIGTERM. There is no rescue once the next optimizer step has begun. Like
            `every`, it makes SIGTERM and SIGUSR1 lead to a last save.

    Raises:
        TypeError: `state` is no dict, or `root` is no path.
        ValueError: An option is not understood.

    Examples:
        >>> with tk.Checkpointer("runs/gpt2", {"model": model, "optim": optim}, every="10min", keep=3) as ckpt:
        ...     for step in range(ckpt.restore().step + 1, steps + 1):
        ...         train_step()
        ...         ckpt.maybe_save(step)
        ...     ckpt.save(steps)

    Note:
        In a notebook, a cell may make its `Checkpointer` again while the old one lives. The new one waits for the old
        one's save, and closes the old one at its own first save. An old one that is inside a `with` block, or that
        saves from another thread, is not closed. The new one is then a second writer.

        A save takes no longer in a local root of thousands of checkpoints, unless `keep` itself counts thousands. But
        a restore, a run's first save, and each save of an integration or of `store_experts` read every manifest, and
        each save to an object store lists the root. If you move a checkpoint into a root of more than 128 while the
        run goes on, it may be noticed only some saves later.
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
        rescue: bool = False,
    ) -> None:
        survey.check_state(state)
        if rescue not in (True, False):
            raise ValueError(f"rescue is True or False, not {rescue!r}")
        cadence = None if every is None else schedule.cadence(every)
        cadence = cadence or (schedule.Steps(sys.maxsize) if rescue else None)
        observer.current.opening(state, root, mirror)
        place, ranks, tracker = place_at(root, storage_options), Ranks(group, timeout), Tracker(is_loose=False)
        options = SaveOptions(overlap, rng, staging_limit, compress=compress, reuse=reuse, codecs=codecs)
        rules, second = policies(keep), None if mirror is None else place_at(mirror, storage_options)
        if second and is_same(place.store, second.store):
            raise ValueError(f"The mirror {second.store.location} is the root itself. Pass another folder or URL.")

        def make_root(place: Place, store: Readable) -> Destination:
            if second:
                return MirroredRoot(place, store, rules, start_over, second, reuse, ranks)
            return Root(place, store, rules, start_over)

        self._destination = (
            make_root(place, place.store)
            if replicas == 0
            else ReplicatedRoot(place, make_root, positive(replicas, "replicas"), reuse, ranks, lambda: tracker.is_busy)
        )
        self._state, self._ranks = state, ranks
        self._dropped = DroppedMetrics(rules, self._destination.known, ranks)
        session = self._session = Session(options, lambda: ranks, tracker=tracker)
        self._tenant = Tenant(place.store, ranks, tracker, self._hand_over)
        # Why it takes no more calls, once it does not.
        self._closed: str | None = None
        self._is_warm = self._has_warned = False
        self._steps = StepWatcher(partial(Checkpointer._warm, weakref.proxy(self)))
        self._steps.watch(survey.optimizers(state))
        given.remember(entry for _, entry in survey.entries(state))
        warn_of_refusals(state)
        self._pacer = Pacer(cadence, self._ranks, lambda: (session.cost, tracker.is_busy)) if cadence else None
        if self._pacer:
            weakref.finalize(self, self._pacer.signals.close).atexit = False
        # Whether this run has taken what the root holds as its past.
        self._has_begun, self._has_replicas = start_over, replicas != 0
        self._rescuer = (
            Rescuer(session, ranks, partial(Checkpointer._rescue_to, weakref.proxy(self)), rng) if rescue else None
        )
        if self._rescuer:
            self._rescuer.has_stepped = any(optimizer.state for optimizer in survey.optimizers(state))
        self._stuck = StuckExit(self._pacer.signals, ranks, tracker, self._rescuer) if self._pacer else None
        self._endings = [weakref.finalize(self, part.close) for part in (self._rescuer, self._stuck) if part]

    @property
    def stats(self) -> Stats | None:
        """What the last finished save has cost, or `None` before the first. A failed save does not count.

        It is a dict for a tracker, and its items can also be read as attributes:

        - `blocked`: the seconds that the call took, including its wait for the save before.
        - `stalled`: the seconds that training waited for copies afterwards, in `step()` or on the GPU.
        - `durable`: the seconds from the call to the commit. Pruning and a mirror come later.
        - `size`: the checkpoint's bytes.
        - `written`: those of its bytes that are not shared with the checkpoint before.

        On many ranks the times are this rank's own, and the bytes are those of all ranks together. Reading it never
        waits, so one rank may do so alone.

        Examples:
            >>> if ckpt.stats:
            ...     wandb.log(ckpt.stats, step=step)
        """
        return (stats := self._session.stats) and Stats(stats)

    def register(self, **entries: Any) -> None:
        """Add entries to the state.

        Args:
            **entries: Objects to save and restore, by name.

        Raises:
            ValueError: Another object has one of the names.

        Examples:
            >>> ckpt.register(ema=ema)
        """
        if taken := [name for name, entry in entries.items() if self._state.get(name, entry) is not entry]:
            raise ValueError(f"The state has {log.some(taken)} already. To replace an entry, assign to the dict.")
        self._state.update(entries)
        given.remember(entry for _, entry in survey.entries(entries))
        self._steps.watch(survey.optimizers(self._state))
        warn_of_refusals(entries)

    @interrupts.held()
    def save(
        self, step: int | None = None, *, tag: str | None = None, metrics: Mapping[str, Any] | None = None
    ) -> Pending[Checkpoint]:
        """Take a snapshot and return. The checkpoint is written in the background.

        One save is in flight at a time, so this call first waits for the save before. A normal exit of the program
        finishes the save in flight. A save from an `atexit` handler returns once it is durable.

        A failure in the background is logged at once and reaches the future. It is raised once: by the future's
        `result()`, or else by the next `save`, `restore`, `wait` or `close`. If you have looked at the future's
        `exception()`, only `wait` and `close` still raise it.

        Args:
            step: The checkpoint's number. By default it is the one after the highest in the root, or 0. Saving a step
                again replaces it atomically, even if the new state has NaN. The step keeps its tag and its metrics
                unless it gets others. A metric that `keep` ranks by stays until it gets a new value.
            tag: A name to restore it by. A tagged checkpoint is never pruned. If several have one tag, the tag names
                the newest.
            metrics: Numbers, or tensors of one element, by name. `tk.Best` goes by them.

        Returns:
            A `concurrent.futures.Future` of the `Checkpoint`, which can also be awaited. When it is done, the
            checkpoint is durable and the root is pruned.

        Raises:
            UnsupportedError: Values cannot be stored. The error lists them all.
            StorageError: The root has another writer, or the save before this one has failed.
            RankError: Another rank failed, disagreed or did not answer.
            CheckpointError: The root has an earlier run's checkpoints, and `restore` has not been called.

        Examples:
            >>> ckpt.save(step, metrics={"val_loss": 0.25})
            >>> checkpoint = ckpt.save(step, tag="final").result()
        """
        self._check_open()
        if self._rescuer:
            self._rescuer.pause()
        self._tenant.take_over()

        def describe() -> Label:
            self._warn_of_gradients()
            self._dropped.restart(described := label(step, tag, metrics))
            return described

        future = self._session.save(self._state, self._destination, describe, result=Checkpoint)
        self._has_begun = True
        if self._pacer:
            self._pacer.restart(None)
        return future

    def maybe_save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> Pending[Checkpoint] | None:
        """Save if `every` says so. Call it after each optimizer step.

        After SIGTERM or SIGUSR1 it saves, waits, and ends the run. That save is tried even if an earlier one has
        failed. With `rescue`, each call also marks the step that a rescue would save.

        A second signal changes nothing. A handler that you installed before making the `Checkpointer` runs once, after
        the save, and may exit. If the signal comes after the last call, that handler runs at `close`.

        The mark copies plain values, generators, loaders' positions, buffers, arrays and tensors under 64 KiB, up to
        128 MiB in all, and refers to the rest. It waits for no device and no other rank. A call with no optimizer step
        since the last keeps the earlier mark. A step that `GradScaler` skips or a CUDA graph replays does not count.

        Args:
            step: The number of steps that are done.
            metrics: As for `save`. A call that does not save drops them, so pass a metric that `keep` ranks by to
                `save`. There is one warning if `tk.Best` would have kept a dropped value. A tensor on a GPU is not
                read for this, and gets the warning whatever its value.

        Returns:
            The future of `save`, or `None` if no save was due.

        Raises:
            Preempted: SIGTERM or SIGUSR1 has come, and this step is durable. It is a `SystemExit` with code 143.
            CheckpointError: As for `save`.

        Examples:
            >>> ckpt.maybe_save(step)
        """
        self._check_open()
        if self._pacer is None or self._stuck is None:
            log.warn("maybe_save() never saves without every=. Pass that to the Checkpointer, or call save().")
            return None
        self._warm()
        self._stuck.tick()
        if self._rescuer:
            if self._tenant.saving_thread is None:
                self._tenant.take_over()
            self._rescuer.mark(self._state, as_step(step), steps=self._steps)
        verdict = self._pacer.poll(step if type(step) is int else as_step(step))
        if verdict.is_preempted:
            self._stuck.close()
            # This is the last chance to save, whatever has become of the save before.
            self._session.tracker.dismiss_failures()
            self.save(step, metrics=metrics)
            self.wait()
            self._destination.flush(together=True, quietly=True)
            self._pacer.signals.pass_on()
            raise Preempted(step)
        if observer.current.wants_save(self._state, self._destination, step) or verdict.is_due:
            return self.save(step, metrics=metrics)
        if metrics is not None:
            self._dropped.check(step, metrics)
        return None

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
        resize: Patterns = None,
    ) -> Restored:
        """Restore the newest good checkpoint into the state.

        Newest means last committed, which need not be the highest step. A checkpoint that is damaged, or that has NaN
        or infinity in its parameters, is passed over with a warning. If all undamaged ones have NaN, the newest of
        those is taken, with a warning.

        A restore never returns a mixture of two checkpoints. Suppose that it meets damage halfway, and that the older
        checkpoint cannot replace all that has been written. It then raises a `CorruptError` that names both causes.

        A folder that has its data but no `manifest.json` is no checkpoint, since a power loss just before a commit
        leaves the same. A warning names it, and the restore goes on to the others or starts fresh. Its files stay
        until you delete them.
        Some mismatches are errors even with `strict=False`:

        - Another shape, unless skipped or resized, or another dtype, unless both are floating-point.
        - A restore, or an `only`, `skip` or `resize` pattern, that matches nothing.
        - A module that gets nothing although its values are stored under another prefix.
        - Tied tensors, or one object in two places, whose stored values differ. Skip one of the names.
        - An optimizer or scheduler of another kind, if its settings or a missing moment show that.
        - Quantized weights and plain ones, or two kinds of quantization.

        An object with its own `load_state_dict` judges its own state. If it raises, the tensors are restored already.

        A module's load hooks run, see the stored `_metadata`, and decide what fits. If names, shapes or `_version`
        differ, they first run on tensors without data, and so run twice. Optimizer state follows a parameter that a
        hook renames. A module with hooks of your own takes memory for a copy of its values. A model on the `meta`
        device is filled without a second copy, on the CPU or at `map_location`, and its optimizer may be built before.

        An optimizer is restored without taking a step, and a scheduler's lists follow its groups:

        - A strict restore adds again a group that `add_param_group` added during the run.
        - If groups were split or joined, a setting that is ambiguous keeps its live value and is inexact.
        - The stored choice of `fused` or `capturable` wins, as with `load_state_dict`.
        - Another of torch's optimizers that can step with the stored state, such as `RAdam` after `Adam`, takes that
          state and is inexact.
        - An embedding may be switched to or from `sparse=True`.
        - An optimizer whose `state_dict()` has a form of its own is restored by position.

        Args:
            which: A step, a tag or a `tk.Best`. The checkpoint that it names is never swapped for another.
            strict: With `False`, missing and unexpected paths are listed in the result instead of being an error. What
                is not stored keeps its live value, and what is not wanted is not read.
            only: A pattern, such as `"model/encoder.*"`, or a list of them. Only the paths that they cover are
                restored. Patterns speak of the paths after renaming.
            skip: A pattern or a list of them. The paths that they cover stay as they are.
            rename: A dict from stored prefixes to live ones, or a function from a stored path to a live one. The
                longest prefix counts, and it ends with a whole name: `"model/fc1"` leaves `model/fc10.weight` alone.
            map_location: Where new tensors go, such as optimizer state: a device, `"cpu"`, or `"on_device"`. The last
                is the default, and puts them beside their parameter. Live tensors stay where they are.
            resize: A pattern or a list of them. The tensors that they cover may have other sizes, as when a vocabulary
                has grown. The overlap is restored, and the rest stays as it is, or is zero on the `meta` device. The
                number of dimensions must stay. A tied weight goes by any of its names.

        Returns:
            What was restored. It is falsy, with step 0, only if the root has no checkpoint.

        Raises:
            NotFoundError: No checkpoint fits `which`.
            MismatchError: The checkpoint does not fit the state. Nothing has been changed.
            CorruptError: Every checkpoint that could be taken is damaged. Damage is found only on the way, so the live
                state may be partly overwritten.
            StorageError: The store cannot be read.
            RankError: Another rank failed or did not answer.

        Examples:
            >>> step = ckpt.restore().step
            >>> ckpt.restore(tk.Best("val_loss", "min"), only="model")
        """
        self._check_open()
        if self._rescuer:
            self._rescuer.forget()
        self._tenant.wait_for_predecessors()
        outcome = self._session.restore(
            self._state,
            lambda: self._destination,
            which,
            strict=strict,
            only=only,
            skip=skip,
            rename=rename,
            map_location=map_location,
            resize=resize,
        )
        restored, self._has_begun = as_restored(outcome), True
        self._dropped.restart()
        if self._rescuer:
            self._rescuer.forget(restored.step)
        if self._pacer:
            self._pacer.restart(restored.step)
        return restored

    def wait(self) -> None:
        """Finish the save in flight.

        Raises:
            CheckpointError: That save has failed, and its error has not been raised before.

        Examples:
            >>> ckpt.save(step)
            >>> ckpt.wait()
        """
        self._session.wait()

    def close(self) -> None:
        """Wait for the save in flight and the mirror. Then give back the lock, the memory and the signal handlers.

        Leaving a `with` block calls this. It does not save the end of the run: call `save` for that. With `rescue`, a
        call while an exception is being handled begins with the rescue.

        Raises:
            CheckpointError: The last save has failed, or the mirror could not take it.

        Examples:
            >>> ckpt.close()
        """
        self._close(None, sys.exception())

    @interrupts.held()
    def _close(self, error: BaseException | None, failure: BaseException | None) -> None:
        # An error that is on its way up may be this rank's alone, and the others may never come.
        together = sys.exception() is None
        try:
            if self._stuck:
                self._stuck.close()
            if self._rescuer and not self._closed:
                self._rescuer.after(failure)
            try:
                self._session.wait()
            except Exception as late:
                self._destination.flush(together=False, quietly=True)
                # A broken collective and a failed save mostly have one cause, and the script handles the first.
                is_second = isinstance(late, RankError) and isinstance(error, Exception)
                if failure is None or not (is_second or (self._rescuer and self._rescuer.has_begun)):
                    raise
                failure.add_note(f"The save that was in flight has failed too: {late}")
            if not isinstance(error, Preempted):
                self._destination.flush(together=together, quietly=error is not None)
        finally:
            # After Ctrl-C the save may go on, and it still needs the lock.
            if not self._session.tracker.is_busy:
                self._release("Make a new one.")
                if self._pacer:
                    self._pacer.signals.pass_on()

    def _rescue_to(self, step: int, extra: object, lost: list[int], is_leader: bool) -> Destination:
        if lost and self._has_replicas:
            raise NoRescue("a root with replicas needs all ranks")
        if is_leader and self._ranks.rank and self._has_begun:
            self._destination.take_lead()
        return self._destination

    def _hand_over(self) -> None:
        self._session.tracker.dismiss_failures()
        self._destination.flush(together=False, quietly=True)
        self._release("A newer one has taken over its root.")

    def _release(self, why: str) -> None:
        self._closed = self._closed or why
        self._tenant.leave()
        self._destination.close()
        self._session.release()
        self._steps.close()
        for end in self._endings:
            end()
        if self._pacer:
            self._pacer.close()
        self._ranks.close()

    def __enter__(self) -> Self:
        self._tenant.is_in_block = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._close(error, error)

    def _check_open(self) -> None:
        if self._closed:
            raise CheckpointError(f"This Checkpointer is closed. {self._closed}")

    def _warm(self) -> None:
        """Once training is under way the optimizer has its state, and the size of a save is known."""
        if not self._is_warm:
            self._is_warm = True
            self._session.warm(*survey.footprint(self._state, self._ranks.size))

    def _warn_of_gradients(self) -> None:
        self._steps.watch(survey.optimizers(self._state))
        if not self._has_warned and self._steps.has_pending_gradients():
            self._has_warned = True
            log.warn(
                "This save comes between backward() and step(). Pending gradients are not saved, so a resume "
                "from it will differ. Save after step()."
            )
