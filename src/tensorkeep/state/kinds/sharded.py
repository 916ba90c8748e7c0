"""Tensors of which this rank holds some boxes: `tk.Sharded`, torch's `ShardedTensor`, and the parts of flat tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format.paths import Keys
from tensorkeep.state import sharded, weights
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.kinds.tensor import materialise
from tensorkeep.state.leaves import Motion, Role, Use
from tensorkeep.state.sharded import GlobalTensor, Sharded
from tensorkeep.state.weights import Watch

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey


_WEIGHT = Use(Role.REPLICATED, Motion.IDLE, is_parameter=True, watch=Watch.NAN_AND_INFINITY)


class ShardedKind(Kind):
    is_object = False
    is_filled = True

    def matches(self, value: Any) -> bool:
        return sharded.is_sharded(value)

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        return isinstance(value, Sharded)

    def survey(self, entry: Any, keys: Keys, survey: Survey) -> None:
        survey.place(entry, keys)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        whole = sharded.of(value)
        held = whole.local if whole.local is not None else None if value is whole else _any_shard(whole)
        if held is None or held.requires_grad or weights.address(held) in capture.leaves.parameters:
            use = _WEIGHT
        else:
            use = Use(Role.REPLICATED, Motion.OTHER, is_parameter=False, watch=weights.watch(held, keys))
        return capture.leaves.add(whole, keys, use, id(value) in capture.deferred)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        whole = sharded.of(live)
        if matching.fits(whole, stored, keys):
            if whole.like and whole.local is not None and whole.local.is_meta:
                whole = whole.like(materialise(whole.local, stored, matching))
            matching.fill(whole, stored, keys)
        return lambda: live

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        return [(entry.tensor, entry.tensor.nbytes)]


def _any_shard(whole: GlobalTensor) -> torch.Tensor:
    return whole.shards[0][1] if whole.shards else torch.empty(0, device="cpu")
