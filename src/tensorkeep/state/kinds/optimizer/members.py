"""Which stored parameter each of an optimizer's parameters is."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import containers, wrappers
from tensorkeep.state.kinds.optimizer.replaced import stored_given
from tensorkeep.state.selection import HOLE

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import NamedParameter

Group = list[tuple[torch.Tensor, list["NamedParameter"]]]


def _flat(groups: list[Group]) -> list[NamedParameter]:
    return [named for group in groups for _, parts in group for named in parts]


def stored_names(
    groups: list[Group], stored: list[Tree], keys: Keys, matching: Matching
) -> dict[Hashable, Hashable] | None:
    """The stored name of each parameter: its own, or by position where only one side has names."""
    mine, theirs = _flat(groups), [group.get("params", []) for group in stored]
    others = [name for names in theirs for name in names]
    if not others or (any(type(named.name) is str for named in mine) and any(type(n) is str for n in others)):
        known = set(others)
        found = {named.name: _spelling(named, known, matching) for named in mine}
        if known and known.isdisjoint(found.values()):
            found |= _without_entry(mine, known)
        if known and not known.issuperset(found.values()):
            # A tied parameter goes by its first name, which may be another one now.
            tensors = matching.parameters
            twins = {tensors[name]: name for name in others if name in tensors}
            found |= {n: twins.get(tensors[s], s) for n, s in found.items() if s not in known and s in tensors}
        return found
    sizes = [len(_flat([group])) for group in groups]
    if sizes != list(map(len, theirs)):
        matching.report.problems[paths.join(keys)] = (
            f"stored groups of {list(map(len, theirs))} parameters, wanted {sizes}, "
            "and they have only positions to be matched by"
        )
        return None
    return {named.name: name for named, name in zip(mine, others, strict=True)}


def _without_entry(mine: list[NamedParameter], known: set[Hashable]) -> dict[Hashable, Hashable]:
    """`get_state_dict` knows a parameter by its name within the module alone."""
    short = {named.name: named.keys[-1] for named in mine if named.keys}
    counts = Counter(short.values())
    return {name: key for name, key in short.items() if key in known and counts[key] == 1}


def _spelling(named: NamedParameter, known: set[Hashable], matching: Matching) -> Hashable:
    """A load hook may have renamed it, and how it is spelled depends on what else was in the state."""
    if named.keys is None or (named.name in known and named.keys not in matching.moved):
        return named.name
    place = matching.moved.get(named.keys, named.keys)
    dotted, *others = paths.spellings(place)
    is_anothers = dotted in matching.parameters and containers.at(matching.stored, place) is HOLE
    found = [name for name in (*reversed(others), *[dotted] * (not is_anothers)) if name in known]
    return found[0] if found else dotted if place != named.keys else named.name


def tell_apart(
    groups: list[Group], stored: list[Tree], state: Tree, keys: Keys, matching: Matching
) -> tuple[list[Tree], Tree]:
    """The stored groups and state without shared names. The first release kept only the last state under one."""
    counts = Counter(name for group in stored for name in group.get("params", ()))
    sharing: dict[Any, list[Hashable]] = defaultdict(list)
    for named in _flat(groups) if len(counts) < counts.total() else ():
        if named.keys and (name := paths.dotted(named.keys)) != named.name:
            sharing[name].append(named.name)
    sharing = {name: names for name, names in sharing.items() if len(names) == counts[name] > 1}
    if not sharing:
        return stored, state
    why = "had one name at the save, so only the state of the last was stored, and the others start without"
    for name in sharing.keys() & state.keys():
        matching.report.inexact |= {paths.join((*keys, "state", own)): why for own in sharing[name]}
    state = {sharing[name][-1] if name in sharing else name: moments for name, moments in state.items()}
    return [g | {"params": [sharing[n].pop(0) if n in sharing else n for n in g["params"]]} for g in stored], state


def added_groups(
    optimizer: Optimizer, groups: list[Group], stored: list[Tree], state: Tree, keys: Keys, matching: Matching
) -> list[Group]:
    """The groups that `add_param_group` had appended by the save. Without `strict` they count as not wanted."""
    survey = matching.survey
    if len(stored) <= len(groups) or not matching.strict or wrappers.is_partitioned(optimizer):
        return []
    at_start = len(stored_given(keys, matching).get("groups") or ())
    added: list[Group] = []
    taken: set[Hashable] = set()
    for group in stored[max(len(groups), at_start) :] if optimizer not in survey.masters else ():
        names = group.get("params", ())
        is_free = all(n in survey.unclaimed and n not in taken and not was_skipped(n, keys, matching) for n in names)
        # Whether an optimizer lists the frozen parameters makes no difference.
        if is_free and any(name in state or name not in survey.frozen for name in names):
            added.append([(parameter, [named]) for parameter, named in map(survey.unclaimed.__getitem__, names)])
            taken.update(names)
    return added


def was_skipped(name: Hashable, keys: Keys, matching: Matching) -> bool:
    """Whether the selection leaves out a stored parameter of the optimizer at `keys`."""
    return matching.is_excluded((*keys, "state", name)) or name in matching.selection.skipped_parameters
