"""Random generators of the user's own. The value codec stores them, and a restore sets the live one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep.format import generators
from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import PlainKind

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class GeneratorKind(PlainKind):
    is_filled = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, generators.Generator)

    def fill(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        restored = super().fill(live, stored, keys, matching)

        def finish() -> Any:
            if type(value := restored()) is not type(live):
                return value
            generators.set_state(live, generators.state_of(value))
            return live

        return finish
