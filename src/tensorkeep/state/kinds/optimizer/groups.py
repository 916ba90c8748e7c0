"""Restoring the settings of parameter groups, which the live optimizer may have ordered or cut otherwise."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from tensorkeep.format import merge, paths
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import wrappers
from tensorkeep.state.kinds.kind import Finish

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching

_MEMBERS = ("params", "param_names")
_SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}


def restore_groups(
    optimizer: Optimizer,
    members: Sequence[set[Hashable]],
    stored: Sequence[Tree],
    keys: Keys,
    matching: Matching,
) -> list[dict[str, Finish]]:
    """For each live group, whose parameters are `members` by stored name, the settings that it gets."""
    sources = [
        [at for at, group in enumerate(stored) if not names.isdisjoint(group.get("params", ()))]
        or [at for at in range(len(stored)) if at == position and not names and not stored[at].get("params")]
        for position, names in enumerate(members)
    ]
    followed = matching.regrouped[id(wrappers.bare(optimizer))] = [found[0] if found else None for found in sources]
    settings = []
    for position, (live, found) in enumerate(zip(optimizer.param_groups, sources, strict=True)):
        siblings = [g for g, other in zip(optimizer.param_groups, sources, strict=True) if {*other} & {*found}]
        place, taken = (*keys, "param_groups", position), {}
        for key, value in stored[found[0]].items() if found else ():
            if key in _MEMBERS:
                continue
            # Groups that were joined may disagree; those that were split may differ on purpose.
            unclear = _differ([stored[at].get(key) for at in found]) or _differ([g.get(key) for g in siblings])
            if unclear and key in live:
                why = "the parameters were in other groups, so the live setting stays"
                matching.report.inexact[paths.join((*place, key))] = why
                if key == "lr":
                    # The scheduler must not bring the stored rate back.
                    followed[position] = None
                continue
            shared = sum(group.get(key) is live.get(key) for group in optimizer.param_groups) > 1
            taken[key] = _setting(live.get(key), value, shared, matching)
        if found:
            _check_kind(optimizer, live, stored[found[0]], keys, matching)
            _note_added(optimizer, live, stored[found[0]], place, matching)
        settings.append(taken)
    return settings


def _differ(settings: list[Any]) -> bool:
    if len(settings) < 2:
        return False
    return len({merge.encode(s.tolist() if isinstance(s, torch.Tensor) else s) for s in settings}) > 1


def _setting(live: Any, stored: Any, shared: bool, matching: Matching) -> Finish:
    if isinstance(live, torch.Tensor) and isinstance(stored, Stored):
        value = matching.allocator.tensor(stored, live.device)
        # A compiled or captured step holds on to the tensor of its learning rate.
        return lambda: live.copy_(value) if live.shape == value.shape and not shared else value
    return matching.allocator.value(stored, torch.device("cpu"))


def _check_kind(optimizer: Optimizer, live: Tree, stored: Tree, keys: Keys, matching: Matching) -> None:
    """Versions of torch differ by a setting or so. Several on each side mean another algorithm."""
    foreign = [key for key in stored if key not in live and key not in _SET_BY_SCHEDULERS]
    lacking = [key for key in optimizer.defaults if key not in stored]
    if len(foreign) > 1 and len(lacking) > 1:
        matching.report.problems[paths.join(keys)] = (
            f"stored an optimizer with {foreign[0]} and {foreign[1]}, wanted {type(optimizer).__name__}"
        )


def _note_added(optimizer: Optimizer, live: Tree, stored: Tree, place: Keys, matching: Matching) -> None:
    """What is neither stored nor declared may be a count that the optimizer has begun since the save."""
    for key in live.keys() - stored.keys() - optimizer.defaults.keys() - _SET_BY_SCHEDULERS:
        path = paths.join((*place, key))
        if (type(live[key]) is int or isinstance(live[key], torch.Tensor)) and not matching.selection.excludes(path):
            matching.report.inexact[path] = "was not there at the save, and stays as it is now"
