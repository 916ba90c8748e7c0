"""The marks of a run, the fence that keeps them true, and the one rescue that a failure leads to."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tensorkeep.compat import optimizers
from tensorkeep.errors import CheckpointError, Preempted, RankError, UnsupportedError
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import collector, forks, interrupts, log, threads
from tensorkeep.session.destinations import Destination
from tensorkeep.session.rescue.alarm import Alarm
from tensorkeep.session.session import Session
from tensorkeep.state.marks import Mark, Marking
from tensorkeep.state.marks.mark import STEPPED
from tensorkeep.state.steps import StepWatcher

# A step, and how many calls before this one have passed it too.
Key = tuple[int, int]
# A rank's marks that are good, or else why none is, and what it holds.
_Report = tuple[list[Key], str, bytes]

# For how many seconds a rank may still be on its way to the mark at which another has failed.
_CATCH_UP = 10.0
# The most marks that are kept while a device lags behind the host.
_MOST_MARKS = 4
_NO_MARK = "no step has been finished in this run"


class NoRescue(CheckpointError):
    """Why nothing is saved."""


class _StepMark(NamedTuple):
    key: Key
    mark: Mark
    extra: Any


class Rescuer:
    """The training thread calls it. A rescue runs on a thread of its own, since that one may be stuck.

    `destination` is called on that thread, on each rank that is left. It gets the step, the `extra` of its mark, the
    ranks that are lost, and whether this rank leads. It may raise `NoRescue`.
    """

    def __init__(
        self, session: Session, ranks: Ranks, destination: Callable[[int, Any, list[int], bool], Destination], rng: bool
    ) -> None:
        self._session, self._ranks, self._destination = session, ranks, destination
        self._marking, self._owner = Marking(rng), forks.Owner()
        # Oldest first. The list is replaced and never changed, so any thread may read it.
        self._marks: list[_StepMark] = []
        self._key: Key = (0, 0)
        # Whether an optimizer has stepped since the latest call, and ever.
        self.has_stepped = self._sees_steps = False
        # Why the latest call has left no mark.
        self._unmarked = _NO_MARK
        self._has_warned = self._has_left = False
        self._alarm: Alarm | None = None
        self._announced: object = None
        # Taken by whoever begins the rescue. From `_is_fenced` on, training stands still until it `_has_ended`.
        self._beginning, self._fence = threading.Lock(), threading.Lock()
        self._is_fenced, self._has_ended = False, threading.Event()
        # The step that has been rescued.
        self.step: int | None = None
        _prepare_logger()
        _rescuers.add(self)
        optimizers.run_before_every_step(_before_step)
        self._connect()

    def mark(self, state: Mapping[Any, Any], step: int, extra: Any = None, *, steps: StepWatcher | None = None) -> None:
        """Leave a mark of `step`. No failure of this stops training.

        With `steps`, the call may come in the middle of a step, and the mark before then stays.
        """
        self.pause()
        key = step, self._key[1] + 1 if step == self._key[0] else 0
        # Gradients may be accumulated where nothing shows them, as FSDP does between syncs.
        is_early = steps and not self.has_stepped and (key[1] or self._sees_steps or steps.is_watching)
        if not is_early and not self._has_ended.is_set():
            if optimizers.is_inside_step() or (steps and steps.has_pending_gradients()):
                self._unmarked = "maybe_save() was called between backward() and the end of step()"
            else:
                self._mark(state, key, extra)
        self._key, self.has_stepped = key, False

    def _mark(self, state: Mapping[Any, Any], key: Key, extra: Any) -> None:
        alarm = self._connect()
        try:
            kept = [marked for marked in self._marks if not (marked.mark.is_before_step or marked.mark.is_overtaken)]
            with collector.paused():
                mark = self._marking.mark(state, has_peers=alarm is not None)
        except Exception as error:
            self._marks, self._unmarked = [], f"the state could not be marked: {_text(error)}"
            if not self._has_warned:
                self._has_warned = True
                log.warn(f"A failure after step {key[0]} cannot be rescued, since {self._unmarked}.")
            return
        self._marks, self._unmarked = [*kept[: _MOST_MARKS - 1], _StepMark(key, mark, extra)], ""
        if alarm and mark.holds is not self._announced:
            self._announced = mark.holds
            with interrupts.held():
                threads.thread("holds", lambda: _announce(alarm, mark), daemon=True).start()

    def forget(self, step: int = 0) -> None:
        """Before a restore, and after it with its step."""
        self.pause()
        self._marks, self._key, self._unmarked, self.has_stepped = [], (step, 0), _NO_MARK, False

    def pause(self) -> None:
        """Before anything that changes the state or uses the root."""
        if self._is_fenced and self._owner.is_here:
            self._wait()

    def after(self, error: BaseException | None) -> None:
        """The run ends, by `error` if there is one. Returns once the rescue is over, and raises only for Ctrl-C."""
        if self._has_left or not self._owner.is_here:
            return
        self._has_left = True
        _prepare_logger()
        is_clean = isinstance(error, SystemExit) and error.code in (0, None)
        if error is not None and not is_clean and not isinstance(error, Preempted | GeneratorExit):
            self.begin()
        if self.has_begun:
            try:
                self._wait()
            finally:
                self._give_up("it has been interrupted")

    def close(self) -> None:
        _rescuers.discard(self)
        alarm, self._alarm, self._marks = self._alarm, None, []
        self._marking.forget()
        if alarm and self._owner.is_here:
            alarm.close()

    @property
    def has_begun(self) -> bool:
        return self._beginning.locked()

    @property
    def has_ended(self) -> bool:
        return self._has_ended.is_set()

    @property
    def is_between_step_and_mark(self) -> bool:
        with suppress(RuntimeError):
            return bool(marks := self._marks) and all(marked.mark.is_overtaken for marked in marks)
        return False

    @interrupts.held()
    def begin(self, wanted: Key | None = None) -> None:
        """Any thread may call it. `wanted` is the mark of another rank, which has failed."""
        if self._beginning.acquire(blocking=False):
            try:
                threads.thread("rescue", lambda: self._run(wanted), daemon=True).start()
            except RuntimeError as error:
                self._give_up(_text(error))

    def note_step(self) -> None:
        while self._owner.is_here:
            with self._fence:
                if not self._is_fenced or self._has_ended.is_set():
                    self.has_stepped = self._sees_steps = True
                    if self._marks and (mark := self._marks[-1].mark).is_before_step:
                        self._marking.note_step(mark)
                    return
            self._wait()

    def _connect(self) -> Alarm | None:
        ranks, alarm = self._ranks, self._alarm
        if ranks.size > 1 and not (alarm and alarm.joined is ranks.joined):
            begin = weakref.WeakMethod(self.begin)
            with interrupts.held():
                self._alarm = Alarm(ranks, lambda key: (found := begin()) and found((key[0], key[1])))
                self._announced = None
                if alarm:
                    alarm.close()
        return self._alarm

    def _wait(self) -> None:
        deadline = time.monotonic() + self._ranks.timeout
        while not self._has_ended.is_set() and (left := deadline - time.monotonic()) > 0:
            # A loader raises from a signal handler when the launcher ends its workers.
            with suppress(Exception):
                interrupts.wait(self._has_ended.wait, left)
        self._give_up(f"it has taken more than timeout, {self._ranks.timeout:g} s")

    def _give_up(self, why: str) -> None:
        if not self._has_ended.is_set():
            log.logger.warning("No rescue: %s.", why)
            self._has_ended.set()

    def _run(self, wanted: Key | None) -> None:
        try:
            self._rescue(wanted)
        except BaseException as error:
            self._give_up(_text(error))
        finally:
            self._has_ended.set()

    def _rescue(self, wanted: Key | None) -> None:
        alarm, everyone = self._alarm, self._ranks.members
        me, present = everyone[self._ranks.rank], everyone
        if wanted is None:
            good, why = self._stand_still(None)
            if not good:
                # The others may still do without this rank, once they notice.
                raise NoRescue(why)
            if alarm:
                alarm.ring(good[-1].key)
        if alarm and me not in (present := alarm.participants()):
            raise NoRescue("the other ranks have begun it without this one")
        lost = sorted({*everyone} - {*present})
        ranks = self._ranks.among(present, name=alarm.name) if alarm else Ranks("self")

        def decide(reports: list[_Report]) -> tuple[Key | None, str]:
            key, why = _choose(dict(zip(present, reports, strict=True)))
            theirs = {holds for _, _, holds in reports if holds}
            if key and alarm and (unique := [member for member in lost if alarm.held_by(member) not in theirs]):
                return None, f"without {log.ranks(unique)}, a part of the state is gone"
            return key, why

        with ranks.exchange("rescue") as exchange:
            if wanted is not None:
                good, why = self._stand_still(wanted)
            report = [marked.key for marked in good], why, _holds(good[-1].mark) if good else b""
            key, why = exchange.ask(report, decide, (_Report, tuple[Key | None, str]))
            if key is not None:
                (marked,) = [marked for marked in good if marked.key == key]
                if exchange.rank == 0:
                    self._session.clear_the_way(_CATCH_UP / 2)
                destination = self._destination(key[0], marked.extra, lost, exchange.rank == 0)
                with _aside(marked.mark):
                    snapshot = marked.mark.snapshot()
                exchange.ask(None, lambda _: None)
        if key is None:
            raise NoRescue(why)
        snapshot = replace(snapshot, check=lambda: self._check(marked.mark), lost=list(map(everyone.index, lost)))
        try:
            with _aside(marked.mark):
                self._session.rescue(snapshot, key[0], destination, ranks)
        except UnsupportedError as error:
            # Its advice, to save on all ranks, cannot be followed.
            raise NoRescue(f"without {log.ranks(lost)}, {str(error).partition('. ')[0]}") if lost else error from None
        destination.flush(together=False, quietly=True)
        self.step = key[0]
        log.logger.warning("Rescued step %d%s.", key[0], f", without {log.ranks(lost)}" * bool(lost))

    def _stand_still(self, wanted: Key | None) -> tuple[list[_StepMark], str]:
        """Raise the fence, once this rank has come as far as it will. Returns its good marks, or why there are none."""

        def is_there() -> bool:
            if wanted and self._key < wanted and not self._has_left:
                return False
            marks = [marked.mark for marked in self._marks if wanted in (None, marked.key)]
            return not marks or marks[-1].is_settled

        try:
            deadline = time.monotonic() + (_CATCH_UP if wanted else _CATCH_UP / 2)
            while not is_there() and time.monotonic() < deadline:
                time.sleep(0.005)
            if not self._fence.acquire(timeout=_CATCH_UP / 2):
                return [], STEPPED
            self._is_fenced = True
            self._fence.release()
            if not (marks := self._marks):
                return [], self._unmarked
            with _aside(marks[-1].mark):
                objections = [marked.mark.objection() for marked in marks]
        except RuntimeError as error:
            return [], f"the device has failed: {_text(error)}"
        good = [marked for marked, why in zip(marks, objections, strict=True) if why is None]
        return good, "" if good else (objections[-1] == STEPPED and self._unmarked) or objections[-1] or ""

    def _check(self, mark: Mark) -> None:
        if why := "it has been given up" if self._has_ended.is_set() else mark.objection():
            raise NoRescue(why)


def _choose(reports: dict[int, _Report]) -> tuple[Key | None, str]:
    """The newest mark that all have, or why there is none."""
    for member, (keys, why, _) in reports.items():
        if not keys:
            return None, f"on rank {member}, {why}" if len(reports) > 1 else why
    if shared := set.intersection(*(set(keys) for keys, _, _ in reports.values())):
        return max(shared), ""
    firsts = {keys[-1]: member for member, (keys, _, _) in reversed(reports.items())}
    places = [f"rank {member} at step {key[0]}" for key, member in sorted(firsts.items())]
    return None, f"the ranks are not at the same call of maybe_save(): {log.some(places)}"


@contextmanager
def _aside(mark: Mark) -> Iterator[None]:
    with ExitStack() as stack:
        for device in mark.devices:
            stack.enter_context(device.aside())
        yield


def _announce(alarm: Alarm, mark: Mark) -> None:
    # Without it, the others do not stand in for this rank.
    with suppress(RuntimeError, RankError):
        alarm.announce(_holds(mark))


def _holds(mark: Mark) -> bytes:
    with _aside(mark):
        return mark.holds.digest() if mark.holds else b""


def _prepare_logger() -> None:
    """A signal during a fork can leave the main thread with the lock that a logger takes for each level's first use."""
    for level in (logging.INFO, logging.WARNING, logging.ERROR):
        log.logger.isEnabledFor(level)


def _text(error: BaseException) -> str:
    text = str(error).partition("\n")[0].rstrip(".")
    return text if isinstance(error, CheckpointError) else f"{type(error).__name__}: {text}"


_rescuers: weakref.WeakSet[Rescuer] = weakref.WeakSet()


def _before_step(*_: object) -> None:
    # Any optimizer counts: one that the state does not have may still step its tensors.
    if _rescuers:
        _note_step()


@optimizers.untraced
def _note_step() -> None:
    for rescuer in list(_rescuers):
        rescuer.note_step()
