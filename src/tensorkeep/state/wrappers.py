"""Wrappers that other code puts around modules and optimizers, known by type and without importing them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import nn

FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"

# The attribute that holds the wrapped module.
_MODULE_WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": "_checkpoint_wrapped_module",
    FSDP1: "_fsdp_wrapped_module",
    "fairscale.nn.data_parallel.sharded_ddp.ShardedDataParallel": "module",
    "lightning.fabric.wrappers._FabricModule": "_forward_module",
    "lightning_fabric.wrappers._FabricModule": "_forward_module",
}

# Nobody gives a child one of these names. A child called `module` is common enough.
_TELLING_NAMES = frozenset(name for name in _MODULE_WRAPPERS.values() if name.startswith("_"))
PARALLEL = "module."

# The attribute that holds the optimizer or scheduler that these hand their calls to.
_STAND_INS = {
    "accelerate.optimizer.AcceleratedOptimizer": "optimizer",
    "accelerate.scheduler.AcceleratedScheduler": "scheduler",
    "lightning.fabric.wrappers._FabricOptimizer": "optimizer",
    "lightning_fabric.wrappers._FabricOptimizer": "optimizer",
    "lightning.pytorch.core.optimizer.LightningOptimizer": "optimizer",
    "pytorch_lightning.core.optimizer.LightningOptimizer": "optimizer",
}

# These keep all parameter groups, and in `.optim` an optimizer of this rank's share.
_PARTITIONED_OPTIMIZERS = (
    "torch.distributed.optim.zero_redundancy_optimizer.ZeroRedundancyOptimizer",
    "fairscale.optim.oss.OSS",
)


@dataclass(frozen=True)
class PerRank:
    """Marks a module, optimizer or tensor that differs by rank on purpose. Each rank's is stored."""

    obj: Any


@lru_cache(maxsize=1024)
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)


def is_a(value: object, *names: str) -> bool:
    kind: type = type(value)
    return not _lineage(kind).isdisjoint(names)


@lru_cache(maxsize=1024)
def _inner_name(kind: type) -> str | None:
    return next((inner for name, inner in _MODULE_WRAPPERS.items() if name in _lineage(kind)), None)


def inner_name(module: object) -> str | None:
    """The name under which a wrapper holds its module; `None` for anything else."""
    kind: type = type(module)
    return _inner_name(kind)


def unwrap(module: nn.Module) -> nn.Module:
    while name := inner_name(module):
        module = getattr(module, name)
    return module


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module below `module`, wrappers too, with the prefix that it would have without wrappers."""
    yield prefix, module
    inner = inner_name(module)
    for name, child in module._modules.items():
        # Fabric's wrapper holds its module twice.
        if child is not None and inner in (None, name):
            yield from walk(child, prefix if inner else f"{prefix}{name}.")


def plain_key(module: Any, key: str) -> str:
    """`key` of the module's `state_dict()` without the wrappers' names. Some leave theirs out already."""
    kept = []
    for part in key.split("."):
        while (inner := inner_name(module)) and inner != part:
            module = getattr(module, inner)
        if not inner:
            kept.append(part)
        module = getattr(module, "_modules", {}).get(part)
    return ".".join(kept)


def plain_name(name: str) -> str:
    """A dotted name without the parts that are surely wrappers', where there is no module to look at."""
    return ".".join(part for part in name.split(".") if part not in _TELLING_NAMES)


def bare(value: object) -> Any:
    """The optimizer or scheduler behind a framework's stand-in. Anything else as it is."""
    kind: type = type(value)
    names = _lineage(kind).intersection(_STAND_INS)
    return bare(getattr(value, _STAND_INS[min(names)])) if names else value


def is_partitioned(optimizer: object) -> bool:
    return is_a(bare(optimizer), *_PARTITIONED_OPTIMIZERS)


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))
