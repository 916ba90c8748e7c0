"""A value that brings its note along, as the weights of an import bring their config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkeep.format import paths, tree
from tensorkeep.format.notes import Note, Notes
from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Kind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture


@dataclass(frozen=True)
class Noted:
    value: Any
    note: Note


def with_notes(node: Any, notes: Notes, keys: Keys = ()) -> Any:
    """A copy of the tree, with each note on the value at its path."""
    if (items := tree.children(node)) is None:
        return node
    made = tree.like(node, [(key, with_notes(item, notes, (*keys, key))) for key, item in items])
    return Noted(made, note) if keys and (note := notes.get(paths.join(keys))) else made


class NotedKind(Kind):
    """It is only ever saved."""

    is_object = False

    def matches(self, value: Any) -> bool:
        return isinstance(value, Noted)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        capture.notes[paths.join(keys)] = value.note
        return value.value
