"""Learning-rate schedulers. Their lists follow the optimizer's parameter groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.compat import optimizers
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.state import given, wrappers
from tensorkeep.state.given import UNKNOWN
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.optimizer.replaced import change, stored_given
from tensorkeep.state.kinds.stateful import StatefulKind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching

_FUNCTIONS = "lr_lambdas"


class SchedulerKind(StatefulKind):
    def matches(self, value: Any) -> bool:
        return isinstance(wrappers.bare(value), LRScheduler)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        if settings := given.first_seen(value):
            capture.given[paths.join(keys)] = settings
        return optimizers.without_code(super().capture(value, keys, capture))

    def state_to_load(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        scheduler, template = wrappers.bare(live), optimizers.without_code(live.state_dict())
        _check_kind(scheduler, template, stored, keys, matching)
        if sources := _sources(scheduler, matching):
            stored = _regroup(template, stored, sources)
            _add_functions(scheduler, len(sources), keys, matching)
        _note_replaced(scheduler, stored, keys, matching)
        return matching.rebuild(template, stored, keys)

    def restore_last(self, entry: Any, keys: Keys, matching: Matching) -> list[Finish]:
        scheduler = wrappers.bare(entry)
        sources = _sources(scheduler, matching)
        is_mixed = None in sources and not matching.is_excluded(keys)
        return [lambda: optimizers.set_last_rates(scheduler)] if is_mixed else []


def _sources(scheduler: LRScheduler, matching: Matching) -> list[int | None]:
    return matching.regrouped.get(id(wrappers.bare(getattr(scheduler, "optimizer", None))), [])


def _check_kind(scheduler: LRScheduler, live: Any, stored: Any, keys: Keys, matching: Matching) -> None:
    """Its `load_state_dict` would take any other's state too."""
    if isinstance(live, dict) and isinstance(stored, dict):
        foreign, lacking = _public(stored.keys() - live.keys()), _public(live.keys() - stored.keys())
        if foreign and not all(matching.selection.excludes(paths.join((*keys, key))) for key in lacking):
            name = type(scheduler).__name__
            matching.report.problems[paths.join(keys)] = f"stored a scheduler with {foreign[0]}, wanted {name}"


def _public(names: set[Any]) -> list[str]:
    # Older versions of torch have `verbose`.
    return sorted(name for name in map(paths.text, names) if name != "verbose" and not name.startswith("_"))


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
        elif key in optimizers.PER_GROUP and isinstance(items, list) and isinstance(mine, list):
            # A group that keeps its live rate still goes on with what its function has counted.
            is_in_order = len(items) == len(sources) and all(at in (None, own) for own, at in enumerate(sources))
            if len(mine) <= len(sources) and not (key == _FUNCTIONS and is_in_order):
                result[key] = _in_order(mine, items, sources)
    return result


def _in_order(mine: list[Any], stored: list[Any], sources: list[int | None]) -> list[Any]:
    """A scheduler may have no item for a group that was added after it was made."""
    items = []
    for position, at in enumerate(sources):
        if at is not None and at < len(stored):
            items.append(stored[at])
        elif position < len(mine):
            items.append(mine[position])
        else:
            break
    return items


def _add_functions(scheduler: Any, groups: int, keys: Keys, matching: Matching) -> None:
    """A `LambdaLR` needs a function for each group that the restore adds, and code is not stored."""
    for at, inner in enumerate(getattr(scheduler, optimizers.INNER_SCHEDULERS, ())):
        _add_functions(inner, groups, (*keys, optimizers.INNER_SCHEDULERS, at), matching)
    if (functions := getattr(scheduler, _FUNCTIONS, None)) and len(functions) < groups:
        matching.early.append(lambda: functions.extend(functions[-1:] * (groups - len(functions))))
        matching.report.inexact[paths.join((*keys, _FUNCTIONS))] = (
            "a group that was added gets the last function; if it had another, add both before the restore"
        )


def _note_replaced(scheduler: LRScheduler, stored: Any, keys: Keys, matching: Matching) -> None:
    given.remember([scheduler])
    current, then = given.settings(scheduler), stored_given(keys, matching, "last_epoch")
    for path, mine in (given.first_seen(scheduler) or current).items():
        *_, key = parts = path.split("/")
        # The optimizer tells of the base rates, which its groups have too.
        if not (found := tree.find(stored, parts)) or (key == "base_lrs" and _sources(scheduler, matching)):
            continue
        value = given.plain(found[0])
        if key in optimizers.PER_GROUP and isinstance(value, list) and isinstance(mine, list):
            value = value[: len(mine)]
        if value in (mine, current.get(path)):
            continue
        # Other people's schedulers may change their own rates as they go, but hardly their lengths.
        is_constant = (
            value is not UNKNOWN and key != _FUNCTIONS and (wrappers.is_torchs(scheduler) or type(mine) is int)
        )
        if then[path] != mine if path in then else is_constant:
            matching.report.replaced[f"{paths.join(keys)}/{path}"] = change(mine, value)
