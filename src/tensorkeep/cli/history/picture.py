"""A timeline as a picture. It needs matplotlib."""

import itertools
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tensorkeep.cli import output
from tensorkeep.cli.history import report
from tensorkeep.cli.history.sparkline import is_wide
from tensorkeep.cli.history.timeline import Series, Timeline, first_fault, highlights
from tensorkeep.storage.files import explained

_MOST_METRICS, _LONGEST_NAME = 6, 70
# Matplotlib's own arithmetic overflows near the limits of a float.
_LARGEST = 1e100
_RED = "#d1242f"
# Red is kept for NaN.
_COLORS = "#1f77b4 #ff7f0e #2ca02c #9467bd #8c564b #e377c2 #17becf #bcbd22 #7f7f7f #393b79 #637939 #e7ba52 #000000"


def checked(file: Path) -> Path:
    """`file`, once it is seen that a picture can go there. The reading that comes first may take long."""
    file = file.expanduser()
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg", ".svg", ".pdf"):
        raise ValueError(f"The name of a plot ends in its format, such as .png, .svg or .pdf, and {file} does not.")
    if not file.parent.is_dir():
        raise ValueError(f"There is no folder {file.parent} for the plot to go in.")
    return file


def draw(timeline: Timeline, file: Path) -> None:
    points, ranked = timeline.points, timeline.ranked()
    steps = [point.step for point in points if point.step is not None]
    by_step = len(steps) == len(points) and all(a < b for a, b in itertools.pairwise(steps))
    places = steps if by_step else list(range(1, len(points) + 1))
    metrics = sorted(timeline.metrics.values(), key=lambda series: not series.faults)[:_MOST_METRICS]
    norms = highlights(ranked)
    heights = [1.3] * len(metrics) + [1.2 + 0.17 * len(shown) for shown in norms.values()] or [1]
    fault = first_fault(ranked) or first_fault(list(timeline.metrics.values()))
    # A name may have dollar signs in it.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(12, 1 + sum(heights)), dpi=130, layout="constrained")
        panels = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
        for axes, series in zip(panels, metrics, strict=False):
            _panel(axes, series.name, [series], places, is_norm=False)
        for axes, (title, shown) in zip(panels[len(metrics) :], norms.items(), strict=False):
            _panel(axes, f"{title}: the norms that moved most, relative to their first", shown, places, is_norm=True)
        for axes in panels if fault else ():
            axes.axvline(places[fault.at if fault else 0], color=_RED, linestyle="--", linewidth=1)
        panels[-1].set_xlabel("step" if by_step else "checkpoint, in the order of saving")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        panels[-1].update_datalim([(places[0], 1), (places[-1], 1)], updatey=False)
        panels[-1].autoscale_view()
        lines = [f"{_short(timeline.root)}: {report.span(points)}"]
        if fault:
            first, others = fault.series[0].name, len(fault.series) - 1
            more = f" and {others} more" * bool(others)
            lines.append(f"First NaN or infinity (red) at {points[fault.at].name}: {_short(first)}{more}")
        figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=11)
        with explained("write", file):
            figure.savefig(file)


def _panel(axes: Axes, title: str, shown: list[Series], places: list[int], is_norm: bool) -> None:
    lines, drawn = [], []
    for series, color in zip(shown, itertools.cycle(_COLORS.split())):
        finite = series.finite
        unit = next(filter(None, finite.values()), 1) if is_norm else 1
        values = [max(min(value / unit, _LARGEST), -_LARGEST) for value in finite.values()]
        marker = "." if len(values) <= 100 else ""
        lines += axes.plot([places[at] for at in finite], values, color=color, linewidth=1.2, marker=marker, ms=4)
        drawn += values
        if faults := [places[at] for at in series.faults]:
            top = axes.get_xaxis_transform()
            axes.plot(faults, [0.96] * len(faults), "x", color=_RED, markersize=4, transform=top)
    if is_wide(drawn):
        axes.set_yscale("log", nonpositive="mask")
        # The usual labels are in TeX's notation, which is turned off.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    if is_norm:
        axes.legend(lines, [_short(s.name) for s in shown], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title(_short(title), loc="left", fontweight="bold", fontsize=10)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _short(name: str) -> str:
    text = output.plain(name)
    return text if len(text) <= _LONGEST_NAME else f"...{text[3 - _LONGEST_NAME :]}"
