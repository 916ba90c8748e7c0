"""The insides of optimizers and schedulers, and the classes that stand in for them."""

import sys
import traceback

from torch.optim import Optimizer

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

# The lists in a scheduler's state that have an item for each group.
PER_GROUP = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "lr_lambdas", "base_momentums", "max_momentums")
# The list in the state of a scheduler that is made of others.
INNER_SCHEDULERS = "_schedulers"

# The frame that torch puts around every optimizer's `step()`.
_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def is_inside_step() -> bool:
    """Whether the caller is a closure or a hook of an optimizer's `step()`."""
    return any(frame.f_code is _STEP for frame, _ in traceback.walk_stack(sys._getframe()))


def has_own_loading(optimizer: Optimizer) -> bool:
    # A wrapper that has its own need not have called `Optimizer.__init__`, which makes the tables of hooks.
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict or bool(
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )
