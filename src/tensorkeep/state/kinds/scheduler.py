"""Learning-rate schedulers. Their lists follow the optimizer's parameter groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.compat import optimizers
from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.state import wrappers
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.stateful import StatefulKind

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class SchedulerKind(StatefulKind):
    def matches(self, value: Any) -> bool:
        return isinstance(wrappers.bare(value), LRScheduler)

    def state_to_load(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        template = live.state_dict()
        return matching.rebuild(template, _adapted(wrappers.bare(live), template, stored, keys, matching), keys)


def _adapted(scheduler: LRScheduler, live: Any, stored: Any, keys: Keys, matching: Matching) -> Any:
    """The stored state, as the live scheduler needs it. Its `load_state_dict` would take any other's too."""
    if isinstance(live, dict) and isinstance(stored, dict):
        foreign, lacking = _public(stored.keys() - live.keys()), _public(live.keys() - stored.keys())
        if foreign and not all(matching.selection.excludes(paths.join((*keys, key))) for key in lacking):
            name = type(scheduler).__name__
            matching.report.problems[paths.join(keys)] = f"stored a scheduler with {foreign[0]}, wanted {name}"
    sources = matching.regrouped.get(id(wrappers.bare(getattr(scheduler, "optimizer", None))))
    return _regroup(live, stored, sources) if sources else stored


def _public(names: set[Any]) -> list[str]:
    # Older versions of torch have `verbose`.
    return sorted(str(name) for name in names if name != "verbose" and not str(name).startswith("_"))


def _regroup(live: Any, stored: Any, sources: list[int | None]) -> Any:
    """A scheduler's stored state with its lists in the order of the live optimizer's groups."""
    if isinstance(stored, list) and isinstance(live, list) and len(stored) == len(live):
        return [_regroup(mine, item, sources) for mine, item in zip(live, stored, strict=True)]
    if not isinstance(stored, dict) or not isinstance(live, dict):
        return stored
    result = dict(stored)
    for key, items in stored.items():
        mine = live.get(key)
        if key == optimizers.INNER_SCHEDULERS:
            result[key] = _regroup(mine, items, sources)
        elif (
            key in optimizers.PER_GROUP
            and isinstance(items, list)
            and isinstance(mine, list)
            and len(mine) == len(sources)
        ):
            pairs = zip(mine, sources, strict=True)
            result[key] = [own if at is None or at >= len(items) else items[at] for own, at in pairs]
    return result
