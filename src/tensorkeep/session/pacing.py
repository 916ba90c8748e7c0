"""The decision behind `maybe_save`, which must fall on the same call on every rank."""

import atexit
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import interrupts, log, threads
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.runtime.signals import Signals
from tensorkeep.session.schedule import Auto, Cadence, Meter, Steps

# Ranks exchange flags about this often, in seconds, and at the latest after this many calls.
_PERIOD = 0.25
_LONGEST_STRIDE = 32
# With more ranks than this, both grow in proportion. The store then gets about 10,000 requests a second.
_FULL_RATE_RANKS = 500


class Decision(NamedTuple):
    is_due: bool = False
    is_preempted: bool = False
    # The number of calls until the next exchange. Zero once a rank has stopped making calls.
    stride: int = 1


_NOT_NOW = Decision()

# The exchanges that are under way.
_running: PerProcess[dict[Future[Decision], Exchange]] = PerProcess(dict)


class Pacer:
    """Ranks start an exchange in the background at an agreed call, and act on it at the next agreed call.

    So a call waits only for a rank that lags a whole stride behind. The training thread makes all calls, and each
    exchange has a thread that only completes its future.
    """

    def __init__(self, cadence: Cadence, ranks: Ranks, last_save: Callable[[], tuple[float | None, bool]]) -> None:
        self.signals = Signals()
        self._cadence, self._ranks, self._meter = cadence, ranks, Meter(last_save)
        self._previous: int | None = None
        self._exchanged_at = time.monotonic()
        self._exchange: Future[Decision] | None = None
        self._is_preempted = False
        self._stride = self._countdown = 1

    def restart(self, step: int | None) -> None:
        """The state has just been saved or restored."""
        self._meter.restart()
        if step is not None:
            self._previous = step
        # The signal that this save answers must not be passed round again.
        if self._ranks.size > 1 and not self._is_preempted:
            self._begin()

    @interrupts.held()
    def _begin(self) -> None:
        """Ranks have just met, so they count their calls from here, however many each has made."""
        self._exchanged_at, self._stride, self._countdown = time.monotonic(), 1, 1
        self._is_preempted = False
        self._start(1)

    def poll(self, step: int) -> Decision:
        if isinstance(self._cadence, Auto):
            self._meter.tick()
        if self._ranks.size > 1:
            decision = self._together()
        elif self.signals.received:
            decision = Decision(is_preempted=True)
        else:
            decision = Decision(is_due=True) if self._is_time() else _NOT_NOW
        previous, self._previous = step - 1 if self._previous is None else self._previous, step
        if isinstance(self._cadence, Steps) and self._cadence.is_due(step, previous):
            return decision._replace(is_due=True)
        return decision

    def _is_time(self) -> bool:
        if isinstance(self._cadence, Steps):
            return False
        return self._cadence.is_due(self._meter.since())

    def _together(self) -> Decision:
        if not self._ranks.is_in_series:
            self._begin()
            return _NOT_NOW
        self._countdown -= 1
        if self._countdown > 0 or self._exchange is None:
            return _NOT_NOW
        return self._conclude(self._exchange)

    @interrupts.held()
    def _conclude(self, exchange: Future[Decision]) -> Decision:
        interrupts.wait(lambda seconds: wait([exchange], seconds).done)
        decision = exchange.result()
        self._exchange = None
        if not decision.stride:
            log.warn("Another rank has stopped calling maybe_save(). Timers and signals have no effect until a save.")
            return _NOT_NOW
        now = time.monotonic()
        per_call, self._exchanged_at = (now - self._exchanged_at) / self._stride, now
        self._stride = self._countdown = decision.stride
        self._is_preempted = decision.is_preempted
        # A save follows otherwise, and the next exchange follows that.
        if not decision.is_preempted and not decision.is_due:
            stretch = max(self._ranks.size / _FULL_RATE_RANKS, 1)
            self._start(max(int(stretch * min(_PERIOD / (per_call + 1e-9), 2 * self._stride, _LONGEST_STRIDE)), 1))
        return decision

    def _start(self, stride: int) -> None:
        exchange, flags = self._ranks.exchange_in_series("maybe_save"), [self._is_time(), bool(self.signals.received)]
        future = self._exchange = Future()
        _running.get()[future] = exchange
        future.add_done_callback(_running.get().pop)

        def decide(all_flags: list[list[bool]]) -> Decision:
            return Decision(all(due for due, _ in all_flags), any(signalled for _, signalled in all_flags), stride)

        def run() -> None:
            try:
                with exchange:
                    decision = exchange.ask(flags, decide, (list[bool], Decision))
                future.set_result(decision)
            except Exception as error:
                if exchange.was_declined:
                    future.set_result(Decision(stride=0))
                else:
                    future.set_exception(error)

        threads.thread("pace", run, daemon=True).start()

    def close(self) -> None:
        self.signals.close()
        self._ranks.end_series()
        pending, self._exchange = self._exchange, None
        _settle([pending] if pending else [])


def _settle(exchanges: list[Future[Decision]]) -> None:
    """The leader's process may host the store, and must not end before the others have their answer."""
    running = {future: found for future in exchanges if (found := _running.get().get(future))}
    for future in wait(running, timeout=5).not_done:
        running[future].decline()
    wait(running, timeout=1)


# A thread that is still inside the store when the interpreter ends would abort the process.
atexit.register(lambda: _settle(list(_running.get())))
