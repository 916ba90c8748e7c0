"""The optimizer fence: `step()` waits until what a save has left for later is copied."""

from collections.abc import Iterable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from tensorkeep.runtime import forks
from tensorkeep.state import wrappers
from tensorkeep.state.modules import ModuleView


class Copy(Protocol):
    def wait_until_copied(self) -> None:
        """Return once the live tensors may change."""


_pending: WeakKeyDictionary[Optimizer, list[Copy]] = WeakKeyDictionary()


def stepper(optimizer: Any) -> Optimizer:
    """The optimizer whose `step()` does the work."""
    optimizer = wrappers.bare(optimizer)
    inner: Optimizer = optimizer.optim if wrappers.is_partitioned(optimizer) else optimizer
    return inner


def can_defer(optimizer: Optimizer) -> bool:
    """Only torch's own are known to leave their state alone between steps. A CUDA graph runs no hook."""
    inner = stepper(optimizer)
    return type(inner).__module__.startswith("torch.optim.") and not any(
        group.get("capturable") or group.get("differentiable") for group in inner.param_groups
    )


def quiet_parameters(views: Iterable[ModuleView], optimizers: Iterable[Optimizer]) -> set[int]:
    """The ids of the parameters that nothing but a fenced `step()` changes."""
    quiet: set[int] = set()
    restless: set[int] = set()
    for optimizer in optimizers:
        # A partitioned optimizer also receives parameters from other ranks.
        safe = can_defer(optimizer) and not wrappers.is_partitioned(optimizer)
        (quiet if safe else restless).update(id(p) for g in optimizer.param_groups for p in g["params"])
    for view in views:
        for _, part in view.parts:
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
                restless.add(id(part.weight))
    return quiet - restless


def hold(optimizers: Iterable[Optimizer], copy: Copy) -> None:
    for optimizer in optimizers:
        if optimizer not in _pending:
            # The hook stays, and costs a look at an empty list: removing it could race with a step.
            optimizer.register_step_pre_hook(_before_step)
            _pending[optimizer] = []
        _pending[optimizer].append(copy)


def lift(optimizers: Iterable[Optimizer], copy: Copy) -> None:
    for optimizer in optimizers:
        if copy in _pending.get(optimizer, ()):
            _pending[optimizer].remove(copy)


def wait_for_all() -> None:
    """For a restore, which writes to the very tensors that any save may still be copying."""
    for optimizer in list(_pending):
        _before_step(optimizer)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    # Fused optimizers write in place without moving `_version`, so only this hook makes deferring safe.
    for copy in list(_pending.get(optimizer, ())):
        copy.wait_until_copied()


@forks.in_child
def _forget_in_child() -> None:
    for copies in _pending.values():
        copies.clear()
