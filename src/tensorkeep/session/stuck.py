"""The end of a run that is stuck when SIGTERM comes. Otherwise it would sit there until the launcher kills it."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress

from tensorkeep.compat import frames
from tensorkeep.errors import Preempted
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import log, terminations, threads
from tensorkeep.runtime.signals import Signals
from tensorkeep.session.rescue import Rescuer
from tensorkeep.session.tracker import Tracker

# In seconds: for how long after the signal a run may make no call, and how long it then has to leave by itself.
PATIENCE, _LAST_WORDS = 5.0, 2.0
_TICK = 0.1
_CODE = 128 + signal.SIGTERM
_TRAINING = ("torch.distributed.distributed_c10d", "torch.distributed.fsdp", "torch.nn.parallel", "torch.autograd")


class StuckExit:
    """Waits on a thread of its own, from the signal on. The training thread makes it, and calls `tick` and `close`.

    A slow step looks like a stuck one, and its end would bring a last save. So the run is ended only once it has been
    rescued, or when there is no hope of a last save. A script's own handling of an error is left to finish.
    """

    def __init__(self, signals: Signals, ranks: Ranks, tracker: Tracker, rescuer: Rescuer | None) -> None:
        self._signals, self._ranks, self._tracker, self._rescuer = signals, ranks, tracker, rescuer
        self._ticked_at = self._moved_at = 0.0
        self._used = -1.0
        self._has_begun = self._is_closed = False
        if rescuer or ranks.size > 1:
            terminations.subscribe(self._begin)

    def tick(self) -> None:
        """The run is not stuck."""
        self._ticked_at = time.monotonic()

    def close(self) -> None:
        self._is_closed, self._signals.ending = True, None
        terminations.unsubscribe(self._begin)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self.tick()
            threads.thread("stuck", self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self._is_closed:
            time.sleep(_TICK)
            # A later handler that has kept the signal to itself decides what it means.
            is_ours = self._signals.received or isinstance(signal.getsignal(signal.SIGTERM), Signals)
            if is_ours and not self._is_closed and self._is_over():
                step = self._rescuer.step if self._rescuer else None
                self._end(SystemExit(_CODE) if step is None else Preempted(step))
                return

    def _is_over(self) -> bool:
        if self._tracker.is_busy:
            self.tick()
        rescuer, now = self._rescuer, time.monotonic()
        if (used := _main_threads_time()) != self._used:
            self._used, self._moved_at = used, now
        if now - self._ticked_at <= PATIENCE:
            return False
        still, is_handling = now - self._moved_at, frames.main_thread_handles_exception()
        if rescuer is None:
            return still > PATIENCE and not is_handling and _is_training() and bool(self._ranks.dead())
        is_hopeless = still > 2 * PATIENCE or (not is_handling and bool(self._ranks.dead()))
        # Between a step and its call there is nothing to rescue, and a long evaluation may be under way.
        if is_hopeless or not rescuer.is_between_step_and_mark:
            rescuer.begin()
        return rescuer.has_ended and (is_hopeless or (rescuer.step is not None and not is_handling))

    def _end(self, ending: SystemExit) -> None:
        if self._is_closed:
            return
        self._signals.ending = ending
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        time.sleep(_LAST_WORDS)
        # A main thread that has raised it is on its way out.
        if self._signals.ending:
            log.logger.warning("Training is stuck after SIGTERM, so the process ends here.")
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            os._exit(_CODE)


def _main_threads_time() -> float:
    """The processor time that it has used. Where there is no such clock, it never seems to stand still."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.monotonic()
    return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident or 0))


def _is_training() -> bool:
    """Whether the main thread is inside a collective or a pass over the model, and so writes nothing."""
    stack = traceback.walk_stack(frame) if (frame := frames.of_main_thread()) else ()
    return any(str(outer.f_globals.get("__name__")).startswith(_TRAINING) for outer, _ in stack)
