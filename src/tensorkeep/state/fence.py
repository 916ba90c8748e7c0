"""The optimizer fence: `step()` waits until what a save has left for later is copied."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from tensorkeep.compat import optimizers, sharding
from tensorkeep.runtime import forks
from tensorkeep.state import wrappers
from tensorkeep.state.modules import ModuleView


class Copy(Protocol):
    def wait_until_copied(self) -> None:
        """Return once the live tensors may change."""


# The copies that are under way: by the optimizers that were saved, and with the memory that those had then.
_pending: WeakKeyDictionary[Optimizer, list[Copy]] = WeakKeyDictionary()
_held: dict[Copy, Callable[[], set[int]]] = {}


def stepper(optimizer: Any) -> Optimizer:
    """The optimizer whose `step()` does the work."""
    optimizer = wrappers.bare(optimizer)
    inner: Optimizer = optimizer.optim if wrappers.is_partitioned(optimizer) else optimizer
    return inner


def can_defer(optimizer: Optimizer) -> bool:
    """Only torch's own are known to leave their state alone between steps."""
    inner = stepper(optimizer)
    return wrappers.is_torchs(inner) and not any(
        group.get("differentiable") or _may_be_replayed(group) for group in inner.param_groups
    )


def _may_be_replayed(group: dict[str, Any]) -> bool:
    """A CUDA graph runs no hook. An optimizer without the setting, such as SGD, does not object to being captured."""
    if "capturable" in group:
        return bool(group["capturable"])
    return not all(parameter.is_cpu for parameter in group["params"])


def quiet_parameters(views: Iterable[ModuleView], saved: Iterable[Optimizer]) -> set[int]:
    """The ids of the parameters that nothing but a fenced `step()` changes."""
    quiet: set[int] = set()
    restless: set[int] = set()
    for optimizer in saved:
        # A partitioned optimizer also receives parameters from other ranks.
        safe = can_defer(optimizer) and not wrappers.is_partitioned(optimizer)
        (quiet if safe else restless).update(id(p) for g in optimizer.param_groups for p in g["params"])
    for view in views:
        for _, part in view.parts:
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
                restless.add(id(part.weight))
    return quiet - restless


def hold(fenced: Iterable[Optimizer], copy: Copy) -> None:
    """Until `lift`, any optimizer that steps on the tensors of `fenced` first waits for `copy`."""
    tensors: list[Any] = []
    for optimizer in fenced:
        _pending.setdefault(optimizer, []).append(copy)
        tensors += _tensors(optimizer)
    if tensors:
        # The hook stays, and costs a look at an empty dict: removing it could race with a step.
        optimizers.run_before_every_step(_before_step)
        _held[copy] = cache(lambda: _memory(tensors))


def lift(fenced: Iterable[Optimizer], copy: Copy) -> None:
    _held.pop(copy, None)
    for optimizer in fenced:
        if copy in _pending.get(optimizer, ()):
            _pending[optimizer].remove(copy)


def wait_for_all() -> None:
    """For a restore, which writes to the very tensors that any save may still be copying."""
    for copy in list(_held):
        copy.wait_until_copied()


def _before_step(optimizer: Optimizer, *_: object) -> None:
    # Fused optimizers write in place without moving `_version`, so only this hook makes deferring safe.
    if _held:
        _wait(optimizer)


@optimizers.untraced
def _wait(optimizer: Optimizer) -> None:
    for copy, memory in _held.copy().items():
        # `load_state_dict` hands one optimizer's moments to another without copying them.
        if copy in _pending.get(optimizer, ()) or not memory().isdisjoint(_memory(_tensors(optimizer))):
            copy.wait_until_copied()


def _tensors(optimizer: Optimizer) -> list[Any]:
    """Its parameters and their state, in which not everything need be a tensor."""
    found = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for moments in list(optimizer.state.values()):
        found += moments.values() if isinstance(moments, dict) else [moments]
    return found


def _memory(values: list[Any]) -> set[int]:
    """The addresses of the tensors' storages, which views share. 0 stands for all that do not show one."""
    found = set()
    for tensor in values:
        if isinstance(tensor, torch.Tensor):
            try:
                found.add(sharding.local(tensor).untyped_storage().data_ptr())
            except (RuntimeError, ValueError):
                found.add(0)
    return found


@forks.in_child
def _forget_in_child() -> None:
    _held.clear()
    for copies in _pending.values():
        copies.clear()
