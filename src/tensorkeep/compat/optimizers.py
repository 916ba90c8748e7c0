"""The insides of optimizers and schedulers, and the classes that stand in for them."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

# The attribute that holds the optimizer or scheduler that these hand their calls to.
STAND_INS = {
    "accelerate.optimizer.AcceleratedOptimizer": "optimizer",
    "accelerate.scheduler.AcceleratedScheduler": "scheduler",
    "lightning.fabric.wrappers._FabricOptimizer": "optimizer",
    "lightning_fabric.wrappers._FabricOptimizer": "optimizer",
    "lightning.pytorch.core.optimizer.LightningOptimizer": "optimizer",
    "pytorch_lightning.core.optimizer.LightningOptimizer": "optimizer",
}

# These keep all parameter groups, and in `.optim` an optimizer of this rank's share.
PARTITIONED = (
    "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer",
    "fairscale.optim.oss.OSS",
)

LAST_RATES = "_last_lr"
# The lists in a scheduler's state that have an item for each group.
PER_GROUP = ("base_lrs", LAST_RATES, "min_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums")
# The list in the state of a scheduler that is made of others.
INNER_SCHEDULERS = "_schedulers"
# The private settings in a scheduler's state.
PRIVATE_SETTINGS = ("_milestones", "_schedule_phases", "_anneal_func_type")

# The frame that torch puts around every optimizer's `step()`.
_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def is_inside_step() -> bool:
    """Whether the caller is a closure or a hook of an optimizer's `step()`."""
    return any(frame.f_code is _STEP for frame, _ in traceback.walk_stack(sys._getframe()))


def untraced(function: Callable[..., None]) -> Callable[..., None]:
    """Keep a compiled step from tracing into `function`. Unlike `torch.compiler.disable`, this imports nothing yet."""
    return _disable_dynamo(function)


def run_before_every_step(hook: Callable[..., None]) -> None:
    """Make `hook` the first that any optimizer's `step()` runs. The global ones come before an optimizer's own."""
    hooks = _global_optimizer_pre_hooks
    key = next((key for key, other in hooks.items() if other is hook), None)
    if key is None:
        key = register_optimizer_step_pre_hook(hook).id
    if next(iter(hooks)) != key:
        hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]


def set_last_rates(scheduler: LRScheduler) -> None:
    """Have `get_last_lr()` tell the rates that its optimizer has now."""
    rates = [group["lr"] for group in scheduler.optimizer.param_groups]
    scheduler._last_lr = [rate if isinstance(rate, int | float) else rate.clone() for rate in rates]


def without_code(state: Any) -> Any:
    """A scheduler's state. In older versions of torch, that of `SWALR` holds one of its methods."""
    if not isinstance(state, dict) or not (callable(state.get("anneal_func")) or INNER_SCHEDULERS in state):
        return state
    kept = {key: value for key, value in state.items() if key != "anneal_func" or not callable(value)}
    if isinstance(inner := kept.get(INNER_SCHEDULERS), list):
        kept[INNER_SCHEDULERS] = list(map(without_code, inner))
    return kept


def overwrites_base_rate(group: dict[str, Any]) -> bool:
    """In older versions of torch, `SequentialLR` makes one tensor both the rate and the base rate."""
    return isinstance(group.get("lr"), Tensor) and group["lr"] is group.get("initial_lr")


def saving_hooks(optimizer: Optimizer) -> list[dict[Any, Any]]:
    return [optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks]


def has_own_saving(optimizer: Optimizer) -> bool:
    return getattr(optimizer.state_dict, "__func__", None) is not Optimizer.state_dict or any(saving_hooks(optimizer))


def has_own_loading(optimizer: Optimizer) -> bool:
    # A wrapper that has its own need not have called `Optimizer.__init__`, which makes the tables of hooks.
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict or bool(
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )
