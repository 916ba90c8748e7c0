"""What the commands share: their common arguments, tables, JSON and progress bars."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec
import typer
from rich.cells import cell_len

from tensorkeep.run.choose import Which
from tensorkeep.run.keep import Best

PathArgument = Annotated[str, typer.Argument(metavar="PATH", help="A checkpoint, or a root for its newest.")]
RootArgument = Annotated[str, typer.Argument(metavar="ROOT", help="The folder or URL that a run saves to.")]
OnlyOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Only these paths, such as 'model/*.weight'. May be repeated."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
WHICH_FORMS = "a step (1200), a tag (warmup-end), or the best by a metric (val_loss:min, accuracy:max)"
WhichOption = Annotated[
    str | None, typer.Option("--which", metavar="WHICH", help=f"Of a root, take this checkpoint: {WHICH_FORMS}.")
]


def which(text: str | None) -> Which:
    """`tag:` goes before a tag that would pass for a step or a metric."""
    if text is None:
        return None
    if text.startswith("tag:"):
        return text.removeprefix("tag:")
    return int(text) if text.isdecimal() else best(text) or text


def best(text: str, count: int = 1) -> Best | None:
    """`None` unless `text` is like `val_loss:min`."""
    metric, _, mode = text.rpartition(":")
    if not metric or mode.lower() not in ("min", "max"):
        return None
    return Best(metric, "min" if mode.lower() == "min" else "max", count)


def plain(text: object) -> str:
    """Names come from files. Control characters in them are shown, not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(text: object) -> None:
    print(plain(text))


def complain(text: str) -> None:
    print(*map(plain, text.split("\n")), sep="\n", file=sys.stderr)


def as_json(value: object) -> None:
    """NaN and infinities, which JSON lacks, come out as null. All but printable ASCII is escaped."""
    finite = json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2))


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing is cut or wrapped, so that a path can be copied and a line found with grep."""
    for line in aligned((titles, *rows)):
        print(line)


def aligned(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True)).rstrip()


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar of bytes on the terminal, if there is one. Yields the call that moves it on."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(plain(title), total=total)
        yield lambda size: bar.advance(task, size)
