"""The insides of `nn.Module`, and of the wrappers around it."""

from operator import attrgetter
from typing import Any

from torch import nn

EXTRA_STATE = "_extra_state"
FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"

# The attribute that holds the wrapped module.
WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": "_checkpoint_wrapped_module",
    FSDP1: "_fsdp_wrapped_module",
    "fairscale.nn.data_parallel.sharded_ddp.ShardedDataParallel": "module",
    "lightning.fabric.wrappers._FabricModule": "_forward_module",
    "lightning_fabric.wrappers._FabricModule": "_forward_module",
}

_STATE_METHODS = ("load_state_dict", "state_dict", "_save_to_state_dict", "set_extra_state")
_state_methods = attrgetter(*_STATE_METHODS)


def children(module: object) -> dict[str, Any]:
    """The table of a module's children. Anything else has none."""
    return getattr(module, "_modules", {})


def parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which may hold `None`."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which may hold `None`."""
    return module._buffers


def persistent_buffers(module: nn.Module) -> dict[str, Any]:
    return {name: buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set}


def unset_buffers(module: nn.Module) -> list[str]:
    """The buffers that are `None`, and would be in the `state_dict()` otherwise."""
    return [name for name, b in module._buffers.items() if b is None and name not in module._non_persistent_buffers_set]


def version(module: nn.Module) -> int:
    return module._version


def versions(state_dict: object, default: Any = None) -> Any:
    """What a module's `state_dict()` carries beside its items: the version of each module in it, by name."""
    return getattr(state_dict, "_metadata", default)


def set_versions(state_dict: object, by_name: Any) -> None:
    vars(state_dict)["_metadata"] = by_name


def overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _hooks(part: nn.Module) -> list[Any]:
    return [getattr(hook, "hook", hook) for hook in part._load_state_dict_pre_hooks.values()]


def has_own_loading(part: nn.Module) -> bool:
    code = [*_hooks(part), type(part)._load_from_state_dict, type(part).load_state_dict]
    # Torch's quantisation observers resize their buffers as they load.
    origins = [getattr(function, "__module__", None) or "" for function in code]
    return any(not origin.startswith("torch.") or origin.startswith("torch.ao.") for origin in origins)


def tables(part: nn.Module) -> list[dict[Any, Any]]:
    """All that `state_dict()` goes by, unless the module `has_own_saving`."""
    return [part._parameters, part._buffers, part._modules, part._state_dict_pre_hooks, part._state_dict_hooks]


def has_own_saving(part: nn.Module) -> bool:
    """Whether its `state_dict()` runs code that is not that of torch's modules and wrappers."""
    hooks = [*part._state_dict_pre_hooks.values(), *part._state_dict_hooks.values()]
    code = [*hooks, part.state_dict, part._save_to_state_dict, part.get_extra_state]
    origins = [getattr(getattr(function, "func", function), "__module__", None) or "" for function in code]
    return not all(origin.startswith(("torch.nn.modules.", "torch.distributed.")) for origin in origins)


def may_migrate(part: nn.Module) -> bool:
    hooks = part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks
    return bool(hooks) or overrides(part, "_load_from_state_dict")


def has_loading(part: nn.Module) -> bool:
    """Whether there is more to loading `part` than filling its tensors."""
    is_patched = not vars(part).keys().isdisjoint(_STATE_METHODS)
    is_overridden = _state_methods(type(part)) != _state_methods(nn.Module)
    return is_patched or is_overridden or may_migrate(part) or bool(part._state_dict_hooks)


def share_members(source: nn.Module, target: nn.Module) -> None:
    """Give `target` the very children and parameters of `source`."""
    vars(target).update(_modules=source._modules, _parameters=source._parameters)
