"""Values that the value codec stores by itself, or refuses. A restore replaces them."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format import paths, tree, typed
from tensorkeep.format.paths import Keys
from tensorkeep.format.typed import Typed
from tensorkeep.state import classes, containers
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

    def check(self, value: Any, keys: Keys) -> Any:
        return value

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        stored = matching.own_value(stored, keys)
        if type(live) in tree.SCALARS:
            return self.rebuild(live, stored, keys, matching)
        return matching.visits.once(live, stored, keys, matching, lambda: self.fill(live, stored, keys, matching))

    def fill(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        """`restore`, once it is clear that no other stored value is meant for `live`."""
        value = matching.rebuild(live, stored, keys)
        return lambda: containers.overwrite(live, value())

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if isinstance(template, set | frozenset) and isinstance(stored, set | frozenset):
            members = containers.typed_keys(template)
            stored = type(stored)(members.get(item, item) for item in stored)
            if members:
                return matching.fresh(stored)
        return fresh(stored, keys, matching)


class EnumKind(PlainKind):
    """A member is stored as its value, and comes back as a member where the live state has one."""

    def matches(self, value: Any) -> bool:
        return isinstance(value, enum.Enum)

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if stored is None or type(stored) is Typed:
            return fresh(stored, keys, matching)
        member = next((m for m in type(template) if m.value == stored), None)
        if member is None and not (isinstance(template, enum.Flag) and isinstance(stored, int)):
            shown = paths.text(stored, repr)
            matching.report.problems[paths.join(keys)] = f"stored {shown}, which is no {type(template).__name__}"
        matching.report.matched += 1
        return lambda: type(template)(stored)


def fresh(stored: Any, keys: Keys, matching: Matching, device: torch.device | None = None) -> Finish:
    """A stored value for which the live state has no pattern. What cannot get its class back is inexact."""
    matching.report.inexact |= matching.classes.lost_within(keys)
    if type(stored) not in tree.SCALARS:
        _note_plain(stored, keys, matching)
    return matching.fresh(stored, device)


def _note_plain(node: Any, keys: Keys, matching: Matching) -> None:
    if type(node) is Typed and not typed.can_revive(node):
        matching.report.inexact[paths.join(keys)] = classes.reason(node.name, can_register=True)
        return
    for key, item in tree.children(node) or ():
        if isinstance(item, (dict, *tree.SEQUENCES)):
            _note_plain(item, (*keys, key), matching)


def unboxed(stored: Any, keys: Keys) -> tuple[Any, Keys]:
    """A stored value without the name of its class, and the place of that data."""
    if type(stored) is not Typed:
        return stored, keys
    return stored.data, (*keys, typed.VALUE) if stored.is_boxed else keys
