"""A Megatron module. It is stored under the names that it has without model parallelism, one tensor for each layer."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorkeep.compat import modules
from tensorkeep.compat.megatron import MODULE, WRAPPERS
from tensorkeep.errors import UnsupportedError
from tensorkeep.format.paths import Keys
from tensorkeep.state import megatron, wrappers
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.megatron import items
from tensorkeep.state.kinds.module import ModuleKind
from tensorkeep.state.megatron import FACTORY, OBJECT, TENSOR
from tensorkeep.state.modules import Declared, ModuleView

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class MegatronView(ModuleView):
    def __init__(self, module: Any) -> None:
        while wrappers.is_a(module := wrappers.unwrap(module), *WRAPPERS):
            module = module.module
        super().__init__(module)
        # Its own loading code knows only this rank's names and shapes.
        self.is_flattened = True

    @cached_property
    def items(self) -> dict[str, Any]:
        module: Any = self.module
        return dict(module.sharded_state_dict())

    @cached_property
    def _names(self) -> dict[str, str]:
        """By this rank's name, the one in the whole model."""
        found = self.items.items()
        return {
            key: megatron.global_name(key, item) for key, item in found if wrappers.is_a(item, TENSOR, FACTORY, OBJECT)
        }

    @cached_property
    def values(self) -> OrderedDict[str, Any]:
        with torch.no_grad():
            own = self._state_dict()
        values: OrderedDict[str, Any] = OrderedDict()
        modules.set_versions(values, modules.versions(own, {}))
        for key, value in own.items():
            is_tensor = wrappers.is_a(self.items.get(key), TENSOR, FACTORY)
            values[self._names.get(key, key)] = self._tensor(key, value) if is_tensor else value
        return values

    def _tensor(self, key: str, value: torch.Tensor) -> Any:
        if whole := megatron.unstacked(self.items[key]):
            return whole if whole.is_padded or whole.shape != value.shape else value
        config = self.module.config
        if all(getattr(config, f"{kind}_parallel_size", 1) in (1, None) for kind in ("tensor_model", "expert_model")):
            return value
        raise UnsupportedError(
            f"{key} is not one part of one tensor. Put the module's sharded_state_dict() in the state in its stead."
        )

    def declared(self) -> Iterator[Declared]:
        return (found._replace(name=self._names.get(found.name, found.name)) for found in super().declared())

    def load(self, values: dict[str, Any], metadata: dict[str, Any]) -> Any:
        for prefix, part in self.parts:
            key = prefix + modules.EXTRA_STATE
            if (name := self._names.get(key, key)) in values:
                part.set_extra_state(values[name])
        return [], []


class MegatronModuleKind(ModuleKind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, nn.Module) and wrappers.is_a(wrappers.unwrap(value), MODULE)

    def view(self, module: nn.Module) -> ModuleView:
        return MegatronView(module)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        view = matching.survey.view(live)
        if not isinstance(view, MegatronView) or not isinstance(stored, dict):
            return super().restore(live, stored, keys, matching)
        if stored.keys() >= view.values.keys() or not items.has_keys(view.items, stored):
            return super().restore(live, stored, keys, matching)
        done = items.restore(view.items, stored, keys, matching)

        def finish() -> None:
            done()
            view.load(
                {megatron.global_name(k, x): x.data for k, x in view.items.items() if wrappers.is_a(x, OBJECT)}, {}
            )

        matching.early.append(finish)
        return lambda: live
