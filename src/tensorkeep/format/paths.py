"""Paths: how people name a place in a nested state, and patterns over them."""

import re
from collections.abc import Hashable, Iterable

Keys = tuple[Hashable, ...]

_PART = re.compile(r"((?:\\.|[^/\\]|\\$)*)(?:/|$)", re.DOTALL)
_ESCAPED = re.compile(r"\\([/\\])")


def text(key: Hashable) -> str:
    try:
        return str(key)
    except ValueError:
        # Python refuses to print an int of thousands of digits.
        return f"<long {type(key).__name__}>"


def escape(key: Hashable) -> str:
    return text(key).replace("\\", "\\\\").replace("/", "\\/")


def join(keys: Iterable[Hashable]) -> str:
    return "/".join(map(escape, keys))


def split(path: str) -> list[str]:
    """The keys of `path`, as text."""
    parts = []
    for match in _PART.finditer(path):
        parts.append(_ESCAPED.sub(r"\1", match[1]))
        if match[0] == match[1]:
            break
    return parts


def dotted(keys: Iterable[Hashable]) -> str:
    """The name of the parameter at `keys` inside an optimizer's state."""
    return ".".join(map(text, keys))


def covers(above: str, path: str) -> bool:
    return path == above or path.startswith(above + "/")


class Pattern:
    """A path in which `*` stands for any text. It covers what it matches and everything below."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f'a pattern is text such as "model/head.*", not {text!r}')
        self.text = text
        first, *rest = map(re.escape, text.split("*"))
        # Atomic groups take each middle part at its first place, so many stars cannot blow up.
        middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
        last = f".*{rest[-1]}" if rest else ""
        below = "" if text.endswith("/") and not text.endswith("\\/") else r"(?:\Z|/)"
        self._match = re.compile(first + middle + last + below, re.DOTALL).match

    def covers(self, path: str) -> bool:
        return self._match(path) is not None
