"""Enums, named tuples, records, parameters and objects are stored without their classes. A note tells of a lost one.

The note stands beside the values, where a reader of format version 1 passes over it.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from tensorkeep.format import paths, values
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state.selection import Selection

# Its key among the notes of a save, whose other keys are paths.
_KEY = None


def notes(encoder: values.Encoder) -> Tree:
    found = {"values": encoder.classes, "keys": encoder.key_classes}
    return {_KEY: found} if any(found.values()) else {}


def moved(notes: Tree, move: Callable[[str], str]) -> Tree:
    """The note, for a tree in which the value at each path has gone to `move(path)`."""
    tables = {part: _table(notes.get(_KEY), part, Selection(None, None, None)) for part in ("values", "keys")}
    return {_KEY: {part: {move(path): name for path, name in table.items()} for part, table in tables.items()}}


def reason(name: str, can_register: bool) -> str:
    """Why a value is inexact, and the way out."""
    other = ", or call tk.register_type for the class before you save and restore" * can_register
    return f"stored from a {name}, and restored as plain data; put an instance in that place of the state{other}"


class Classes:
    """The stored note, for the paths that a restore has selected and as it has renamed them. It never changes."""

    def __init__(self, notes: Tree, selection: Selection) -> None:
        of_values, of_keys = (_table(notes.get(_KEY), part, selection) for part in ("values", "keys"))
        self._of_keys = {
            path: f"had {name} keys or members, which are restored as plain data; put one such into it first"
            for path, name in of_keys.items()
        }
        self._all = self._of_keys | {path: reason(name, name != "Parameter") for path, name in of_values.items()}
        self._paths = sorted(self._all)

    def lost_within(self, keys: Keys) -> dict[str, str]:
        """By path, at `keys` or below: what is lost if the live state has no pattern there."""
        if not self._paths:
            return {}
        path = paths.join(keys)
        # "0" is the character after the slash.
        below = self._paths[bisect_left(self._paths, f"{path}/") : bisect_left(self._paths, f"{path}0")]
        return {place: self._all[place] for place in (path, *below) if place in self._all}

    def lost_at(self, keys: Keys) -> dict[str, str]:
        """The same for the value at `keys` and its keys, without its items."""
        path = paths.join(keys) if self._all else ""
        return {path: self._all[path]} if path in self._all else {}

    def lost_keys(self, keys: Keys) -> dict[str, str]:
        """The same for the keys of the dict at `keys` alone."""
        path = paths.join(keys) if self._of_keys else ""
        return {path: self._of_keys[path]} if path in self._of_keys else {}


def _table(note: Any, part: str, selection: Selection) -> dict[str, str]:
    table = note.get(part) if isinstance(note, dict) else None
    items = table.items() if isinstance(table, dict) else ()
    renamed = {selection.renaming.path(path): name for path, name in items if type(path) is type(name) is str}
    return {path: name for path, name in renamed.items() if selection.is_everything or not selection.excludes(path)}
