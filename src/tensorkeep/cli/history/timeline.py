"""Metrics and norms across checkpoints, and what stands out in them."""

import itertools
import math
import os
from dataclasses import dataclass, field
from typing import NamedTuple

# By group, how many rows it gets. Each is ranked by itself, since moments, and biases that start at zero, move by far
# larger factors than weights do.
_ROWS = {"matrices": 8, "vectors": 4, "optimizer state": 4}
# So many of a group's first tensors with NaN are shown, however little they moved.
_FAULTY = 3


class Reading(NamedTuple):
    """One tensor in one checkpoint. `norm` is that of its finite elements, and `nan` and `inf` count the others."""

    norm: float
    nan: int
    inf: int
    shape: tuple[int, ...]
    is_weight: bool
    is_optimizers: bool


class Point(NamedTuple):
    """One checkpoint. `problem` is why its tensors could not be read."""

    path: str
    step: int | None
    problem: str | None

    @property
    def name(self) -> str:
        return os.path.basename(self.path) if self.step is None else f"step {self.step}"


@dataclass
class Series:
    """A metric or a tensor's norm. A position is that of a checkpoint."""

    name: str
    # `None` where it is absent. NaN or infinity where the tensor holds one.
    values: list[float | None] = field(default_factory=list)
    is_optimizers: bool = False
    shape: tuple[int, ...] = ()
    # The positions at which the shape is another than before.
    reshaped: list[int] = field(default_factory=list)
    # How many infinite elements are no fault, since it had them from the start, as a mask does.
    allowed: int = 0

    @property
    def group(self) -> str:
        return "optimizer state" if self.is_optimizers else "matrices" if len(self.shape) > 1 else "vectors"

    @property
    def finite(self) -> dict[int, float]:
        return {at: value for at, value in enumerate(self.values) if value is not None and math.isfinite(value)}

    @property
    def faults(self) -> list[int]:
        """The positions of NaN and infinity."""
        return [at for at, value in enumerate(self.values) if not math.isfinite(value or 0)]

    @property
    def logarithms(self) -> dict[int, float]:
        """Of the finite norms. Zero counts as half the smallest other, or every bias that starts there would lead."""
        finite = self.finite
        floor = math.log10(min(filter(None, finite.values()), default=1)) - math.log10(2)
        return {at: math.log10(value) if value else floor for at, value in finite.items()}

    @property
    def movement(self) -> float:
        """The powers of ten between the smallest norm and the largest."""
        found = self.logarithms.values()
        return max(found, default=0) - min(found, default=0)

    @property
    def jump(self) -> int | None:
        """The position at which the norm has changed by the largest factor."""
        changes = {at: abs(now - was) for (_, was), (at, now) in itertools.pairwise(self.logarithms.items())}
        return max(changes, key=changes.__getitem__) if any(changes.values()) else None


class Fault(NamedTuple):
    """The first checkpoint with a NaN or an infinity, and all that have one there."""

    at: int
    series: list[Series]


class Timeline:
    def __init__(self, root: str) -> None:
        self.root, self.points = root, list[Point]()
        self.metrics: dict[str, Series] = {}
        self.tensors: dict[str, Series] = {}

    def add(self, point: Point, numbers: dict[str, float], readings: dict[str, Reading], has_diverged: bool) -> None:
        """`has_diverged` is what the save found in the weights."""
        at, is_first = len(self.points), not self.tensors
        self.points.append(point)
        self.metrics |= {name: Series(name, [None] * at) for name in numbers if name not in self.metrics}
        for name, series in self.metrics.items():
            series.values.append(numbers.get(name))
        for name, reading in readings.items():
            if name not in self.tensors:
                may_be_mask = is_first and not (reading.is_weight or reading.is_optimizers or has_diverged)
                self.tensors[name] = Series(name, [None] * at, reading.is_optimizers, reading.shape)
                self.tensors[name].allowed = reading.inf if may_be_mask else 0
            series = self.tensors[name]
            if reading.shape != series.shape:
                series.shape, series.reshaped = reading.shape, [*series.reshaped, at]
                series.allowed = series.allowed and reading.inf
            series.values.append(
                math.nan if reading.nan else math.inf if reading.inf > series.allowed else reading.norm
            )
        for name in self.tensors.keys() - readings.keys():
            self.tensors[name].values.append(None)

    def ranked(self) -> list[Series]:
        """The tensors, those that moved most first."""
        return sorted(self.tensors.values(), key=lambda series: -series.movement)


def first_fault(among: list[Series]) -> Fault | None:
    at = min((at for series in among for at in series.faults), default=None)
    by_group = sorted(among, key=lambda series: list(_ROWS).index(series.group))
    return None if at is None else Fault(at, [series for series in by_group if at in series.faults])


def highlights(ranked: list[Series]) -> dict[str, list[Series]]:
    """By group: the tensors to show."""
    found = {}
    for title, most in _ROWS.items():
        group = [series for series in ranked if series.group == title]
        faulty = fault.series[:_FAULTY] if (fault := first_fault(group)) else []
        names = {series.name for series in faulty + [series for series in group[:most] if series.movement]}
        if shown := [series for series in group if series.name in names]:
            found[title] = shown
    return found
