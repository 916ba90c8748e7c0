"""The portion of all ranks' stored values that one object's `load_state_dict` is handed.

A model's tensors are matched by name, as a module's are. Any other state may grow or differ by rank, so the object gets
what its own rank stored. Where only the object can tell whether that fits, it is asked for its state again afterwards.

A key that names a rank, such as `dp_rank_3`, gets its value from whichever rank stored it. A dict whose keys have
changed since an earlier save or restore counts as state that grows. Dicts in a list are joined with those at the same
position on other ranks, unless the list has another length than at the save or a dict has numbers for keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorkeep.compat import modules, sharding
from tensorkeep.format import merge, paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import containers, names, sharded, weights
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import fresh
from tensorkeep.state.renaming import parameters, rename_parameters
from tensorkeep.state.selection import HOLE
from tensorkeep.state.wrappers import MEMBERS

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class Portion:
    """For one object in one attempt to restore. `template` is its `state_dict()`."""

    def __init__(self, live: Any, template: Any, keys: Keys, matching: Matching) -> None:
        self._live, self._template, self._keys, self._matching = live, template, keys, matching
        self._is_per_rank = matching.is_per_rank(keys)
        # By place: stored values that no rank has a live one for, and that the object may make room for.
        self._added: dict[Keys, Finish] = {}
        # The places that must be gone after the load, those that must have come, and those that must have a new shape.
        self._lacking: list[Keys] = []
        self._extra: list[Keys] = []
        self._reshaped: dict[Keys, Stored] = {}

    def match(self, own: Any) -> Finish:
        """`own` is what this rank stored, or all ranks' values if they were other ranks."""
        matching, keys = self._matching, self._keys
        names.remember(self._live, self._template)
        every = own if self._is_per_rank else containers.at(matching.stored, keys)
        if not self._is_per_rank and self._unstored(self._template, every, keys):
            every = merge.with_keys(every, containers.at(matching.union(), keys))
        for _, leaf in tree.leaves(self._template):
            is_held = sharding.is_dtensor(leaf) and weights.address(leaf) in self._addresses
            if is_held and matching.claims[weights.address(leaf)] == 1:
                matching.in_place.add(id(leaf))
        value = matching.rebuild(self._template, self._choose(self._template, own, every, keys), keys)
        matching.late.append(self._check)

        def finish() -> Any:
            state = value()
            for place, done in self._added.items():
                containers.at(state, place[len(keys) : -1])[place[-1]] = done()
            return state

        return finish

    @cached_property
    def _addresses(self) -> set[int]:
        return {*weights.held_by(self._live), *weights.moments_held_by(self._live)}

    def _is_models(self, value: Any) -> bool:
        """Whether it is a tensor of a model or of its optimizer."""
        if _is_sharded(value) or isinstance(value, nn.Parameter):
            return True
        return isinstance(value, torch.Tensor) and (value.is_meta or weights.address(value) in self._addresses)

    def _has_model(self, node: Any) -> bool:
        if not isinstance(node, dict):
            return isinstance(node, nn.Module) or self._is_models(node)
        return modules.versions(node) is not None or any(map(self._has_model, node.values()))

    def _unstored(self, live: Any, stored: Any, keys: Keys) -> list[Keys]:
        """The places of the model's tensors that are wanted, and that `stored` has nothing for."""
        lacking = ((place, leaf) for place, leaf in tree.leaves(live) if containers.at(stored, place) is HOLE)
        places = ((*keys, *place) for place, leaf in lacking if self._is_models(leaf))
        return [place for place in places if not self._matching.is_excluded(place)]

    def _choose(self, live: Any, own: Any, every: Any, keys: Keys) -> Any:
        every = own if every is HOLE else every
        if isinstance(live, nn.Module | torch.optim.Optimizer):
            return every
        if type(live) in (list, tuple) and type(own) is type(live) and len(live) == len(own) and tree.children(live):
            return type(own)(
                self._choose(item, own[at], containers.at(every, (at,)), (*keys, at)) for at, item in enumerate(live)
            )
        if own is None and isinstance(every, dict) and self._has_model(live):
            own = {}
        is_reshaped = type(own) is Stored and type(live) in sharding.PLAIN and live.shape != own.shape
        if is_reshaped and self._is_models(live) and not self._matching.resizes(live, own, keys):
            self._reshaped[keys] = own
            self._matching.suspects[paths.join(keys)] = f"stored {list(own.shape)}, wanted {list(live.shape)}"
        if not names.has_names(live) or not isinstance(own, dict) or not isinstance(every, dict):
            self._lacking += self._unstored(live, own, keys)
            return own
        if tree.is_optimizer(live):
            is_named = all(type(name) is str for name in parameters(live))
            is_stored = tree.is_optimizer(own) and tree.is_optimizer(every)
            return self._optimizer(live, own, every, keys) if is_named and is_stored else own
        return self._dict(live, own, every, keys)

    def _dict(self, live: Tree, own: Tree, every: Tree, keys: Keys) -> Tree:
        matching = self._matching
        is_fixed = not names.have_changed(self._live, live, keys[len(self._keys) :])
        has_model = is_fixed and self._has_model(live)
        is_model = modules.versions(live) is not None or any(map(self._is_models, live.values()))
        if is_fixed and not self._is_per_rank:
            own = matching.by_rank(live, own, keys)
        chosen = {
            key: item
            for key, item in own.items()
            if key in live or not has_model or not (is_model or any(tree.handles(x) for _, x in tree.leaves(item)))
        }
        missing = []
        lacking = [key for key in live if key not in own and not matching.is_excluded((*keys, key))]
        numbered = {names.without_numbers(key) for key in own if key not in live} if lacking else set()
        twins = {weights.address(live[key]): own[key] for key in chosen if lacking and _is_dense(live.get(key))}
        for key in lacking:
            item, has_tensors = live[key], _has_tensors(live[key])
            if key in every and (has_model or (is_fixed and has_tensors)):
                chosen[key] = every[key]
                matching.has_moved |= is_model and has_tensors
                matching.note_borrowed(every[key], (*keys, key))
            elif is_model and _is_dense(item) and getattr(twins.get(weights.address(item)), "shape", 0) == item.shape:
                # Some tools store a tied tensor under just one of its names.
                chosen[key] = twins[weights.address(item)]
            elif has_model and has_tensors and (is_model or self._has_model(item)):
                missing.append(key)
            elif has_tensors or (is_fixed and numbered and self._replaces(numbered, (*keys, key))):
                self._lacking.append((*keys, key))
        for key in chosen.keys() & live.keys():
            chosen[key] = self._choose(live[key], chosen[key], every.get(key, HOLE), (*keys, key))
        for key in missing:
            matching.absent((*keys, key))
        if has_model:
            # A model that lacks something, or is sharded, is not about to grow.
            is_closed = is_model and (bool(missing) or any(map(_is_sharded, live.values())))
            spare = {paths.text(key): key for key in (every | own) if key not in live and key not in chosen}
            matching.spare[paths.join(keys)] = list(spare), partial(self._add, spare, own, keys, is_model, is_closed)
            if is_model:
                matching.shown.append({(*keys, key): item for key, item in live.items()})
        if is_model and (versions := modules.versions(every)) is not None and modules.versions(own) is not None:
            own = tree.like(own, ())
            modules.set_versions(own, versions)
        result: Tree = tree.like(own, (chosen | dict.fromkeys(missing, HOLE)).items())
        return result

    def _replaces(self, numbered: set[str], place: Keys) -> bool:
        """Whether a live key seems to stand where this rank stored others: it has another number, or another rank's."""
        if names.without_numbers(place[-1]) in numbered:
            return True
        return not self._is_per_rank and containers.at(self._matching.union(), place) is not HOLE

    def _add(self, spare: Tree, own: Tree, keys: Keys, is_model: bool, is_closed: bool, unwanted: list[str]) -> None:
        """Deal with the stored keys that no rank has a live value for."""
        for key in map(spare.__getitem__, unwanted):
            place = (*keys, key)
            is_tensor = key not in own or bool(tree.handles(own[key]))
            if is_closed and is_tensor and tree.handles(containers.at(self._matching.stored, place)):
                self._matching.report.unexpected.append(paths.join(place))
            elif key in own:
                self._added[place] = fresh(own[key], place, self._matching)
                self._extra += [place] * (is_model and is_tensor)

    def _optimizer(self, live: Tree, own: Tree, every: Tree, keys: Keys) -> Tree:
        """For a `state_dict()` with names for positions, as `get_state_dict` gives."""
        matching, wanted = self._matching, parameters(live)
        is_unchanged = [g["params"] for g in own["param_groups"]] == [g["params"] for g in live["param_groups"]]
        stored = own if is_unchanged else _without_entry(every, wanted)
        group_of = {name: group for group in stored["param_groups"] for name in group["params"]}
        state = {name: stored["state"][name] for name in wanted if name in stored["state"]}
        for name in wanted:
            if name not in group_of and name in live["state"]:
                matching.absent((*keys, "state", name))
                state[name] = HOLE
        spare = [name for name in stored["state"] if name in group_of and name not in state]
        matching.spare[paths.join((*keys, "state"))] = list(map(paths.text, spare)), partial(self._refuse, keys)
        state |= {key: item for key, item in stored["state"].items() if key not in group_of}
        if is_unchanged:
            return own | {"state": state}
        groups = []
        for at, group in enumerate(live["param_groups"]):
            sources = {id(group_of[name]): group_of[name] for name in group["params"] if name in group_of}
            settings = [{key: item for key, item in g.items() if key not in MEMBERS} for g in sources.values()]
            if len(set(map(merge.encode, settings))) > 1:
                matching.note((*keys, "param_groups", at), "joins groups that differed, and gets the first's settings")
            members = {key: group[key] for key in MEMBERS if key in group}
            groups.append(settings[0] | members if settings else HOLE)
        return stored | {"state": state, "param_groups": groups}

    def _refuse(self, keys: Keys, unwanted: list[str]) -> None:
        self._matching.report.unexpected += [paths.join((*keys, "state", name)) for name in unwanted]

    def _check(self) -> None:
        """Report what the object has not made of the state that it was handed."""
        if not (self._lacking or self._extra or self._reshaped):
            return
        state, matching, depth = self._live.state_dict(), self._matching, len(self._keys)
        for place in self._lacking:
            if (kept := containers.at(state, place[depth:])) is HOLE:
                continue
            if matching.resized and not _has_tensors(kept):
                matching.note(place, "was stored by no rank, and has kept its value")
            else:
                matching.absent(place)
        matching.report.unexpected += [paths.join(p) for p in self._extra if containers.at(state, p[depth:]) is HOLE]
        for place, stored in self._reshaped.items():
            if (shape := getattr(containers.at(state, place[depth:]), "shape", stored.shape)) != stored.shape:
                matching.refuse(place, stored, str(list(shape)))


def refuse_positions(node: Any, keys: Keys, matching: Matching) -> None:
    """For a rank that has other layers than at the save: what it stored by position belongs to those that it had."""
    if not tree.is_optimizer(node):
        for key, item in tree.children(node) or ():
            if keys or key in matching.survey.names:
                refuse_positions(item, (*keys, key), matching)
    elif any(type(name) is int for name in parameters(node)) and any(
        part.rank is not None for _, leaf in tree.leaves(node) for part in tree.handles(leaf)
    ):
        matching.report.problems[paths.join(keys)] = (
            "goes by position, and this rank has other layers than at the save; give it names with get_state_dict"
        )


def _is_sharded(value: Any) -> bool:
    return sharded.is_sharded(value) or sharding.is_dtensor(value)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(weights.address(value))


def _has_tensors(node: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor | nn.Module) or _is_sharded(leaf) for _, leaf in tree.leaves(node))


def _without_entry(stored: Tree, wanted: list[str]) -> Tree:
    """A stored optimizer may have its module's entry before each name, and the live one has not."""
    known = {name for name in parameters(stored) if type(name) is str}
    if not known.isdisjoint(wanted):
        return stored
    prefix = max(_prefixes(known, wanted), key=lambda p: (sum(p + name in known for name in wanted), -len(p)))
    return rename_parameters(stored, {name: name.removeprefix(prefix) for name in known})


def _prefixes(known: set[str], wanted: list[str]) -> Iterator[str]:
    yield ""
    yield from sorted({name.removesuffix(end) for end in wanted[:8] for name in known if name.endswith(f".{end}")})
