"""Optimizers. Their state follows each parameter's name, and a restore never takes a step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from tensorkeep.compat import optimizers
from tensorkeep.compat.sharding import PLAIN
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log
from tensorkeep.state import containers, fence, given, sharded, wrappers
from tensorkeep.state.allocate import CPU
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.optimizer.algorithm import check_algorithm
from tensorkeep.state.kinds.optimizer.groups import restore_groups
from tensorkeep.state.kinds.optimizer.members import Group, added_groups, stored_names, tell_apart, was_skipped
from tensorkeep.state.kinds.optimizer.moments import Moments
from tensorkeep.state.kinds.stateful import StatefulKind
from tensorkeep.state.kinds.tensor import sizes
from tensorkeep.state.leaves import Motion, Role, Use, is_dense
from tensorkeep.state.selection import HOLE

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import NamedParameter


_MOMENT = Use(Role.REPLICATED, Motion.TRAINED, is_parameter=False)
# State that has no value for each element, such as a factored moment, holds only for this rank's box.
_OF_A_BOX = Use(Role.COMPARED, Motion.TRAINED, is_parameter=False)


class OptimizerKind(StatefulKind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Optimizer)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        capture.given[paths.join(keys)] = given.of_optimizer(value)
        return _capture(value, keys, capture)

    def restore_first(self, entry: Any, keys: Keys, matching: Matching) -> None:
        # A scheduler's lists depend on how the groups line up.
        if (stored := containers.at(matching.stored, keys)) is not HOLE and _has_usual_form(entry, stored):
            matching.matched_first[keys] = _restore(entry, stored, keys, matching)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if not _has_usual_form(live, stored):
            return super().restore(live, stored, keys, matching)
        return matching.matched_first.get(keys) or _restore(live, stored, keys, matching)

    def optimizers(self, entry: Any, keys: Keys) -> list[Optimizer]:
        return [entry]

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        return sizes(
            (t for moments in entry.state.values() if isinstance(moments, dict) for t in moments.values()), ranks
        )


def _capture(optimizer: Optimizer, keys: Keys, capture: Capture) -> dict[str, Any]:
    """Its `state_dict()`, with names for positions."""
    groups = capture.survey.groups(optimizer)
    members = [member for group in groups for member in group]
    if wrappers.is_partitioned(optimizer) or optimizer in capture.survey.masters:
        own = fence.stepper(optimizer).state
        by_position = {at: own[p] for at, (p, _) in enumerate(members) if p in own}
        packed: dict[str, Any] = {"state": by_position, "param_groups": optimizer.param_groups}
    else:
        packed = optimizer.state_dict()
    if not isinstance(packed.get("state"), dict) or len(packed.get("param_groups", ())) != len(groups):
        return packed
    deferred = fence.stepper(optimizer) in capture.fenced
    held = packed["state"]

    def build() -> dict[Any, Any]:
        state = {}
        for position, moments in held.items():
            if type(position) is not int:
                state[position] = moments
            elif wrappers.has_state(moments):
                parameter, parts = members[position]
                for named in parts:
                    # A rank without a part of the parameter never steps it, so a count there is stale.
                    if not named.window or named.window.count or parameter.numel():
                        place = (*keys, "state", named.name)
                        state[named.name] = _capture_moments(moments, place, named, deferred, capture)
        return state

    state, names = None, [named.name for _, parts in members for named in parts if not (named.window or named.whole)]
    if len(names) == len(members) and {*map(type, held)} == {int} and {*map(type, held.values())} == {dict}:
        tensors = list(chain.from_iterable(map(dict.values, held.values())))
        about = names, list(held), list(map(tuple, held.values())), deferred
        state = capture.cache.capture(keys, tensors, about, capture.leaves, build)
    by_name = [
        {**settings, "params": [named.name for _, parts in group for named in parts]}
        for settings, group in zip(packed["param_groups"], groups, strict=True)
    ]
    return {**packed, "state": state or build(), "param_groups": by_name}


def _capture_moments(moments: Any, keys: Keys, named: NamedParameter, deferred: bool, capture: Capture) -> Any:
    window, whole = named.window, named.whole

    def leaf(value: Any, place: Keys) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        use = _MOMENT
        if whole and whole.like and whole.local is not None and place[-1] != "step":
            is_alike = type(value) in PLAIN and is_dense(value) and value.shape == whole.local.shape
            value, use = (whole.like(value), use) if is_alike else (value, _OF_A_BOX)
        elif window and value.layout == torch.strided:
            # A flat parameter's count is copied for each name, or `tk.load` would give them one to share.
            value = sharded.of_window(window, value) if value.dim() else value.clone()
        return capture.leaves.add(value, place, use, deferred)

    if not isinstance(moments, dict):
        return leaf(moments, keys)
    return {key: leaf(value, (*keys, key)) for key, value in moments.items()}


def _has_usual_form(live: Optimizer, stored: Any) -> bool:
    """Whether `live` has groups and moments. One with a state of its own form is like any object."""
    is_known = type(wrappers.bare(live)).state_dict is Optimizer.state_dict or wrappers.is_partitioned(live)
    return is_known or tree.is_optimizer(stored) or tree.is_optimizer(live.state_dict())


def _is_optimizer(stored: Any) -> bool:
    """Whether it has the structure of an optimizer's state, or what a selection has left of that."""
    if not isinstance(stored, dict) or stored.keys().isdisjoint({"state", "param_groups"}):
        return False
    state, groups = stored.get("state", {}), stored.get("param_groups", ())
    if not isinstance(state, dict) or not isinstance(groups, list | tuple | dict):
        return False
    members = [group.get("params", ()) for group in groups if isinstance(group, dict)]
    return all(isinstance(names, list | tuple) and all(isinstance(n, Hashable) for n in names) for names in members)


def _restore(optimizer: Optimizer, stored: Any, keys: Keys, matching: Matching) -> Finish:
    if not _is_optimizer(stored):
        matching.refuse(keys, stored, "an optimizer")
        return lambda: optimizer
    groups = matching.survey.groups(optimizer)
    stored_groups = [group if isinstance(group, dict) else {} for group in stored.get("param_groups", ())]
    stored_groups, stored_state = tell_apart(groups, stored_groups, stored.get("state", {}), keys, matching)
    added = added_groups(optimizer, groups, stored_groups, stored_state, keys, matching)
    groups += added
    names = stored_names(groups, stored_groups, keys, matching)
    if names is None:
        return lambda: optimizer
    by_position = any((type(mine) is str) != (type(theirs) is str) for mine, theirs in names.items())
    known = dict.fromkeys(name for group in stored_groups for name in group.get("params", ()))
    inner = fence.stepper(optimizer)
    held = {id(p) for group in matching.survey.masters.get(optimizer) or _members(inner) for p in group}
    held |= {id(p) for group in added for p, _ in group}
    members = [{names[named.name] for _, parts in group for named in parts} for group in groups]
    check_algorithm(optimizer, stored_groups, stored_state, keys, matching)
    planned = restore_groups(optimizer, members, stored_groups, keys, matching)

    selection = matching.selection
    states: dict[torch.Tensor, Finish] = {}
    for (settings, _), group in zip(planned, groups, strict=True):
        for parameter, parts in group:
            live, taken = inner.state.get(parameter, {}), []
            for named in parts:
                place, name = (*keys, "state", named.name), names[named.name]
                if named.keys and not selection.is_everything and selection.skips(paths.join(named.keys)):
                    matching.report.skipped.append(paths.join(place))
                elif not isinstance(stored_state.get(name, {}), dict) and (named.window or given.algorithm(optimizer)):
                    matching.refuse(place, stored_state[name], "an optimizer's dict for one parameter")
                elif name in stored_state or (name in known and not matching.is_excluded(place)):
                    as_stored = named if by_position or name == named.name else named._replace(name=name)
                    taken.append((as_stored, stored_state.get(name, {}), place))
                elif matching.is_excluded(place) or (known and named.name not in matching.survey.frozen):
                    matching.absent(place)
                else:
                    taken.append((named, {}, place))
            if taken and id(parameter) in held:
                states[parameter] = Moments(optimizer, settings, parameter, live, matching, by_position).restore(taken)

    wanted = set(names.values())
    for name in known:
        # Whether an optimizer lists the frozen parameters makes no difference.
        if name in wanted or (name not in stored_state and name in matching.survey.frozen):
            continue
        if not was_skipped(name, keys, matching):
            matching.report.unexpected.append(paths.join((*keys, "state", name)))
    matching.report.matched += any(group.taken for group in planned) or bool(states)
    # Some optimizers keep values beside those of their parameters.
    beside = {k: v for k, v in stored_state.items() if known and k not in known and k not in wanted}
    rest = {key: value for key, value in stored.items() if key not in ("state", "param_groups")}
    extras = matching.allocator.value((beside, rest), matching.device or CPU)

    @torch.no_grad()
    def finish() -> Optimizer:
        # What the optimizer has put beside its parameters' state since the save must go.
        state = {
            key: value
            for key, value in inner.state.items()
            if isinstance(key, torch.Tensor) or not known or matching.is_excluded((*keys, "state", key))
        }
        state |= {parameter: done() for parameter, done in states.items()}
        state = {
            key: value for key, value in state.items() if not isinstance(key, torch.Tensor) or wrappers.has_state(value)
        }
        beside, rest = extras()
        settings = [{key: done() for key, done in group.taken.items()} for group in planned]
        for group, new in zip(added, settings[len(settings) - len(added) :], strict=True):
            _add_group(inner, group, new)
        _install(optimizer, state | beside, settings, rest)
        if matching.device:
            _warn_of_misplaced(inner, keys, matching.device)
        return optimizer

    return finish


def _members(optimizer: Optimizer) -> list[list[torch.Tensor]]:
    return [group["params"] for group in optimizer.param_groups]


def _warn_of_misplaced(optimizer: Optimizer, keys: Keys, device: torch.device) -> None:
    """`load_state_dict` moves moments to their parameters, so `map_location="cpu"` is a habit from `torch.load`."""
    for parameter, moments in optimizer.state.items():
        if not isinstance(parameter, torch.Tensor) or not isinstance(moments, dict) or parameter.is_meta:
            continue
        found = {m.device for key, m in moments.items() if isinstance(m, torch.Tensor) and m.dim() and key != "step"}
        if any(other.type == device.type for other in found - {parameter.device}):
            log.warn(
                f"map_location has put the state of {paths.join(keys)} on {device}, but its parameters are on "
                f"{parameter.device}, so the next step() will fail. Leave map_location out."
            )
            return


def _add_group(optimizer: Optimizer, members: Group, settings: Tree) -> None:
    group = settings | {"params": [parameter for parameter, _ in members]}
    if "param_names" in optimizer.param_groups[0]:
        group["param_names"] = [str(named.keys[-1]) for _, parts in members for named in parts if named.keys]
    optimizer.add_param_group(group)
    log.logger.info("Added a parameter group that the optimizer had at the save: %s", members[0][1][0].name)


def _install(optimizer: Optimizer, state: Tree, settings: list[Tree], rest: Tree) -> None:
    inner = fence.stepper(optimizer)
    if wrappers.is_partitioned(optimizer):
        for group, taken in zip(optimizer.param_groups, settings, strict=True):
            group.update(taken)
    groups = [group | taken for group, taken in zip(inner.param_groups, settings, strict=False)]
    # ZeRO 3 lists a parameter only while it steps it, and `load_state_dict` knows no other.
    if not optimizers.has_own_loading(inner) or not any(_members(inner)):
        # This is how `load_state_dict` ends. Before that, it casts each moment to its parameter's dtype.
        for group, new in zip(inner.param_groups, groups, strict=True):
            group.update(new)
        inner.__setstate__({"state": defaultdict(dict, state), "param_groups": inner.param_groups})
        return
    parameters = [p for group in groups for p in group["params"]]
    position = {id(p): at for at, p in enumerate(parameters)}
    by_position = {position.get(id(key), key): moments for key, moments in state.items()}
    packed = [group | {"params": [position[id(p)] for p in group["params"]]} for group in groups]
    inner.load_state_dict({"state": by_position, "param_groups": packed, **rest})
    for parameter in parameters:
        if not isinstance(state.get(parameter, {}), dict):
            inner.state[parameter] = state[parameter]
            continue
        for key, ours in state.get(parameter, {}).items():
            theirs = inner.state.get(parameter, {}).get(key)
            was_cast = (
                isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor) and ours.dtype != theirs.dtype
            )
            if was_cast or isinstance(ours, str):
                inner.state[parameter][key] = ours
