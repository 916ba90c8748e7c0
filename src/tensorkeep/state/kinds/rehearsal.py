"""A trial run of a module's load hooks, which may know older names and shapes. It changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tensorkeep.compat import modules, sharding
from tensorkeep.format import tree
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import leaves
from tensorkeep.state.kinds import subclass
from tensorkeep.state.modules import ModuleView


class Rehearsal(NamedTuple):
    """What is still missing or unexpected after the hooks, and the stored key of each value that they only rename."""

    missing: set[str]
    unexpected: set[str]
    renamed: dict[str, str]


class Copies(TorchFunctionMode):
    """Notes the target and the source of each `copy_` on the thread that restores, and may leave it undone."""

    def __init__(self, are_done: bool) -> None:
        self._are_done = are_done
        self._seen: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1:
            self._seen.append((args[0], args[1]))
        return func(*args, **(kwargs or {})) if self._are_done or func is not torch.Tensor.copy_ else args[0]

    def renamed(self, view: ModuleView, handed: Tree) -> dict[str, str]:
        """For each parameter that was copied from another key of `handed` than its own, that key."""
        if not self._seen:
            return {}
        sources = {id(tensor): key for key, tensor in handed.items()}
        targets = {id(p): prefix + name for prefix, part in view.parts for name, p in modules.parameters(part).items()}
        pairs = [(targets.get(id(target)), sources.get(id(source))) for target, source in self._seen]
        return {new: old for new, old in pairs if new and old and handed.get(new) is not handed[old]}


def _stand_in(tensor: Any) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor):
        kind: Any = type(tensor)
        made: torch.Tensor = kind(False, "meta", tensor.dtype)
        return made
    hollow = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(hollow, False) if isinstance(tensor, nn.Parameter) else hollow


@contextmanager
def _stand_ins(view: ModuleView) -> Iterator[None]:
    """Within, the module has tensors without data. What is assigned to its attributes is undone afterwards."""
    tables: list[dict[str, Any]] = [
        t for _, part in view.parts for t in (modules.parameters(part), modules.buffers(part), vars(part))
    ]
    before = [dict(table) for table in tables]
    # FSDP's hooks would take a stand-in for the parameter that they are to look after from then on.
    is_sharded = any(map(sharding.is_dtensor, view.values.values()))
    try:
        for table in tables:
            for name, tensor in table.items():
                if nn.parameter.is_lazy(tensor) or (
                    not is_sharded and isinstance(tensor, torch.Tensor) and leaves.is_dense(tensor)
                ):
                    table[name] = _stand_in(tensor)
        yield
    finally:
        for table, items in zip(tables, before, strict=True):
            table.clear()
            table.update(items)


def rehearse(view: ModuleView, stored: Tree, shapes: dict[str, Any]) -> Rehearsal | None:
    """The hooks see tensors without data, which have the stored shapes or those of `shapes`. Nothing is copied.

    `None` if there are no hooks, or they cannot work with that.
    """
    if view.is_flattened or not any(modules.may_migrate(part) for _, part in view.parts):
        return None
    if torch.__future__.get_swap_module_params_on_conversion():
        return None
    forms = {key: (item.shape, item.dtype) for key, item in stored.items() if isinstance(item, Stored)}
    forms |= {
        key: (item.about["shape"], item.about["dtype"]) for key, item in stored.items() if subclass.is_stored(item)
    }
    hollow = {
        key: torch.empty(shapes.get(key, shape), dtype=dtype, device="meta")
        for key, (shape, dtype) in forms.items()
        if isinstance(key, str) and not key.endswith(modules.EXTRA_STATE)
    }
    with _stand_ins(view), suppress(Exception), Copies(are_done=False) as copies:
        missing, unexpected = view.load(hollow, tree.transform(modules.versions(stored, {}), lambda leaf: leaf))
        unexpected = {*unexpected, *(stored.keys() - hollow.keys())}
        return Rehearsal(set(missing), unexpected, copies.renamed(view, hollow))
    return None
