"""How tensorkeep speaks to people: its logger, its warnings, and the wording that they share."""

import inspect
import logging
import warnings
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensorkeep.errors import CheckpointWarning

logger = logging.getLogger("tensorkeep")


class CallSite(NamedTuple):
    file: str
    line: int
    globals: dict[str, Any]


# On a thread of ours: the call that it works for.
started_by: ContextVar[CallSite | None] = ContextVar("started_by", default=None)


def call_site() -> CallSite:
    """The line of the program that has called into tensorkeep, whatever lies between that and here."""
    if site := started_by.get():
        return site
    caller = frame = inspect.currentframe()
    while frame and frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("tensorkeep.") or (frame is caller and module == "contextlib"):
            caller = frame.f_back
        frame = frame.f_back
    assert caller is not None
    return CallSite(caller.f_code.co_filename, caller.f_lineno, caller.f_globals)


def warn(message: str) -> None:
    """Warn through `warnings`, and also in the log of a program that keeps one."""
    # A key or a file's name may have lone surrogates, which a log's file cannot take.
    message = message.encode(errors="backslashreplace").decode()
    if logger.hasHandlers():
        logger.warning("%s", message)
    file, line, names = call_site()
    registry = names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, CheckpointWarning, file, line, names.get("__name__", "<string>"), registry)


def size_text(size: float) -> str:
    """`1490000000` as `1.49 GB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def some(items: Sequence[object], most: int = 8) -> str:
    """The first few of `items`, and how many more there are."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def ranks(numbers: Iterable[int]) -> str:
    return some([f"rank {number}" for number in numbers])
