"""`PerRank`: what it holds is stored for each rank, and is never mixed with what other ranks stored."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import containers
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.kinds.megatron import MegatronModuleKind
from tensorkeep.state.modules import ModuleView
from tensorkeep.state.wrappers import PerRank

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey


class PerRankKind(Kind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, PerRank)

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        find_in(value.obj, keys)
        return True

    def survey(self, entry: Any, keys: Keys, survey: Survey) -> None:
        # Megatron's modules would say what their tensors are parts of.
        for module in survey.within(entry.obj):
            if MegatronModuleKind().matches(module):
                survey.views[id(module)] = ModuleView(module)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        capture.leaves.per_rank.append(keys)
        return value.obj

    def check(self, value: Any, keys: Keys) -> Any:
        return value.obj

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        matching.per_rank.add(keys)
        inner = matching.restore(live.obj, stored, keys)
        return lambda: live if (value := inner()) is live.obj else PerRank(value)


def unmix(live: dict[Any, Any], stored: Tree, own: Callable[[], Any]) -> None:
    """Give each `PerRank` what one rank stored, without what only the others had."""

    def below(name: Any) -> Any:
        return node.get(name) if isinstance(node := own(), dict) else None

    for key, item in live.items():
        if isinstance(stored.get(name := containers.stored_key(key)), dict):
            if isinstance(item, PerRank) and (mine := below(name)) is not None:
                stored[name] = mine
            elif isinstance(item, dict):
                unmix(item, stored[name], partial(below, name))
