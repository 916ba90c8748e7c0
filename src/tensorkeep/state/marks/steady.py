"""A state's modules and optimizers, captured once for as long as they hold the very same tensors.

A save asks each for its `state_dict()`, which takes longer than a whole mark may. So a mark looks at the tables that
`state_dict()` reads, and only an object with saving code of its own is asked each time.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorkeep.compat import modules, optimizers, sharding
from tensorkeep.format import paths, values
from tensorkeep.format.paths import Keys
from tensorkeep.state import wrappers
from tensorkeep.state.capture import Capture
from tensorkeep.state.kinds import kind_of
from tensorkeep.state.kinds.module import ModuleKind
from tensorkeep.state.kinds.optimizer import OptimizerKind
from tensorkeep.state.leaf_cache import LeafCache
from tensorkeep.state.leaves import is_dense
from tensorkeep.state.survey import Survey


class Steady:
    """Only the training thread uses it."""

    def __init__(self, survey: Survey) -> None:
        self.walk = Capture(survey, "none", LeafCache())
        self.encoder = values.Encoder(self.walk.visit)
        # By an entry's id and place: what gives the value that is stored for it now.
        self.stored: dict[tuple[int, Keys], Callable[[], Any]] = {}
        self._entries, self._places = _outline(survey)
        self._tables: list[dict[Any, Any]] = []
        self._optimizers: list[Optimizer] = []
        is_plain = not (survey.substitutes or survey.implied or survey.masters)
        own = {keys for keys, entry in survey.entries if isinstance(entry, wrappers.PerRank)}
        for keys, entry in survey.entries:
            may_keep = is_plain and not paths.is_within(keys, own)
            if isinstance(entry, nn.Module):
                self._add_module(entry, keys, may_keep)
            elif may_keep and type(kind_of(entry)) is OptimizerKind:
                self._add_optimizer(entry, keys)
        held = [value for table in self._tables for value in table.values() if _is_plain(value)]
        self._sharded = list(filter(sharding.is_dtensor, held))
        self._locals = list(map(sharding.local, held))
        self._parameters = [tensor for tensor in held if isinstance(tensor, nn.Parameter)]
        self._buffers = [tensor for tensor in held if id(tensor) in self.walk.leaves.buffers]
        self._objects, self._forms = self._look(), self._measure()

    def holds(self, survey: Survey) -> bool:
        """Whether a capture of these entries would give the same again."""
        entries, places = _outline(survey)
        is_same = places == self._places and _are_same(entries, self._entries)
        return is_same and _are_same(self._look(), self._objects) and self._measure() == self._forms

    def _look(self) -> list[Any]:
        tables = list(filter(None, self._tables))
        found = [*chain.from_iterable(tables), *chain.from_iterable(map(dict.values, tables))]
        for optimizer in self._optimizers:
            found += optimizer.state, *optimizer.param_groups
            found += chain.from_iterable(group["params"] for group in optimizer.param_groups)
        return [*found, *map(sharding.local, self._sharded)]

    def _measure(self) -> list[Any]:
        return [
            *map(torch.Tensor.data_ptr, self._locals),
            *map(attrgetter("requires_grad"), self._parameters),
            *map(attrgetter("shape"), self._buffers),
        ]

    def _add_module(self, module: nn.Module, keys: Keys, may_keep: bool) -> None:
        view, parts = self.walk.survey.view(module), [part for _, part in wrappers.walk(module)]
        # First, since that makes FSDP2 put its shards back.
        stored = list(view.values.values())
        # Those of any module count, because they name the optimizers' state.
        self._tables += (tables := [table for part in parts for table in modules.tables(part)])
        if not may_keep or type(kind_of(module)) is not ModuleKind or view.is_flattened:
            return
        known = {id(value) for table in tables for value in table.values() if _is_plain(value)}
        if known.issuperset(map(id, stored)) and not any(map(modules.has_own_saving, parts)):
            constant = self.encoder.constant(self.walk.visit(module, keys), keys)
            self.stored[id(module), keys] = lambda: constant

    def _add_optimizer(self, optimizer: Optimizer, keys: Keys) -> None:
        bare = wrappers.bare(optimizer)
        if optimizers.has_own_saving(bare) or not all(
            _is_plain(parameter) and type(moments) is dict and all(m is None or _is_plain(m) for m in moments.values())
            for parameter, moments in bare.state.items()
        ):
            return
        self._optimizers.append(bare)
        self._tables += bare.state, *bare.state.values(), *optimizers.saving_hooks(bare)
        packed, constant = self.walk.visit(optimizer, keys), self.encoder.constant
        names = [constant(group["params"], keys) for group in packed["param_groups"]]
        self.stored[id(optimizer), keys] = partial(_packed, bare, constant(packed["state"], (*keys, "state")), names)


def _packed(optimizer: Optimizer, state: values.Constant, names: list[values.Constant]) -> dict[str, Any]:
    groups = [{**group, "params": members} for group, members in zip(optimizer.param_groups, names, strict=True)]
    return {"state": state, "param_groups": groups}


def _outline(survey: Survey) -> tuple[list[Any], list[Any]]:
    """The modules and optimizers, and all else that decides how they are stored."""
    entries = [entry for _, entry in survey.entries if isinstance(entry, nn.Module | Optimizer)]
    return entries, [len(survey.substitutes), *((keys, type(entry)) for keys, entry in survey.entries)]


def _are_same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))


def _is_plain(value: Any) -> bool:
    return type(part := sharding.local(value)) in sharding.PLAIN and not part.is_nested and is_dense(part)
