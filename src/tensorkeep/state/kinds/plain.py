"""Values that the value codec stores by itself, or refuses. A restore replaces them."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.state import containers
from tensorkeep.state.kinds.kind import Finish, Kind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


class PlainKind(Kind):
    is_object = False

    def matches(self, value: Any) -> bool:
        return True

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        return value

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        value = matching.rebuild(live, matching.own_value(stored, keys), keys)
        return lambda: containers.overwrite(live, value())

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if isinstance(template, set | frozenset) and isinstance(stored, set | frozenset):
            typed = containers.typed_keys(template)
            stored = type(stored)(typed.get(item, item) for item in stored)
        return matching.fresh(stored)


class EnumKind(PlainKind):
    """A member is stored as its value, and comes back as a member where the live state has one."""

    def matches(self, value: Any) -> bool:
        return isinstance(value, enum.Enum)

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if stored is None:
            return matching.fresh(stored)
        member = next((m for m in type(template) if m.value == stored), None)
        if member is None and not (isinstance(template, enum.Flag) and isinstance(stored, int)):
            matching.report.problems[paths.join(keys)] = f"stored {stored!r}, which is no {type(template).__name__}"
        matching.report.matched += 1
        return lambda: type(template)(stored)
