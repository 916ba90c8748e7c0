"""When a save is due: by steps, by the clock, or by what saves cost."""

import math
import numbers
import re
import reprlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

Every = int | str | timedelta | None

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
_MOST_DRAG = 4
_TERM = re.compile(r"([0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})\s*([a-z]+)\s*")


class Since(NamedTuple):
    """How things stand since the last save."""

    seconds: float
    # What the last save took from training; `None` before the first.
    cost: float | None
    in_flight: bool


class Meter:
    """Times the steps between calls, to see how much a save slows them beyond the cost that it reports.

    A writer that displaces one of the training's threads holds up all the others, which no CPU time shows.
    Only the training thread uses it.
    """

    def __init__(self, last_save: Callable[[], tuple[float | None, bool]]) -> None:
        self._last_save = last_save
        self._saved_at = self._ticked_at = time.monotonic()
        self._is_saving = False
        # Since the last save: the seconds and the number of the steps without it (0) and during it (1).
        self._seconds, self._steps = [0.0, 0.0], [0, 0]
        self._earlier: float | None = None

    def restart(self) -> None:
        """The state has just been saved or restored."""
        if (cost := self._last_save()[0]) is not None and all(self._steps):
            self._earlier = self._drag(cost)
        self._saved_at = self._ticked_at = time.monotonic()
        self._is_saving = True
        self._seconds, self._steps = [0.0, 0.0], [0, 0]

    def tick(self) -> None:
        now = time.monotonic()
        self._seconds[self._is_saving] += now - self._ticked_at
        self._steps[self._is_saving] += 1
        self._ticked_at, self._is_saving = now, self._is_saving and self._last_save()[1]

    def since(self) -> Since:
        cost, in_flight = self._last_save()
        return Since(time.monotonic() - self._saved_at, cost and cost + max(self._drag(cost), 0), in_flight)

    def _drag(self, cost: float) -> float:
        if not all(self._steps):
            return self._earlier or 0
        lost = self._seconds[True] - self._steps[True] * self._seconds[False] / self._steps[False]
        # A step may be slow for reasons of its own, such as a validation pass.
        lost = min(max(lost, -_MOST_DRAG * cost), _MOST_DRAG * cost)
        return lost if self._earlier is None else (lost + self._earlier) / 2


@dataclass(frozen=True)
class Steps:
    n: int

    def is_due(self, step: int, previous: int) -> bool:
        """At each multiple, also where the steps that are passed jump over it."""
        return step > 0 and step // self.n > previous // self.n


@dataclass(frozen=True)
class Interval:
    seconds: float

    def is_due(self, since: Since) -> bool:
        return since.seconds >= self.seconds and not since.in_flight


@dataclass(frozen=True)
class Auto:
    """Under 1% of the time, with a margin for saves that cost more than the last."""

    def is_due(self, since: Since) -> bool:
        return not since.in_flight and (since.cost is None or since.seconds >= 125 * since.cost)


Cadence = Steps | Interval | Auto


def cadence(every: Any) -> Cadence:
    if isinstance(every, timedelta) and every > timedelta(0):
        return Interval(every.total_seconds())
    if isinstance(every, numbers.Integral) and not isinstance(every, bool) and int(every) > 0:
        return Steps(int(every))
    if isinstance(every, str):
        if every.strip().lower() == "auto":
            return Auto()
        if seconds := _seconds(every):
            return Interval(seconds)
    raise ValueError(
        f"every={reprlib.repr(every)} is not understood. Pass a number of steps (500), a duration "
        '("90s", "10min", "1.5 h" or a timedelta), or "auto".'
    )


def patience(timeout: Any) -> float:
    """In seconds. `None` is for ever."""
    seconds = math.inf if timeout is None else _seconds(timeout) if isinstance(timeout, str) else timeout
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    if isinstance(seconds, numbers.Real) and not isinstance(seconds, bool) and float(seconds) >= 0:
        return float(seconds)
    raise ValueError(
        f"timeout={reprlib.repr(timeout)} is not understood. Pass a number of seconds (600), a duration "
        '("90s", "10min", "1.5 h" or a timedelta), or None.'
    )


def _seconds(duration: str) -> float | None:
    text = duration.strip().lower()
    terms = _TERM.findall(text) if len(text) < 100 and not _TERM.sub("", text) else []
    if terms and all(unit in _UNITS for _, unit in terms):
        return sum(float(number) * _UNITS[unit] for number, unit in terms)
    return None
