"""Where DeepSpeed keeps each parameter's master copy, and how the model's copy is made from that.

Its own `state_dict()` calls give flat partitions without names, so they are never made.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tensorkeep.compat.sharding import Window
from tensorkeep.errors import UnsupportedError

_RUNTIME = "deepspeed.runtime."
ENGINE = _RUNTIME + "engine.DeepSpeedEngine"
_ZERO_1_2 = _RUNTIME + "zero.stage_1_and_2.DeepSpeedZeroOptimizer"
_ZERO_3 = _RUNTIME + "zero.stage3.DeepSpeedZeroOptimizer_Stage3"
# ZeRO 3 without an optimizer.
_PARAMETERS_ONLY = _RUNTIME + "zero.parameter_offload.DeepSpeedZeRoOffload"
_BF16 = _RUNTIME + "bf16_optimizer.BF16_Optimizer"
_FUSED = _RUNTIME + "fp16.fused_optimizer.FP16_Optimizer"
_UNFUSED = _RUNTIME + "fp16.unfused_optimizer.FP16_UnfusedOptimizer"

# These cut each group's concatenation. The attributes with its parameters, their flat memory, and this rank's masters.
_CONCATENATED = {
    _ZERO_1_2: ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    _BF16: ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    _FUSED: ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}


class Master(NamedTuple):
    """A parameter's place in `flat`, which the optimizer steps in its parameter group `group`."""

    parameter: torch.Tensor
    flat: torch.Tensor
    window: Window
    group: int


def _kind(wrapper: object) -> str:
    # The exact type: a subclass may keep its state anywhere.
    return f"{type(wrapper).__module__}.{type(wrapper).__qualname__}"


def stepper(wrapper: Any) -> torch.optim.Optimizer | None:
    """The ordinary optimizer within an engine's `optimizer`."""
    inner = wrapper if isinstance(wrapper, torch.optim.Optimizer) else getattr(wrapper, "optimizer", None)
    # An engine without one may have a dummy, which never steps.
    return inner if isinstance(inner, torch.optim.Optimizer) else None


def unsupported(engine: Any) -> str | None:
    """The feature of `engine` under which a name does not stand for one tensor that is in memory."""
    wrapper = engine.optimizer
    is_known = _kind(wrapper) in (*_CONCATENATED, _ZERO_3, _PARAMETERS_ONLY, _UNFUSED)
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 and engine.sequence_parallel_size == 1,
        "mixture-of-experts layers": engine.has_moe_layers,
        "offload to NVMe": any(
            getattr(offload, "device", None) == "nvme"
            for offload in (engine.zero_offload_optimizer(), engine.zero_offload_param())
        ),
        "a partial offload ratio": _kind(wrapper) == _ZERO_3
        and wrapper.offload_optimizer
        and wrapper.partial_offload != 1,
        "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
        "offload_states() in effect": getattr(wrapper, "offloaded_states", None),
        f"a {type(wrapper).__name__}": not (is_known or wrapper is None or wrapper is stepper(wrapper)),
    }
    return next((feature for feature, is_used in features.items() if is_used), None)


def masters(wrapper: Any) -> Iterator[Master]:
    """Every trained parameter that has a master copy, also those of which this rank has nothing."""
    kind = _kind(wrapper)
    if kind in _CONCATENATED:
        groups = zip(*(getattr(wrapper, name) for name in _CONCATENATED[kind]), strict=True)
        for group, (parameters, whole, flat) in enumerate(groups):
            rank = 0 if kind == _FUSED else dist.get_rank(wrapper.real_dp_process_group[group])
            for parameter in parameters:
                yield Master(parameter, flat, _overlap(parameter, whole, rank * len(flat), len(flat)), group)
    elif kind == _ZERO_3:
        for at, (parameters, flat) in enumerate(
            zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
        ):
            offset = 0
            for parameter in parameters:
                yield Master(parameter, flat, piece(parameter, offset), wrapper.sub_group_to_group_id[at])
                offset += parameter.ds_tensor.ds_numel
    elif kind == _UNFUSED:
        for group, (parameters, copies) in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
            for parameter, copy in zip(parameters, copies, strict=True):
                yield Master(parameter, copy, Window(tuple(copy.shape), 0, copy.numel()), group)


def _overlap(parameter: torch.Tensor, whole: torch.Tensor, first: int, length: int) -> Window:
    """What elements `first` to `first + length` of `whole` have of a parameter that is a view of it."""
    # The address holds under any order and padding that the configuration asks for.
    if parameter.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
        raise UnsupportedError(
            "A parameter was given other memory after deepspeed.initialize(), so its master copy cannot be found. "
            "Change it in place, or before that call."
        )
    at = int(parameter.storage_offset() - whole.storage_offset())
    start, stop = max(at, first), min(at + parameter.numel(), first + length)
    return Window(tuple(parameter.shape), start - at, max(stop - start, 0), start - first)


def piece(parameter: Any, offset: int = 0) -> Window:
    """This rank's piece of a parameter that ZeRO 3 has padded and cut."""
    length = parameter.ds_tensor.ds_numel
    start = dist.get_rank(parameter.ds_process_group) * length
    return Window(tuple(parameter.ds_shape), start, max(min(length, parameter.ds_numel - start), 0), offset)


def is_cut(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


def has_master(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "_hp_mapping")


def is_between_steps(engine: Any) -> bool:
    """Whether the engine counts batches itself, and has not had the last one of a step."""
    is_counted = engine._is_gradient_accumulation_boundary is None
    return bool(is_counted and engine.micro_steps % engine.gradient_accumulation_steps())


@torch.no_grad()
def refresh(wrapper: Any) -> None:
    """Make the model's parameters from the masters, as the end of a step does. All ranks take part."""
    kind = _kind(wrapper)
    if kind in (_ZERO_1_2, _BF16):
        wrapper.update_lp_params()
        # The views behind `safe_get_full_optimizer_state` may be of moments that are gone.
        wrapper._hp_optimizer_states_linked = False
        if (inner := stepper(wrapper)) and inner.state:
            wrapper._lazy_init_hp_params_optimizer_state()
    elif kind == _ZERO_3:
        # Gathered copies are dropped, and only the small, persistent ones are gathered again.
        wrapper.checkpoint_event_prologue()
        for own, flat in zip(wrapper.fp16_partitioned_groups_flat, wrapper.fp32_partitioned_groups_flat, strict=True):
            own.data.copy_(flat.data)
        wrapper.checkpoint_event_epilogue()
    elif kind == _PARAMETERS_ONLY:
        wrapper.partition_all_parameters()
        for parameter in wrapper.module.parameters():
            parameter.ds_secondary_tensor = None
    else:
        for parameter, flat, window, _ in masters(wrapper):
            parameter.copy_(flat.view(-1)[window.offset : window.offset + window.count].view(window.shape))
