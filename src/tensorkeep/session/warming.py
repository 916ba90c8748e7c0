"""Pinned memory for a framework's first save, whose state is not known before that save."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorkeep import devices
from tensorkeep.devices.arena import Arena
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.state.kinds.tensor import sizes

# What the next optimizer step is to set off.
_waiting: PerProcess[list[Callable[[Optimizer], None]]] = PerProcess(list)


def after_first_step(options: SaveOptions, *, on_all_ranks: bool) -> None:
    """Pin room for the next optimizer that steps, and its parameters. Without an accelerator this does nothing.

    Either all ranks will share the saving, or the first one will do it alone.
    """

    def warm(optimizer: Optimizer) -> None:
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if on_all_ranks or rank == 0:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            moments = [t for state in optimizer.state.values() if isinstance(state, dict) for t in state.values()]
            found = dict(sizes([*parameters, *moments], ranks if on_all_ranks else 1))
            arena = Arena(options.staging_limit)
            arena.warm(sum(found.values()), devices.holding(found), for_others=True)

    if devices.accelerator():
        _hook_optimizers()
        _waiting.get()[:] = [warm]


@functools.cache
def _hook_optimizers() -> None:
    def after_step(optimizer: Optimizer, *_: object) -> None:
        if waiting := _waiting.get():
            waiting.pop()(optimizer)

    # The hook stays, since a step cannot remove one. A compiled step would trace into it.
    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
