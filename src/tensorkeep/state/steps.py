"""Watches optimizers' steps, to know when training has begun and when gradients are waiting for one."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.optim import SGD, Optimizer

from tensorkeep.compat import composites, tensors
from tensorkeep.compat.sharding import local
from tensorkeep.state import fence

_Mark = tuple[weakref.ref[torch.Tensor], int]

# Programs that step within `backward()` have an optimizer for each parameter, and a step must stay cheap.
_MOST_OPTIMIZERS = 8
_SAMPLE = 1 << 14


def _ends(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """The gradients of each group's first and last parameter: enough to see a backward pass."""
    for group in optimizer.param_groups:
        for parameters in (group["params"], reversed(group["params"])):
            if (grad := next((p.grad for p in parameters if p.grad is not None), None)) is not None:
                yield grad


class StepWatcher:
    """Hooks on the optimizers of one `Checkpointer`. The training thread calls it, also from within `step()`."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        self._used: dict[Optimizer, list[_Mark]] = {}
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def watch(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in map(fence.stepper, optimizers):
            if optimizer not in self._used:
                # Gradients that are there already have been used, unless there is no sign of any step.
                stepped = bool(optimizer.state) or isinstance(optimizer, SGD)
                self._used[optimizer] = _marks(optimizer) if stepped else []
                self._hooks.append(optimizer.register_step_post_hook(_hook(weakref.ref(self))))

    def after_step(self, optimizer: Optimizer) -> None:
        # A backward pass also leaves gradients that no step is meant for, as a GAN's generator does in its critic.
        for other in {optimizer, *itertools.islice(self._used, _MOST_OPTIMIZERS)}:
            self._used[other] = _marks(other)
        self._on_step()

    def has_pending_gradients(self) -> bool:
        for optimizer, used in self._used.items():
            for grad in _ends(optimizer):
                is_new = not any(seen() is grad and version == tensors.version(grad) for seen, version in used)
                # Zeros have been cleared.
                if is_new and _sample(grad).any():
                    return not self._has_overflow()
        return False

    def _has_overflow(self) -> bool:
        """Then GradScaler has skipped the step."""
        parameters = (p for optimizer in self._used for group in optimizer.param_groups for p in group["params"])
        return not all(_values(p.grad).isfinite().all() for p in parameters if p.grad is not None)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._used.clear()


def _values(grad: torch.Tensor) -> torch.Tensor:
    return composites.coo_parts(grad)["values"] if grad.is_sparse else local(grad)


def _sample(grad: torch.Tensor) -> torch.Tensor:
    values = _values(grad).flatten()
    return values[:: len(values) // _SAMPLE | 1]


def _marks(optimizer: Optimizer) -> list[_Mark]:
    return [(weakref.ref(grad), tensors.version(grad)) for grad in _ends(optimizer)]


def _hook(steps: weakref.ref[StepWatcher]) -> Callable[..., None]:
    # Weak, so that an optimizer does not keep a forgotten Checkpointer, and its lock, alive.
    def after_step(optimizer: Optimizer, *_: object) -> None:
        if watcher := steps():
            watcher.after_step(optimizer)

    # A compiled step would trace into the hook.
    untraced: Callable[..., None] = torch.compiler.disable(after_step)
    return untraced
