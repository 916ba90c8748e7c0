"""Stored values made anew, with the types and devices of the live ones in the same places."""

import copy
import enum
from collections.abc import Hashable
from typing import Any

import torch

from tensorkeep.format import paths, tree, values
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.state import containers, sharded, wrappers
from tensorkeep.state.fit.matching import Finish, Fitter, Matching
from tensorkeep.state.selection import HOLE
from tensorkeep.state.sharded import Sharded
from tensorkeep.state.wrappers import PerRank


class Rebuild:
    """Makes plain values and the argument of a `load_state_dict`. Objects within go to `entry`, to stay in place."""

    def __init__(self, matching: Matching, entry: Fitter) -> None:
        self._matching, self._report, self._entry = matching, matching.report, entry

    def value(self, template: Any, stored: Any, keys: Keys) -> Finish:
        matching = self._matching
        if stored is HOLE:
            return lambda: template
        if isinstance(template, PerRank) or wrappers.is_stateful(template) or isinstance(template, Sharded):
            return self._entry(template, stored, keys)
        if isinstance(template, torch.Tensor) and tree.handles(stored):
            return self._new_tensor(template, stored, keys)
        if isinstance(template, enum.Enum) and stored is not None:
            member = next((m for m in type(template) if m.value == stored), None)
            if member is None and not (isinstance(template, enum.Flag) and isinstance(stored, int)):
                self._report.problems[paths.join(keys)] = f"stored {stored!r}, which is no {type(template).__name__}"
            self._report.matched += 1
            return lambda: type(template)(stored)
        if (fields := values.fields(template)) is not None and isinstance(stored, dict):
            data = self.value(fields, stored, keys)
            return lambda: containers.set_fields(copy.copy(template), data())
        if isinstance(template, dict) and isinstance(stored, dict):
            return self._dict(template, stored, keys)
        if isinstance(template, tree.SEQUENCES) and template and type(stored) in tree.SEQUENCES:
            return self._sequence(template, stored, keys)
        if isinstance(template, set | frozenset) and isinstance(stored, set | frozenset):
            typed = _typed_keys(template)
            return matching.fresh(type(stored)(typed.get(item, item) for item in stored))
        return matching.fresh(stored)

    def _new_tensor(self, template: torch.Tensor, stored: Stored | Composite, keys: Keys) -> Finish:
        matching = self._matching
        if sharded.is_dtensor(template):
            return self._entry(torch.empty_like(template), stored, keys)
        if isinstance(stored, Stored):
            matching.note_origin(stored, keys)
        return matching.fresh(stored, matching.place(template))

    def _dict(self, template: dict[Any, Any], stored: dict[Any, Any], keys: Keys) -> Finish:
        typed, selection = _typed_keys(template), self._matching.selection
        finishes = {}
        for name, item in stored.items():
            key = typed.get(name, name)
            finishes[key] = self.value(template.get(key), item, (*keys, name))
        for key in () if selection.is_everything else template:
            if key not in finishes and selection.excludes(paths.join((*keys, key))):
                finishes[key] = self.value(template[key], HOLE, keys)
        self._report.matched += not stored
        return lambda: tree.like(stored, [(key, done()) for key, done in finishes.items()])

    def _sequence(self, template: Any, stored: Any, keys: Keys) -> Finish:
        is_record = hasattr(template, "_fields")
        if is_record and len(template) != len(stored):
            self._matching.refuse(keys, stored, f"a {type(template).__name__} of {len(template)}")
        if not is_record and tree.children(template) is None and all(item is not HOLE for item in stored):
            return self._matching.fresh(stored)
        # A list that has grown is taken to go on as it ends.
        models = [*template, *[template[-1]] * (len(stored) - len(template))]
        items = [self.value(models[at], item, (*keys, at)) for at, item in enumerate(stored)]
        self._report.matched += not stored
        return lambda: containers.sequence(template if is_record else stored, [done() for done in items])


def _typed_keys(template: Any) -> dict[Hashable, Hashable]:
    """Keys that are stored as plain data, by that data."""
    kinds = {type(key) for key in template if isinstance(key, enum.Enum)}
    members = {member.value: member for kind in kinds for member in kind}
    plain = {key for key in template if not isinstance(key, enum.Enum)}
    records = {key: key for key in template if hasattr(key, "_fields")}
    return {data: key for data, key in members.items() if data not in plain} | records
