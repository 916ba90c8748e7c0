"""Which tensors are searched for NaN and infinity.

A parameter is known by its type. A tensor from a `state_dict()` or a dict of copies has only its path and its
shape to tell it from a mask or a metric, whose NaN or infinity must not make a checkpoint count as bad.
"""

import enum
import re
from collections.abc import Hashable
from functools import lru_cache

import torch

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
_IS_RECORD = _any_of(f"{_RECORD}|mask|best|min|max|running")


def watch(tensor: torch.Tensor, keys: Keys) -> Watch:
    """For a tensor that is neither a parameter nor a module's buffer."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Watch.NOTHING
    return _by_name(keys[:-1], keys[-1], min(tensor.dim(), 2))


@lru_cache(1 << 16)
def _by_name(holder: Keys, key: Hashable, dims: int) -> Watch:
    owner, _, name = paths.text(key).rpartition(".")
    above = paths.dotted(holder)
    is_in_model = bool(owner or _MODEL.search(above))
    if not dims or (not is_in_model and _HOLDS_RECORDS.search(above)):
        return Watch.NOTHING
    if _IS_RECORD.search(name):
        return Watch.NOTHING
    # Some models call their mask `bias`.
    if _WEIGHT.search(name) or (dims == 1 and _BIAS.fullmatch(name)):
        return Watch.NAN_AND_INFINITY
    is_likely = is_in_model or _MODEL.search(name) or (holder and dims > 1)
    return Watch.NAN_AND_PLUS_INFINITY if is_likely else Watch.NOTHING
