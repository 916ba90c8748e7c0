"""A value that brings its note along, as the weights of an import bring their config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkeep.format import paths
from tensorkeep.format.notes import Note
from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Kind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture


@dataclass(frozen=True)
class Noted:
    value: Any
    note: Note


class NotedKind(Kind):
    """It is only ever saved."""

    is_object = False

    def matches(self, value: Any) -> bool:
        return isinstance(value, Noted)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        capture.notes[paths.join(keys)] = value.note
        return value.value
