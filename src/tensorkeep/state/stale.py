"""`{"optim": optim.state_dict()}`: a dict that was taken once, and has not kept up with the object that it is from.

Such a dict does not refer to its object, but it shares values with it. So the object is looked for among all of its
class, and remembered: a program that passes a fresh dict to each save pays for one search.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.format import paths, tree
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log
from tensorkeep.state import wrappers

if TYPE_CHECKING:
    from tensorkeep.state.survey import Survey

# By the optimizers and schedulers that searches have found: the paths that have been warned of.
_known = WeakIdKeyDictionary()


def warn(survey: Survey) -> None:
    """Warn once of each stale `state_dict()` in a state that is being saved."""
    for keys, held in survey.state_dicts:
        path = paths.join(keys)
        if tree.is_optimizer(held) and (members := held["param_groups"] and held["param_groups"][0]["params"]):
            if type(members[0]) is int:
                _check(path, Optimizer, partial(_is_from_optimizer, held, survey), partial(_has_kept_up, held), survey)
        elif "last_epoch" in held and any(isinstance(value, list) for value in held.values()):
            _check(path, LRScheduler, partial(_is_from_scheduler, held), partial(_is_at_epoch, held), survey)


def _check(
    path: str, kind: type, is_source: Callable[[Any], bool], is_current: Callable[[Any], bool], survey: Survey
) -> None:
    def sources() -> list[Any]:
        return [other for other in list(_known) if isinstance(other, kind) and is_source(other)]

    if any(path in _known[source] or is_current(source) for source in sources()):
        return
    classes = _subclasses(kind)
    for other in gc.get_referrers(*classes):
        if type(other) in classes:
            _known.setdefault(other, set())
    # Beside the object itself, an old state of it is kept on purpose.
    saved = {id(wrappers.bare(entry)) for _, entry in survey.entries}
    if (found := sources()) and not any(id(source) in saved or is_current(source) for source in found):
        _known[found[0]].add(path)
        name = type(found[0]).__name__
        log.warn(
            f"{path} is a state_dict() that was taken earlier. Its {name} has gone on since, so this save stores an "
            f"out-of-date state. Put the {name} itself in the state."
        )


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


def _is_from_optimizer(held: Tree, survey: Survey, optimizer: Optimizer) -> bool:
    # One whose constructor has failed has no groups.
    groups, first = vars(optimizer).get("param_groups"), held["param_groups"][0]
    if not groups or len(groups[0]["params"]) != len(first["params"]):
        return False
    parameters = [parameter for group in groups for parameter in group["params"]]
    for at, moments in held["state"].items():
        if isinstance(moments, dict) and at in range(len(parameters)):
            live = optimizer.state.get(parameters[at], {})
            return any(isinstance(m, torch.Tensor) and m is live.get(key) for key, m in moments.items())
    # Without moments only the settings are shared, and other optimizers may have been given the same constants.
    shared = [key for key, value in first.items() if isinstance(value, float | tuple | torch.Tensor)]
    shares = any(first[key] is groups[0].get(key) or first[key] is optimizer.defaults.get(key) for key in shared)
    return shares and first.keys() <= groups[0].keys() and (not survey.modules() or survey.has(parameters[0]))


def _has_kept_up(held: Tree, optimizer: Optimizer) -> bool:
    if sum(map(wrappers.has_state, held["state"].values())) != sum(map(wrappers.has_state, optimizer.state.values())):
        return False
    return len(held["param_groups"]) == len(optimizer.param_groups) and all(
        value is live.get(key) or not isinstance(value, int | float) or value == live.get(key)
        for group, live in zip(held["param_groups"], optimizer.param_groups, strict=True)
        for key, value in group.items()
    )


def _is_from_scheduler(held: Tree, scheduler: LRScheduler) -> bool:
    return any(isinstance(value, list) and value is vars(scheduler).get(key) for key, value in held.items())


def _is_at_epoch(held: Tree, scheduler: LRScheduler) -> bool:
    return bool(held["last_epoch"] == scheduler.last_epoch)
