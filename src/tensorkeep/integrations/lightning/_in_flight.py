"""Only rank 0 is asked to save. The other ranks learn here that it has not finished, before they read."""

import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from tensorkeep.errors import RankError
from tensorkeep.ranks.rendezvous import shared_store
from tensorkeep.session.tracker import wait_for_loose_saves

_TIMEOUT = 600
_PERIOD = 0.02
# A rank 0 that has begun a save answers well within this.
_ANSWER = 5


def announce() -> Callable[[], None]:
    """Count one more save in flight. Returns what to call when it has ended."""
    store = shared_store("lightning")
    if store is not None:
        store.add("saves", 1)

    def retract() -> None:
        if store is not None:
            with suppress(dist.DistError):
                store.add("saves", -1)

    return retract


def wait_for_saves() -> None:
    wait_for_loose_saves()
    deadline = time.monotonic() + _TIMEOUT
    # The store ends with rank 0's process, and that has finished its saves by then.
    with suppress(dist.DistError):
        store = shared_store("lightning", _ANSWER)
        while store is not None and store.add("saves", 0):
            if time.monotonic() > deadline:
                raise RankError(f"rank 0 has not finished saving after {_TIMEOUT} s, so nothing can be read yet.")
            time.sleep(_PERIOD)
