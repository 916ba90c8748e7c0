"""The leaves of each module and optimizer, kept from one save to the next for as long as they hold.

Every save still asks for the `state_dict()`, so it sees a replaced parameter, a new buffer or a hook. What it is spared
is checking, naming and encoding the tensors one by one. The cache has only their forms, so it keeps no memory alive.
"""

import marshal
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from tensorkeep.compat.sharding import PLAIN
from tensorkeep.format.paths import Keys
from tensorkeep.format.values import Constant
from tensorkeep.state.leaves import Leaves, Pattern

_ATTRIBUTES = "__class__", "dtype", "shape", "device", "requires_grad", "is_leaf"
_FORM: list[Callable[[torch.Tensor], Any]] = [*map(attrgetter, _ATTRIBUTES), torch.Tensor.stride]


class _Known(NamedTuple):
    # All that the other two depend on.
    stamp: object
    stored: Constant
    patterns: dict[str, Pattern]


class LeafCache:
    """Only the thread that saves uses it."""

    def __init__(self) -> None:
        self._last: dict[Keys, _Known] = {}
        self._known: dict[Keys, _Known] = {}

    def begin(self) -> None:
        """A save begins. What the last one had no use for is dropped."""
        self._last, self._known = self._known, {}

    def capture(self, keys: Keys, tensors: list[Any], about: Any, leaves: Leaves, build: Callable[[], Any]) -> Any:
        """What `build` returns, having added `tensors` to `leaves`. `about` is all else that it goes by, in built-ins.

        `None`, with nothing done, unless all are plain tensors and each distinct one has an address of its own. Other
        ties, and refusals, are worked out anew at each save.
        """
        if not PLAIN.issuperset(map(type, tensors)):
            return None
        try:
            addresses = list(map(torch.Tensor.data_ptr, tensors))
            # This version writes equal values as equal bytes.
            stamp: list[Any] = [marshal.dumps(about, 2), *(list(map(ask, tensors)) for ask in _FORM)]
        except (RuntimeError, ValueError):
            # A sparse or nested tensor has no one address or shape.
            return None
        last = dict(zip(addresses, range(len(tensors)), strict=True))
        if 0 in last or len(last) != len(set(map(id, tensors))) or leaves.has_any(last):
            return None
        stamp += list(map(last.get, addresses)), leaves.is_per_rank(keys)
        known = self._last.get(keys)
        # What could not be encoded once for all has more than built-ins, and `marshal` sees only an array's bytes.
        if known and known.stored.encoded and known.stamp == stamp and leaves.by_name.keys().isdisjoint(known.patterns):
            leaves.repeat(known.patterns, tensors, addresses)
        else:
            built, patterns = build(), leaves.patterns(last)
            # A quantized tensor makes no leaf.
            if len(patterns) < len(last):
                return built
            known = _Known(stamp, Constant(built), patterns)
        self._known[keys] = known
        return known.stored
