"""Which tensors are searched for NaN and infinity.

A parameter is known by its type, or by its address if an object's `state_dict()` has detached it. A copy has only its
path and its shape to tell it from a mask or a metric, whose NaN or infinity must not make a checkpoint count as bad.
Any tensor that requires gradients counts as a parameter. A copy that is named like a weight is searched as one. A copy
that only lies below a name such as `model` or `ema`, or has a parameter's shape, may hold minus infinity.
"""

import enum
import re
import types
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorkeep.compat import sharding
from tensorkeep.format import paths
from tensorkeep.format.paths import Keys


class Watch(enum.IntEnum):
    """What makes a tensor count as diverged."""

    NOTHING = 0
    # It may be an attention mask, so minus infinity is allowed.
    NAN_AND_PLUS_INFINITY = 1
    NAN_AND_INFINITY = 2


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({words})s?(?![a-z])", re.IGNORECASE)


_WEIGHT = _any_of("weight|w|kernel|param|parameter")
_BIAS = _any_of("bias|b")
_MODEL = _any_of("weight|param|parameter|model|module|net|network|ema|shadow|teacher|student|state_dict")
_RECORD = "loss|losse|metric|score|stat|history|log|result|accuracy|acc|buffer|replay|cache|queue|data|batch"
_HOLDS_RECORDS = _any_of(_RECORD)
# As `train_loss` does, and `batch_norm` or `score_head` does not.
_ENDS_IN_RECORDS = re.compile(rf"{_HOLDS_RECORDS.pattern}(\.|$)", re.IGNORECASE)
_IS_RECORD = _any_of(f"{_RECORD}|mask|best|min|max|running")
# Within a model it is a logarithm, as in `log_std`.
_LOG = _any_of("log")


def address(tensor: torch.Tensor) -> int:
    """Where this rank's elements begin, or 0 if they are in no one place."""
    part = sharding.local(tensor)
    return part.data_ptr() if type(part) in sharding.PLAIN and part.layout is torch.strided else 0


def _held(holder: Any) -> Iterator[Any]:
    """An object's attributes, what its `state_dict` has bound, and the items of its lists of modules or optimizers."""
    method = holder.state_dict
    cells = [cell.cell_contents for cell in getattr(method, "__closure__", None) or () if cell != types.CellType()]
    held: list[Any] = [getattr(method, "__self__", None), *cells, *getattr(holder, "__dict__", {}).values()]
    for value in held:
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        if isinstance(next(iter(items), None), nn.Module | nn.Parameter | Optimizer):
            yield from items


def held_by(holder: Any) -> Iterator[int]:
    """The addresses of the parameters that an object holds, by themselves or in modules."""
    for value in _held(holder):
        if isinstance(value, nn.Module | nn.Parameter):
            yield from filter(None, map(address, value.parameters() if isinstance(value, nn.Module) else [value]))


def moments_held_by(holder: Any) -> Iterator[int]:
    """The addresses of the state of the optimizers that an object holds."""
    states = (state for value in _held(holder) if isinstance(value, Optimizer) for state in value.state.values())
    moments = (moment for state in states if isinstance(state, dict) for moment in state.values())
    return filter(None, (address(moment) for moment in moments if isinstance(moment, torch.Tensor)))


def watch(tensor: torch.Tensor, keys: Keys, shapes: Callable[[], set[torch.Size]] = set) -> Watch:
    """For a tensor that is neither a parameter nor a module's buffer. `shapes` are those of the modules' weights."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Watch.NOTHING
    if (found := _by_name(keys[:-1], keys[-1], min(tensor.dim(), 2))) is not None:
        return found
    # Beside a module, a tensor whose name does not tell is a weight only as a copy of one of the module's.
    return Watch.NAN_AND_PLUS_INFINITY if not shapes() or tensor.shape in shapes() else Watch.NOTHING


@lru_cache(1 << 16)
def _by_name(holder: Keys, key: Hashable, dims: int) -> Watch | None:
    """`None` for what may as well be a weight as a table of another kind."""
    owner, _, name = paths.text(key).rpartition(".")
    above = paths.dotted(holder)
    is_in_model = bool(owner or _MODEL.search(above))
    records = _ENDS_IN_RECORDS if name in ("weight", "kernel") else _HOLDS_RECORDS
    if not dims or (not is_in_model and records.search(above)):
        return Watch.NOTHING
    if _IS_RECORD.search(_LOG.sub("", name) if owner else name):
        return Watch.NOTHING
    # Some models call their mask `bias`.
    if _WEIGHT.search(name) or (dims == 1 and _BIAS.fullmatch(name)):
        return Watch.NAN_AND_INFINITY
    if _MODEL.search(above) or _MODEL.search(owner) or _MODEL.search(name):
        return Watch.NAN_AND_PLUS_INFINITY
    return None if owner or (holder and dims > 1) else Watch.NOTHING
