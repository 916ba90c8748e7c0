"""`tensorkeep check`."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkeep.cli import output

if TYPE_CHECKING:
    from tensorkeep.check.procedure import Result

_EXIT_CODES = {"exact": 0, "inexact": 1, "nondeterministic": 1, "unsaved": 2, "failed": 2}
_MOST_PATHS = 8


def check(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python train.py --lr 3e-4")],
    stop: Annotated[
        int | None, typer.Option(min=1, metavar="STEP", help="Stop at the first save from this step on.  [default: 7]")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Compare at least so many steps after it.")] = 20,
    json: output.JsonOption = False,
) -> None:
    """Find out whether a training script resumes bit for bit.

    It stops the script, resumes it, and compares the result with an uninterrupted run. The script's checkpoints go to
    a temporary folder.

    Exits with 0 if it resumes exactly, 1 if it does not, and 2 if it never saved or could not run.
    """
    # Late, since it needs a POSIX system.
    from tensorkeep.check import procedure

    with _exit_on_signals(), _progress() as show:
        result = procedure.check(command, stop, steps, show)
    if json:
        output.as_json(result)
    else:
        _tell(result)
    raise typer.Exit(_EXIT_CODES[result.verdict])


def _tell(result: "Result") -> None:
    output.say(result.summary)
    for path in result.paths[:_MOST_PATHS]:
        output.say(f"  {path}")
    if len(result.paths) > _MOST_PATHS:
        output.say(f"  and {len(result.paths) - _MOST_PATHS} more")
    if any(result.ranks):
        output.say(f"Ranks that differ: {', '.join(map(str, result.ranks))}")
    for line in result.output.splitlines():
        output.say(f"  {line}")
    for cause in result.causes:
        output.say(f"Likely cause: {cause.text}")
    for path, why in result.inexact.items():
        output.say(f"The restore listed {path} as inexact: {why}")
    for note in result.notes:
        output.say(f"Note: {note}")


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """An exception ends the script and removes the temporary folder on its way."""
    before = {n: signal.signal(n, lambda number, _: sys.exit(128 + number)) for n in (signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """A line for each run on the terminal, if there is one."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.completed} steps"), TimeElapsedColumn()
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def show(title: str, done: int, total: int | None) -> None:
            if title not in tasks:
                for earlier in bars.tasks:
                    bars.update(earlier.id, total=earlier.completed)
                tasks[title] = bars.add_task(title, total=total)
            bars.update(tasks[title], completed=done)

        yield show
