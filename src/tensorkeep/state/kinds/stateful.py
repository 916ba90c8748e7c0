"""Any object with `state_dict()` and `load_state_dict()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorkeep.format.paths import Keys
from tensorkeep.state import names, weights, wrappers
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.portion import Portion

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


class StatefulKind(Kind):
    def matches(self, value: Any) -> bool:
        return wrappers.is_stateful(value)

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        if isinstance(value, dict):
            find_in(dict(value), keys)
        return not isinstance(value, dict)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        state = capture.survey.state_of(value)
        names.remember(value, state)
        capture.leaves.parameters.update(weights.held_by(value))
        return state

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        stored = matching.own_value(stored, keys)
        matching.visits.claim_object(live, stored, keys, matching)
        value = self.state_to_load(live, stored, keys, matching)

        def finish() -> Any:
            live.load_state_dict(value())
            return live

        return finish

    def state_to_load(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        """The argument of its `load_state_dict`."""
        return Portion(live, matching.survey.state_of(live), keys, matching).match(stored)
