"""Watches optimizers' steps, to know when training has begun and when gradients are waiting for one.

It knows only the optimizers in the state. It can miss gradients from before the `Checkpointer` was made, or from before
another optimizer's step.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.optim import SGD, Optimizer

from tensorkeep.compat import composites, tensors
from tensorkeep.compat.optimizers import untraced
from tensorkeep.compat.sharding import local
from tensorkeep.state import fence

# By the id of a gradient: the gradient, and its version.
_Marks = dict[int, tuple[weakref.ref[torch.Tensor], int]]

# Programs that step within `backward()` have an optimizer for each parameter, and a step must stay cheap.
_MOST_OPTIMIZERS = 8
_SAMPLE = 1 << 14


def _ends(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """The gradients of each group's first and last parameter: enough to see a backward pass."""
    for group in optimizer.param_groups:
        for parameters in (group["params"], reversed(group["params"])):
            if (grad := next((p.grad for p in parameters if p.grad is not None), None)) is not None:
                yield grad


@dataclass
class _Watched:
    """What a `StepWatcher` knows of one optimizer, which it does not keep alive. The training thread has it."""

    optimizer: weakref.ref[Optimizer]
    hook: torch.utils.hooks.RemovableHandle
    # The gradients as the last step left them.
    used: _Marks
    # The numbers of writes after which a gradient on an accelerator has been cleared. `zero_grad` makes one.
    clearing: set[int] = field(default_factory=lambda: {1})

    def is_pending(self, grad: torch.Tensor) -> bool:
        mark = self.used.get(id(grad))
        writes = tensors.version(grad) - mark[1] if mark and mark[0]() is grad else None
        # To look at the values on an accelerator is to wait for all the work that is queued there.
        if writes == 0 or (writes in self.clearing and not grad.is_cpu):
            return False
        if _sample(grad).any():
            return True
        if writes:
            self.clearing.add(writes)
        return False


class StepWatcher:
    """Hooks on the optimizers of one `Checkpointer`. The training thread calls it, also from within `step()`."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        # By the optimizer's id.
        self._watched: dict[int, _Watched] = {}

    def watch(self, optimizers: Iterable[Optimizer]) -> None:
        """Watch these, and no others."""
        wanted = {id(optimizer): optimizer for optimizer in map(fence.stepper, optimizers)}
        for key, watched in list(self._watched.items()):
            if key not in wanted or watched.optimizer() is not wanted[key]:
                self._watched.pop(key).hook.remove()
        for key, optimizer in wanted.items():
            if key not in self._watched:
                # Gradients that are there already have been used, unless there is no sign of any step.
                stepped = bool(optimizer.state) or isinstance(optimizer, SGD)
                hook = optimizer.register_step_post_hook(_hook(weakref.ref(self)))
                self._watched[key] = _Watched(weakref.ref(optimizer), hook, _marks(optimizer) if stepped else {})

    @property
    def is_watching(self) -> bool:
        return bool(self._watched)

    def after_step(self, optimizer: Optimizer) -> None:
        # A backward pass also leaves gradients that no step is meant for, as a GAN's generator does in its critic.
        for key in {id(optimizer), *itertools.islice(self._watched, _MOST_OPTIMIZERS)}:
            if (watched := self._watched.get(key)) and (other := watched.optimizer()) is not None:
                watched.used = _marks(other)
        self._on_step()

    def has_pending_gradients(self) -> bool:
        alive = [(watched, o) for watched in self._watched.values() if (o := watched.optimizer()) is not None]
        if not any(watched.is_pending(grad) for watched, optimizer in alive for grad in _ends(optimizer)):
            return False
        # After an overflow GradScaler has skipped the step.
        parameters = (p for _, optimizer in alive for group in optimizer.param_groups for p in group["params"])
        return all(_values(p.grad).isfinite().all() for p in parameters if p.grad is not None)

    def close(self) -> None:
        self.watch(())


def _values(grad: torch.Tensor) -> torch.Tensor:
    return composites.coo_parts(grad)["values"] if grad.is_sparse else local(grad)


def _sample(grad: torch.Tensor) -> torch.Tensor:
    values = _values(grad).flatten()
    return values[:: len(values) // _SAMPLE | 1]


def _marks(optimizer: Optimizer) -> _Marks:
    return {id(grad): (weakref.ref(grad), tensors.version(grad)) for grad in _ends(optimizer)}


def _hook(steps: weakref.ref[StepWatcher]) -> Callable[..., None]:
    # Weak, so that an optimizer does not keep a forgotten Checkpointer, and its lock, alive.
    def after_step(optimizer: Optimizer, *_: object) -> None:
        if watcher := steps():
            watcher.after_step(optimizer)

    return untraced(after_step)
