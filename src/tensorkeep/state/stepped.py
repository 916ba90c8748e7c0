"""The optimizers of this process, for a state that holds their moments but not them."""

import weakref
from functools import cache

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorkeep.state import wrappers

_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@cache
def track() -> None:
    register_optimizer_step_post_hook(_note)


def optimizers() -> list[Optimizer]:
    """Those of torch's own that have taken a step since `track`, other than a compiled one."""
    return list(_stepped)


def _note(optimizer: Optimizer, *_: object) -> None:
    # Anything more would break a compiled step's graph.
    if not torch.compiler.is_compiling() and wrappers.is_torchs(optimizer):
        _stepped.add(optimizer)
