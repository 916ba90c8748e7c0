"""FSDP1's flat parameters, read as windows on the parameters that they are made of.

Its own `state_dict()` gathers every layer on every rank, so it is never called.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tensorkeep.state.sharded import Sharded, Window
from tensorkeep.state.wrappers import FSDP1, is_a


class Original(NamedTuple):
    """One parameter as it was declared."""

    # The modules and attribute names that it had: more than one if it was tied.
    places: list[tuple[nn.Module, str]]
    value: Sharded
    # What an optimizer is given in its stead, and where in that it lies.
    parameter: torch.Tensor
    window: Window


def originals(wrappers: Iterable[Any]) -> Iterator[Original]:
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
                yield Original(places, window.view(shard), flat, window)
            else:
                yield Original(places, window.view(shard), flat._params[position], Window(tuple(shape), start, count))


def drop_gathered(module: nn.Module) -> None:
    """After a forward pass with no backward, FSDP1 keeps gathered weights, and would use them over restored ones."""
    parts: Iterable[Any] = module.modules()
    for handle in (part._handle for part in parts if is_a(part, FSDP1)):
        # Before its first forward pass it has no memory for them.
        if handle and hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)
