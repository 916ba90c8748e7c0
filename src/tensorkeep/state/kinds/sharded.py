"""Parameters of which this rank holds some boxes, as in FSDP1's and ZeRO's flat tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorkeep.format.paths import Keys
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.leaves import Motion, Role, Use
from tensorkeep.state.sharded import GlobalTensor
from tensorkeep.state.weights import Watch

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


_USE = Use(Role.REPLICATED, Motion.IDLE, is_parameter=True, watch=Watch.NAN_AND_INFINITY)


class ShardedKind(Kind):
    is_object = False
    is_filled = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, GlobalTensor)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        return capture.leaves.add(value, keys, _USE, id(value) in capture.deferred)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if matching.fits(live, stored, keys):
            matching.fill(live, stored, keys)
        return lambda: live
