"""Accelerate lets a script call `save_state(folder)` on the main process alone. Only waiting tells if it does."""

import enum
import time
from collections import Counter

import torch.distributed as dist

from tensorkeep.ranks.rendezvous import shared_store
from tensorkeep.runtime import log

# How long rank 0 waits for any other rank, in seconds: at first, and once it knows that it saves alone.
_FIRST_WAIT, _LATER_WAIT = 10.0, 0.05
_TOGETHER = b"together"

# By process group: the calls that this rank has dealt with, and rank 0's saves in a row without the others.
_calls: Counter[object] = Counter()
_alone: Counter[object] = Counter()


class Participants(enum.Enum):
    """Which ranks take part in a save."""

    ALL = enum.auto()
    ALONE = enum.auto()
    # This rank came after rank 0 had given up on it.
    MISSED = enum.auto()


def find_participants(clock: int) -> Participants:
    """`clock` is equal on ranks that are at the same point of training."""
    if (notes := shared_store("accelerate")) is None:
        return Participants.ALL
    world, without_others = dist.group.WORLD, f"alone {clock}"
    if dist.get_rank():
        # Whoever writes a call's key first decides for all.
        while True:
            _calls[world] += 1
            verdict = notes.compare_set(str(_calls[world]), "", _TOGETHER)
            if verdict == _TOGETHER:
                return Participants.ALL
            if verdict == without_others.encode():
                notes.set(f"late {_calls[world]}", "yes")
                return Participants.MISSED
    saves_alone = _alone[world] and not notes.check([f"late {_calls[world]}"])
    _calls[world] += 1
    key, deadline = str(_calls[world]), time.monotonic() + (_LATER_WAIT if saves_alone else _FIRST_WAIT)
    while not notes.check([key]) and time.monotonic() < deadline:
        time.sleep(0.001)
    if notes.compare_set(key, "", without_others) == _TOGETHER:
        _alone[world] = 0
        return Participants.ALL
    if not saves_alone:
        log.warn(
            f"No other rank called save_state() within {_FIRST_WAIT:g} s, so rank 0 saves alone. Call it on every "
            "rank to keep their generators too, and to share the writing."
        )
    _alone[world] += 1
    return Participants.ALONE
