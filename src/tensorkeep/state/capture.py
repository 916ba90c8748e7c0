"""From a live state to what a save needs: its values, encoded at once, and its tensors as named leaves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tensorkeep.devices import generators
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import paths, values
from tensorkeep.format.manifest import METADATA_LIMIT
from tensorkeep.format.paths import Keys
from tensorkeep.runtime import log
from tensorkeep.state import fence, wrappers
from tensorkeep.state.leaves import Leaf, Leaves, Motion, Role, Use
from tensorkeep.state.sharded import Sharded, Window
from tensorkeep.state.survey import Survey
from tensorkeep.state.wrappers import PerRank

Overlap = Literal["none", "optimizer", "all"]

_TRAINED = Use(Role.REPLICATED, Motion.TRAINED, is_parameter=True)
_IDLE = Use(Role.REPLICATED, Motion.IDLE, is_parameter=True)
_FROZEN = Use(Role.REPLICATED, Motion.FROZEN, is_parameter=True)
_MOMENT = Use(Role.REPLICATED, Motion.TRAINED, is_parameter=False)
_BUFFER = Use(Role.COMPARED, Motion.OTHER, is_parameter=False)


@dataclass(frozen=True)
class Snapshot:
    values: bytes
    leaves: list[Leaf]
    generators: bytes | None
    # The optimizers whose next `step()` must wait for the deferred leaves.
    fenced: list[Optimizer]


def capture(state: Mapping[Any, Any], overlap: Overlap, rng: bool) -> Snapshot:
    survey = Survey(state)
    walk = _Walk(survey, "none" if fence.is_inside_step() else overlap)
    encoded = values.encode({**state, **survey.implied} if survey.implied else state, walk.visit)
    if any(engine.is_accumulating for engine in survey.engines):
        log.warn(
            "This save comes in the middle of gradient accumulation. Pending gradients are not saved, so a resume "
            "from it will differ. Save when engine.global_steps has just gone up."
        )
    if len(encoded) > METADATA_LIMIT // 2:
        raise UnsupportedError(
            "The state's plain values take more than 512 MiB. Put large data in tensors or NumPy arrays."
        )
    states = values.encode(generators.capture(accelerator=True), lambda value, _: value) if rng else None
    return Snapshot(encoded, list(walk.leaves.by_name.values()), states, walk.fenced)


class _Walk:
    """Says what each live object is stored as."""

    def __init__(self, survey: Survey, overlap: Overlap) -> None:
        self.leaves = Leaves()
        self._survey = survey
        found = [entry for _, entry in survey.entries if isinstance(entry, Optimizer)]
        # An optimizer that has state has none for the parameters that never get a gradient.
        self._trained = {id(p) for o in found for p in o.state or (p for g in o.param_groups for p in g["params"])}
        self.fenced = [fence.stepper(o) for o in found if overlap != "none" and fence.can_defer(o)]
        self._deferred_parameters = fence.quiet_parameters(survey, found) if overlap == "all" else set()
        for engine in survey.engines:
            if overlap == "all" and engine.optimizer in self.fenced:
                self._deferred_parameters |= {id(o.value) for o in engine.originals if o.parameter.requires_grad}

    def visit(self, value: Any, keys: Keys) -> Any:
        if isinstance(value, torch.Tensor):
            return self.leaves.add(value, keys, self._use(value), id(value) in self._deferred_parameters)
        if isinstance(value, Sharded):
            return self.leaves.add(value, keys, _IDLE, id(value) in self._deferred_parameters)
        if isinstance(value, PerRank):
            self.leaves.per_rank.append(keys)
            return value.obj
        if isinstance(value, nn.Module):
            return self._survey.view(value).values
        if isinstance(optimizer := self._survey.unwrapped.get(id(value), value), Optimizer):
            return self._optimizer(optimizer, keys)
        if wrappers.is_stateful(value):
            return value.state_dict()
        if isinstance(value, DataLoader):
            raise UnsupportedError(
                f"{paths.join(keys)} is a DataLoader, which does not know its position. Wrap it in tk.resumable(...)."
            )
        return value

    def _use(self, tensor: torch.Tensor) -> Use:
        is_trained = id(tensor) in self._trained
        if isinstance(tensor, nn.Parameter):
            return (_TRAINED if is_trained else _IDLE) if tensor.requires_grad else _FROZEN
        if tensor.requires_grad and tensor.is_leaf:
            return Use(Role.COMPARED, Motion.TRAINED if is_trained else Motion.IDLE, is_parameter=True)
        return _BUFFER

    def _optimizer(self, optimizer: Optimizer, keys: Keys) -> dict[str, Any]:
        """Its `state_dict()`, with names for positions."""
        groups = self._survey.groups(optimizer)
        members = [member for group in groups for member in group]
        if wrappers.is_partitioned(optimizer) or optimizer in self._survey.masters:
            own = fence.stepper(optimizer).state
            by_position = {at: own[p] for at, (p, _) in enumerate(members) if p in own}
            packed: dict[str, Any] = {"state": by_position, "param_groups": optimizer.param_groups}
        else:
            packed = optimizer.state_dict()
        if not isinstance(packed.get("state"), dict) or len(packed.get("param_groups", ())) != len(groups):
            return packed
        deferred = fence.stepper(optimizer) in self.fenced
        state = {}
        for position, moments in packed["state"].items():
            if type(position) is not int:
                state[position] = moments
            elif moments:
                parameter, slots = members[position]
                for slot in slots:
                    # A rank without a part of the parameter never steps it, so a count there is stale.
                    if not slot.window or slot.window.count or parameter.numel():
                        state[slot.name] = self._moments(moments, (*keys, "state", slot.name), slot.window, deferred)
        named = [
            {**settings, "params": [slot.name for _, slots in group for slot in slots]}
            for settings, group in zip(packed["param_groups"], groups, strict=True)
        ]
        return {**packed, "state": state, "param_groups": named}

    def _moments(self, moments: Any, keys: Keys, window: Window | None, deferred: bool) -> Any:
        if not isinstance(moments, dict):
            return moments
        stored = dict(moments)
        for key, value in moments.items():
            if isinstance(value, torch.Tensor):
                if window and value.layout == torch.strided:
                    # A flat parameter's count is copied for each name, or `tk.load` would give them one to share.
                    value = window.view(value) if value.dim() else value.clone()
                stored[key] = self.leaves.add(value, (*keys, key), _MOMENT, deferred)
        return stored
