"""What each kind of live object has to say for itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from tensorkeep.format.paths import Keys

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey


# Completes the restore of one live value, and returns what belongs in its place.
Finish = Callable[[], Any]


class Kind:
    """How one sort of live object is saved and restored. A kind has no state, so any thread may use it.

    A new kind needs `matches`, `capture` and `restore`. The other methods have defaults.
    """

    # An object is never replaced by a restore, and so neither is a container that holds one.
    is_object = True
    # A tensor or a generator is filled in place, as long as its container has the stored keys.
    is_filled = False
    # It has `containers.children`, which may be objects or be filled in their turn.
    holds_items = False
    # It does not count as missing when nothing is stored for it. `restore` is given `HOLE` then.
    is_optional = False

    def matches(self, value: Any) -> bool:
        raise NotImplementedError

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        """What is stored in the stead of `value`, and is captured in turn. `value` itself goes to the value codec."""
        raise NotImplementedError

    def check(self, value: Any, keys: Keys) -> Any:
        """Raise if `value` can never be stored, without calling its code. Returns what to check in its stead."""
        return None

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        """Match `stored` to `live` without touching it. What does not fit goes to `matching.refuse`."""
        raise NotImplementedError

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        """Like `restore`, for a value in a `state_dict()`, which only shows what `load_state_dict` expects."""
        return self.restore(template, stored, keys, matching)

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        """Whether `value` is an entry of the survey. One that only holds entries hands them to `find_in`."""
        return self.is_object

    def survey(self, entry: Any, keys: Keys, survey: Survey) -> None:
        """Tell the survey what other entries must know of this one, before a save or a restore."""

    def restore_first(self, entry: Any, keys: Keys, matching: Matching) -> None:
        """Match what the other entries depend on, before any of them."""

    def restore_last(self, entry: Any, keys: Keys, matching: Matching) -> list[Finish]:
        """What is left to do once all the state's own entries are restored."""
        return []

    def optimizers(self, entry: Any, keys: Keys) -> list[Optimizer]:
        """Those whose steps can be watched."""
        return []

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        """Its tensors, each with about how many bytes this rank will write for it. Staging memory is sized by it."""
        return ()
