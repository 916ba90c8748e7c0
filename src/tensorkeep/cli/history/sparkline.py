"""A row of numbers as a row of bars."""

import math
import statistics
from collections.abc import Sequence

BARS, FAULT, ABSENT = "▁▂▃▄▅▆▇█", "!", "·"


def is_wide(values: Sequence[float]) -> bool:
    """Whether the finite `values` need a logarithmic scale."""
    return min(values, default=-1) >= 0 and max(values) > 20 * min(filter(None, values), default=math.inf)


def sparkline(values: Sequence[float | None], width: int) -> str:
    """If there are more values than columns, each column shows the one that is furthest from the median."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    floor = min(filter(None, finite)) if is_wide(finite) else None

    def height(value: float) -> float:
        # Halves, so that no difference overflows.
        return value / 2 if floor is None else math.log(max(value, floor))

    heights = [height(value) for value in finite] or [0]
    low, span, median = min(heights), max(heights) - min(heights), statistics.median(heights)

    def bar(column: Sequence[float | None]) -> str:
        if not (present := [value for value in column if value is not None]):
            return ABSENT
        if not all(map(math.isfinite, present)):
            return FAULT
        chosen = max(map(height, present), key=lambda one: abs(one - median))
        return BARS[round((chosen - low) / span * (len(BARS) - 1)) if span else 0]

    count = min(width, len(values))
    return "".join(bar(values[len(values) * at // count : len(values) * (at + 1) // count]) for at in range(count))
