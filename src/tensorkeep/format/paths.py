"""Paths: how people name a place in a nested state, and patterns over them."""

import re
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable

Keys = tuple[Hashable, ...]

_PART = re.compile(r"((?:\\.|[^/\\]|\\$)*)(?:/|$)", re.DOTALL)
_ESCAPED = re.compile(r"\\([/\\])")
_FEW_PATTERNS = 8


def text(key: object, show: Callable[[object], str] = str) -> str:
    try:
        return show(key)
    except ValueError:
        # Python refuses to print an int of thousands of digits.
        return f"<long {type(key).__name__}>"


def escape(key: Hashable) -> str:
    return text(key).replace("\\", "\\\\").replace("/", "\\/")


def join(keys: Iterable[Hashable]) -> str:
    return "/".join(map(escape, keys))


def split(path: str) -> list[str]:
    """The keys of `path`, as text."""
    if "\\" not in path:
        return path.split("/")
    parts = []
    for match in _PART.finditer(path):
        parts.append(_ESCAPED.sub(r"\1", match[1]))
        if match[0] == match[1]:
            break
    return parts


def dotted(keys: Iterable[Hashable]) -> str:
    """The name of the parameter at `keys` inside an optimizer's state."""
    return ".".join(map(text, keys))


def spellings(keys: Keys) -> tuple[str, str, str]:
    """The names that an optimizer's state may have for the parameter at `keys`. Each tells more apart than the last."""
    return dotted(keys), join(keys), repr(keys)


def names(places: Iterable[Keys]) -> dict[Keys, str]:
    """For each place the first of its spellings that is no other's, as the dotted one may be if keys have dots."""
    found = {keys: dotted(keys) for keys in places}
    for level in (1, 2):
        if len(counts := Counter(found.values())) < len(found):
            found |= {keys: spellings(keys)[level] for keys, name in found.items() if counts[name] > 1}
    return found


class Pattern:
    """A path in which `*` stands for any text. It covers what it matches and everything below."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f'a pattern is text such as "model/head.*", not {text!r}')
        self.text = text
        # What stands between the stars.
        self.pieces = text.split("*")
        # A match ends with a key. With a slash after both, that needs no case of its own.
        self._end = "" if text.endswith("/") and not text.endswith("\\/") else "/"
        self._first, *self._rest = (text + self._end).split("*")

    def covers(self, path: str) -> bool:
        path += self._end
        if not path.startswith(self._first):
            return False
        at = len(self._first)
        for piece in self._rest:
            if (at := path.find(piece, at)) < 0:
                return False
            at += len(piece)
        return True


class PatternSet:
    """Finds the patterns that cover a path without trying them all. It never changes, so any thread may use it."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.patterns = list(patterns)
        counts = Counter(piece for pattern in self.patterns for piece in set(pattern.pieces))
        # Each is filed under its rarest piece, which a path that it covers must have at its start or within.
        self._at_start: dict[str, list[Pattern]] = {}
        self._within: dict[str, list[Pattern]] = {}
        for pattern in self.patterns:
            piece = min(pattern.pieces, key=counts.__getitem__)
            (self._at_start if piece == pattern.pieces[0] else self._within).setdefault(piece, []).append(pattern)
        self._start_lengths, self._lengths = set(map(len, self._at_start)), set(map(len, self._within))

    def __len__(self) -> int:
        return len(self.patterns)

    def covering(self, path: str) -> list[Pattern]:
        candidates = self.patterns
        if len(candidates) > _FEW_PATTERNS:
            starts = {path[:n] for n in self._start_lengths}
            pieces = {path[at : at + n] for n in self._lengths for at in range(len(path) - n + 1)}
            candidates = [pattern for start in starts for pattern in self._at_start.get(start, ())]
            candidates += [pattern for piece in pieces for pattern in self._within.get(piece, ())]
        return [pattern for pattern in candidates if pattern.covers(path)]


def is_within(keys: Keys, places: Container[Keys]) -> bool:
    """Whether `keys` is one of `places`, or below one."""
    return any(keys[:depth] in places for depth in range(len(keys) + 1))
