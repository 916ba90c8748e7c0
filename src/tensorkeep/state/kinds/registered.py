"""Instances of the classes of `register_type`. The value codec stores them, and a restore makes new ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep.format import typed
from tensorkeep.format.paths import Keys
from tensorkeep.format.typed import Typed
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import PlainKind, fresh, unboxed

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class RegisteredKind(PlainKind):
    def matches(self, value: Any) -> bool:
        return type(value) in typed.registered

    def check(self, value: Any, keys: Keys) -> Any:
        return None

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        return self.rebuild(live, matching.own_value(stored, keys), keys, matching)

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        to_state, from_state = typed.registered[type(template)]
        if type(stored) is Typed and stored.name != typed.name_of(type(template)) and typed.can_revive(stored):
            return fresh(stored, keys, matching)
        own = to_state(template)
        # A dict without a class is from before the registration. Anything else was no instance.
        if type(stored) is not Typed and not (isinstance(stored, dict) and isinstance(own, dict)):
            return fresh(stored, keys, matching)
        data = matching.rebuild(own, *unboxed(stored, keys))
        return lambda: from_state(data())
