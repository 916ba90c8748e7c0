"""The insides of `DTensor` and of FSDP1.

FSDP1's own `state_dict()` gathers every layer on every rank, so its flat parameters are read as windows instead.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

PLAIN = frozenset({torch.Tensor, nn.Parameter})
# The name of FSDP1's flat parameter in the module that it wraps.
FLAT_PARAMETER = "_flat_param"


@dataclass(frozen=True)
class Window:
    """Elements `start` to `start + count` of a global tensor, held from `offset` on in a flat one."""

    shape: tuple[int, ...]
    start: int
    count: int
    offset: int = 0


class Flattened(NamedTuple):
    """One of the parameters that FSDP1 has put into a flat one."""

    # The modules and attribute names that it had: more than one if it was tied.
    places: list[tuple[nn.Module, str]]
    # This rank's memory of the flat parameter, and where in that it lies.
    shard: torch.Tensor
    in_shard: Window
    # What an optimizer is given in its stead, and where in that it lies.
    parameter: torch.Tensor
    in_parameter: Window


def is_dtensor(value: object) -> bool:
    if type(value) in PLAIN:
        return False
    # Importing it takes most of a second, and nobody has one before that.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def local(tensor: Any) -> torch.Tensor:
    """The memory that this rank has of `tensor`."""
    part: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return part


def listed_shards(value: Any) -> list[tuple[Sequence[int], torch.Tensor]] | None:
    """The offsets and local tensors of torch's `ShardedTensor`, or of a `DTensor` over `LocalShardsWrapper`."""
    if type(value) in PLAIN:
        return None
    if is_dtensor(value):
        part: Any = local(value)
        has_list = hasattr(part, "local_offsets")
        return list(zip(part.local_offsets(), part.local_shards(), strict=False)) if has_list else None
    kind = getattr(sys.modules.get("torch.distributed._shard.sharded_tensor.api"), "ShardedTensorBase", None)
    if kind is None or not isinstance(value, kind):
        return None
    return [(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]


def is_box(placement: object) -> bool:
    return type(placement).__name__ in ("Shard", "_StridedShard")


def swap(live: torch.Tensor, new: torch.Tensor) -> None:
    """Make `live` the tensor that `new` is, for all who hold it."""
    if type(live).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        # `swap_tensors` would lose a parameter's subclass, and refuses the weights of an RNN, which has weak
        # references to them.
        torch._C._swap_tensor_impl(live, new.detach().requires_grad_(live.requires_grad))
        return
    if isinstance(live, torch.nn.Parameter):
        new = torch.nn.Parameter(new, live.requires_grad)
    vars(new).update(vars(live) | vars(new))
    torch.utils.swap_tensors(live, new)


def adopt(live: torch.Tensor, new: torch.Tensor) -> None:
    """Give a subclass the inner tensors and the context of another of its type, shape and device."""
    vars(local(live)).update(vars(local(new)))


def as_shard_of(like: Any, part: torch.Tensor) -> torch.Tensor:
    """A `DTensor` with the layout of `like`. `from_local` takes a view of `part`, which a subclass may not offer."""
    spec = replace(like._spec, tensor_meta=like._spec.tensor_meta._replace(dtype=part.dtype))
    made: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor(part, spec, requires_grad=False)
    return made


def flattened(wrappers: Iterable[Any]) -> Iterator[Flattened]:
    for wrapper in wrappers:
        if wrapper._handle is None:
            continue
        flat = wrapper._handle.flat_param
        # Between a forward and a backward pass `flat` may be the gathered whole.
        shard = getattr(flat, "_local_shard", flat)
        described = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        for position, (info, shape, part) in enumerate(described):
            start, count = part.intra_param_start_idx or 0, part.numel_in_shard or 0
            window = Window(tuple(shape), start, count, part.offset_in_shard or 0)
            places = [(info.module, info.param_name)] + [
                (tie.module, tie.param_name)
                for tie in flat._shared_param_infos
                if tie.prim_module is info.module and tie.prim_param_name == info.param_name
            ]
            if flat._params is None:
                yield Flattened(places, shard, window, flat, window)
            else:
                yield Flattened(places, shard, window, flat._params[position], Window(tuple(shape), start, count))


def shard_shape(parameter: torch.Tensor, count: int) -> tuple[int, ...]:
    """Its shape between passes, given the `count` of elements that this rank has. It may be gathered just now."""
    shard = getattr(parameter, "_local_shard", parameter)
    is_original = hasattr(parameter, "_fsdp_flattened") and not hasattr(parameter, "_is_flat_param")
    return (count,) if is_original and shard.numel() != count else shard.shape


def drop_gathered(wrappers: Iterable[Any]) -> None:
    """After a forward pass with no backward, FSDP1 keeps gathered weights, and would use them over restored ones."""
    for handle in (wrapper._handle for wrapper in wrappers):
        # Before its first forward pass it has no memory for them.
        if handle and hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)
