"""Tables of measurements, and of targets met or missed."""

import os
import platform
from dataclasses import dataclass

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

# A fixed width: a narrow terminal may wrap a table, but no figure is cut short.
_console = Console(markup=False, highlight=False, width=140)


def seconds(value):
    return f"{value:.2f} s" if abs(value) >= 1 else f"{value * 1e3:.{0 if abs(value) >= 0.1 else 1}f} ms"


def mebibytes(value):
    return f"{value / 2**20:,.0f} MiB"


def times(value):
    return f"{value:.3g}x"


@dataclass(frozen=True)
class Target:
    """`value` must be at most `limit`. It is `None` where a contender that it needs did not run."""

    measure: str
    value: float | None
    limit: float
    show: object = times


def ratio(values, name, *others):
    """`name`'s value over the least of the others', or `None` if either side did not run or noise has left nothing."""
    rivals = [values[other] for other in others if other in values]
    return values[name] / min(rivals) if name in values and min(rivals, default=0) > 0 else None


def heading(title):
    cores = len(os.sched_getaffinity(0))
    _console.print(f"\n{title}", style="bold")
    _console.print(f"{cores} cores, {platform.machine()}, torch {torch.__version__}", style="dim")


def note(text):
    _console.print(text, style="dim")


def table(header, rows):
    """Print rows of text, with every column but the first to the right."""
    columns = [Column(title, justify="right" if i else "left") for i, title in enumerate(header)]
    grid = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        grid.add_row(*row)
    _console.print(grid)


def measures(names, rows):
    """Print a column for each name, from rows of `(title, values by name, format)`."""
    table(
        ["", *(name.replace("tensorkeep-", "tensorkeep\n-") for name in names)],
        [[title, *(show(values[n]) if n in values else "" for n in names)] for title, values, show in rows],
    )


def targets(targets):
    table(["target", "at most", "measured", ""], map(_verdict, targets))


def _verdict(target):
    if target.value is None:
        return target.measure, target.show(target.limit), "", Text("not run", "dim")
    verdict = Text("met", "green") if target.value <= target.limit else Text("MISSED", "bold red")
    return target.measure, target.show(target.limit), target.show(target.value), verdict
