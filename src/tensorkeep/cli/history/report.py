"""A timeline as text for a terminal, and as data for programs."""

import math
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from rich.cells import cell_len

from tensorkeep.cli import output
from tensorkeep.cli.history.sparkline import ABSENT, FAULT, sparkline
from tensorkeep.cli.history.timeline import Fault, Point, Series, Timeline, first_fault, highlights
from tensorkeep.runtime import log

# The columns of a sparkline: the fewest, those that a name must leave it, and the most.
_NARROWEST, _USUAL, _WIDEST = 8, 24, 60


def say(timeline: Timeline, is_whole: bool) -> None:
    """`is_whole` is whether all tensors were asked for."""
    points, ranked, metrics = timeline.points, timeline.ranked(), list(timeline.metrics.values())
    sections = ({"metrics": metrics} if metrics else {}) | highlights(ranked)
    rows: list[list[Any]] = []
    for title, shown in sections.items():
        more = ["", ""] if shown is metrics else ["moved", "most at"]
        rows += [[""] * 7, [title, "" if shown is metrics else "norm", "first", "last", *more, ""]]
        rows += [_row(series, points, is_norm=shown is not metrics) for series in shown]
    output.say(f"{timeline.root}: {span(points)}")
    width, drawn = _table(rows, len(points)) if rows else (len(points), "")
    print()
    legend = [f"{mark} {what}" for mark, what in ((FAULT, "NaN or infinity"), (ABSENT, "no value")) if mark in drawn]
    legend += [f"up to {math.ceil(len(points) / width)} checkpoints to a column"] * (len(points) > width)
    moved = sum(series.movement > 0 for series in ranked)
    output.say(
        f"The norms of {moved} of {len(ranked)} floating tensors moved." + f" ({'; '.join(legend)})" * bool(legend)
    )
    for line in findings(timeline, ranked, is_whole):
        output.say(line)


def _table(rows: list[list[Any]], count: int) -> tuple[int, str]:
    """Returns the width of the sparklines, and all their characters.

    A name that leaves too little room for the rest of its row gets a line of its own, so that it can still be copied.
    """
    names = [output.plain(row[0]) for row in rows]
    figures = sum(max(cell_len(output.plain(row[at])) for row in rows) + 2 for at in range(2, 7))
    room = shutil.get_terminal_size((sys.maxsize, 0)).columns - figures - 2
    longest = max((size for size in map(cell_len, names) if size + max(min(count, _USUAL), 4) <= room), default=0)
    width = min(max(room - longest, _NARROWEST), _WIDEST)
    cells = [[sparkline(cell, width) if isinstance(cell, list) else cell for cell in row[1:]] for row in rows]
    lines = output.aligned([name * (cell_len(name) <= longest), *row] for name, row in zip(names, cells, strict=True))
    for name, line in zip(names, lines, strict=True):
        print(line if cell_len(name) <= longest else f"{name}\n{line}")
    return width, "".join(row[0] for row in cells)


def span(points: list[Point]) -> str:
    if len(points) == 1:
        return f"1 checkpoint, {points[0].name}"
    return f"{len(points)} checkpoints, {points[0].name} to {points[-1].name}"


def _row(series: Series, points: list[Point], is_norm: bool) -> list[Any]:
    """The sparkline's place has the values, since its width depends on all rows."""
    finite, jump = list(series.finite.values()), series.jump if is_norm else None
    ends = [f"{value:.4g}" for value in finite[:1] + finite[-1:]] or ["", ""]
    moved = ["", ""] if jump is None else [factor(series.movement), points[jump].name]
    notes = [f"new shape at {points[at].name}" for at in series.reshaped[:1]]
    for at in series.faults[:1]:
        notes.insert(0, f"{'NaN' if math.isnan(series.values[at] or 0) else 'inf'} at {points[at].name}")
    return [f"  {series.name}", series.values, *ends, *moved, ", ".join(notes)]


def factor(powers: float) -> str:
    if powers >= 3:
        return f"{10 ** (powers % 1):.1f}e{int(powers)}x"
    return f"{10**powers:.3g}x" if powers > 0.3 else f"{100 * math.expm1(powers * math.log(10)):.3g}%"


def findings(timeline: Timeline, ranked: list[Series], is_whole: bool) -> Iterator[str]:
    points = timeline.points
    if masks := [series.name for series in ranked if series.allowed]:
        yield f"Infinities that were there from the start, as a mask's are, do not count: {log.some(masks, 3)}."
    if fault := first_fault(list(timeline.metrics.values())):
        names = log.some([series.name for series in fault.series], 3)
        yield f"The first NaN or infinity in a metric is at {points[fault.at].name}: {names}."
    if not (fault := first_fault(ranked)):
        is_partial = not is_whole or any(point.problem for point in points)
        yield f"No tensor{' that was read' * is_partial} has a NaN or an infinity."
        return
    names = log.some([series.name for series in fault.series], 3)
    yield f"The first NaN or infinity in a tensor is at {points[fault.at].name}: {names}."
    if sound := [point for point in points[: fault.at] if not point.problem]:
        yield f"The last checkpoint before it is {sound[-1].path}"


def data(timeline: Timeline) -> dict[str, Any]:
    points, ranked = timeline.points, timeline.ranked()

    def first(fault: Fault | None) -> dict[str, Any] | None:
        if fault is None:
            return None
        return {"path": points[fault.at].path, "step": points[fault.at].step, "names": [s.name for s in fault.series]}

    return {
        "root": timeline.root,
        "checkpoints": [point._asdict() for point in points],
        "metrics": [{"name": s.name, "values": s.values, "nonfinite": s.faults} for s in timeline.metrics.values()],
        "tensors": [{"path": s.name, "norms": s.values, "nonfinite": s.faults, "reshaped": s.reshaped} for s in ranked],
        "first_nonfinite": {
            "metrics": first(first_fault(list(timeline.metrics.values()))),
            "tensors": first(first_fault(ranked)),
        },
    }
