"""Restoring the settings of parameter groups, which the live optimizer may have ordered or cut otherwise."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim import Optimizer

from tensorkeep.compat import optimizers
from tensorkeep.format import merge, paths
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import wrappers
from tensorkeep.state.allocate import CPU
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.optimizer.replaced import SET_BY_SCHEDULERS, note_replaced

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching

# What schedulers work out a group's rate from.
_BASE_RATES = ("initial_lr", "max_lr", "min_lr")


class PlannedGroup(NamedTuple):
    # As they will be after the restore, but for tensors, which are not read yet.
    settings: Tree
    taken: dict[str, Finish]


def restore_groups(
    optimizer: Optimizer,
    members: Sequence[set[Hashable]],
    stored: Sequence[Tree],
    keys: Keys,
    matching: Matching,
) -> list[PlannedGroup]:
    """For each group, whose parameters are `members` by stored name, what it gets. Those to be added come last."""
    sources = _sources(members, stored)
    lives = [*optimizer.param_groups, *({} for _ in members[len(optimizer.param_groups) :])]
    followers = defaultdict(list)
    for live, found in zip(lives, sources, strict=True):
        for at in found:
            followers[at].append(live)
    is_split = cache(lambda at, key: _differ([group.get(key) for group in followers[at]]))
    uses = Counter(id(value) for live in lives for value in live.values() if isinstance(value, torch.Tensor))
    followed = matching.regrouped[id(wrappers.bare(optimizer))] = [found[0] if found else None for found in sources]
    planned, replaced = [], []
    for position, (live, found) in enumerate(zip(lives, sources, strict=True)):
        place, source = (*keys, "param_groups", position), stored[found[0]] if found else {}
        values = {key: value for key, value in source.items() if key not in wrappers.MEMBERS}
        for key in [key for key in values if key in live]:
            # Groups that were joined may disagree; those that were split may differ on purpose.
            if _differ([stored[at].get(key) for at in found]) or any(is_split(at, key) for at in found):
                why = "the parameters were in other groups, so the live setting stays"
                matching.report.inexact[paths.join((*place, key))] = why
                del values[key]
        if found and optimizers.overwrites_base_rate(live):
            why = "is the same tensor as lr. SequentialLR with a tensor rate needs torch 2.10; pass a float"
            matching.report.inexact[paths.join((*place, "initial_lr"))] = why
        if found:
            _note_added(optimizer, live, source, place, matching)
        skipped = _skipped_rates((*keys, "param_groups", found[0]), matching) if found and live else {}
        if skipped or ("lr" in source and "lr" not in values):
            # Neither the scheduler's lists nor what it keeps in the group must bring the stored rate back.
            followed[position] = None
            values = {key: value for key, value in values.items() if key not in _BASE_RATES or key not in live}
        if found and live:
            replaced.append((position, found[0], values))
        taken = {}
        for key, value in values.items():
            mine = live.get(key) if live else optimizer.defaults.get(key)
            is_own = bool(live) and uses[id(mine)] == 1
            taken[key] = _setting(mine, value, is_own, (*keys, "param_groups", found[0], key), matching)
        if skipped and "lr" in taken and "initial_lr" in live and (old := (source | skipped).get("initial_lr")):
            floor = getattr(matching.survey.schedulers.get(id(wrappers.bare(optimizer))), "eta_min", 0)
            taken["lr"] = partial(_rescaled, taken["lr"], matching.allocator.value(old, CPU), live["initial_lr"], floor)
        planned.append(PlannedGroup(live | values, taken))
    note_replaced(optimizer, replaced, keys, matching)
    return planned


def _sources(members: Sequence[set[Hashable]], stored: Sequence[Tree]) -> list[list[int]]:
    """For each live group, the stored ones that its parameters were in. An empty one goes by position."""
    homes = defaultdict(list)
    for at, group in enumerate(stored):
        for name in group.get("params", ()):
            homes[name].append(at)
    return [
        sorted({at for name in names for at in homes.get(name, ())})
        or ([position] if not names and position < len(stored) and not stored[position].get("params") else [])
        for position, names in enumerate(members)
    ]


def _skipped_rates(group: Keys, matching: Matching) -> Tree:
    dropped = matching.selection.dropped
    return {
        key: dropped[path] for key in ("lr", *_BASE_RATES) if dropped and (path := paths.join((*group, key))) in dropped
    }


def _rescaled(stored: Finish, old_base: Finish, base: Any, floor: float) -> Any:
    """The rate that the schedule would have reached by now from the live base rate."""
    rate, old = stored(), float(old_base())
    if old in (float(base), floor):
        return rate
    new = floor + (float(rate) - floor) * (float(base) - floor) / (old - floor)
    return rate.fill_(new) if isinstance(rate, torch.Tensor) else new


def _differ(settings: list[Any]) -> bool:
    if len(settings) < 2:
        return False
    return len({merge.encode(s.tolist() if isinstance(s, torch.Tensor) else s) for s in settings}) > 1


def _setting(live: Any, stored: Any, is_own: bool, keys: Keys, matching: Matching) -> Finish:
    """`is_own` says that no other group or setting has the tensor `live`."""
    if not isinstance(stored, Stored):
        return matching.rebuild(live, stored, keys)
    if not isinstance(live, torch.Tensor):
        return matching.allocator.value(stored, CPU)
    value = matching.allocator.tensor(stored, live.device)
    # A compiled or captured step holds on to the tensor of its learning rate.
    return lambda: live.copy_(value) if live.shape == value.shape and is_own else value


def _note_added(optimizer: Optimizer, live: Tree, stored: Tree, place: Keys, matching: Matching) -> None:
    """What is neither stored nor declared may be a count that the optimizer has begun since the save."""
    for key in live.keys() - stored.keys() - optimizer.defaults.keys() - SET_BY_SCHEDULERS:
        path = paths.join((*place, key))
        if (type(live[key]) is int or isinstance(live[key], torch.Tensor)) and not matching.selection.excludes(path):
            matching.report.inexact[path] = "was not there at the save, and stays as it is now"
