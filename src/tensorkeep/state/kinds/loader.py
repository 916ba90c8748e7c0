"""Data loaders. Only one from `tk.resumable`, or with a `state_dict()` of its own, knows its position."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from tensorkeep.data import Resumable
from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import PlainKind
from tensorkeep.state.kinds.stateful import StatefulKind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


class LoaderKind(StatefulKind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Resumable)

    def state_to_load(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        path = paths.join(keys)
        matching.self_checked.append(path)
        try:
            if why := live.review(stored):
                matching.report.inexact[path] = why
        except MismatchError as error:
            matching.report.problems[path] = str(error)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            matching.report.problems[path] = f"what is stored is not the state of a loader: {error!r}"
        return matching.fresh(stored)


class BareLoaderKind(PlainKind):
    is_object = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, DataLoader)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        raise _refusal(keys)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        raise _refusal(keys)


def _refusal(keys: Keys) -> UnsupportedError:
    return UnsupportedError(
        f"{paths.join(keys)} is a DataLoader, which does not know its position. Wrap it in tk.resumable(...)."
    )
