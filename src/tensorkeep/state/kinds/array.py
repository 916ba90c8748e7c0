"""NumPy arrays. One with the stored shape and dtype is filled in place, since views and files may share its memory.

All arrays of a list are replaced if its length differs, one does not fit or two overlap, and those of a `deque` always.
"""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tensorkeep.format import boxes, dtypes, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.state import overlap
from tensorkeep.state.kinds.kind import Finish, Kind

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


class ArrayKind(Kind):
    is_object = False

    def matches(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        # The value codec refuses a subclass with attributes of its own, such as a mask, which would be lost.
        return np.asarray(value) if _is_bare(value) else value

    def check(self, value: Any, keys: Keys) -> Any:
        return None if _is_bare(value) and not value.dtype.hasobject else value

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        stored = matching.own_value(stored, keys)
        # One array that the state has in two places gets a second one beside it, if their values are two.
        if not _can_hold(live, stored) or matching.arrays.setdefault(id(live), stored.parts) != stored.parts:
            return self.rebuild(live, stored, keys, matching)
        fill = _fill(np.asarray(live), stored, keys, matching)

        def finish() -> Any:
            fill()
            if isinstance(live, np.ma.MaskedArray):
                live.mask = False
            return live

        return finish

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        value = matching.fresh(stored)
        if _is_array(stored) and _is_bare(template) and not isinstance(template, np.memmap):
            return lambda: value().view(type(template))
        return value


def all_fit(live: Any, stored: Any) -> bool:
    """Whether a container has the stored layout, and its arrays a place for each stored element.

    Any other is data that comes and goes, such as a history or the overlapping frames of a replay buffer.
    """
    ours, theirs = dict(tree.leaves(live)), dict(tree.leaves(stored))
    arrays = {keys: leaf for keys, leaf in ours.items() if isinstance(leaf, np.ndarray)}
    if list(ours) != list(theirs) or not all(_can_hold(leaf, theirs[keys]) for keys, leaf in arrays.items()):
        return False
    bounds = sorted(overlap.bounds(leaf)[:2] for leaf in arrays.values() if leaf.size)
    return bool(arrays) and all(first[1] <= second[0] for first, second in pairwise(bounds))


def _is_bare(array: np.ndarray) -> bool:
    return isinstance(array, np.matrix | np.memmap) or not getattr(array, "__dict__", None)


def _fill(live: np.ndarray, stored: Composite, keys: Keys, matching: Matching) -> Finish:
    part = stored.parts["bytes"]
    matching.note_origin(part, keys)
    if live.flags.c_contiguous:
        matching.report.matched += 1
        matching.fill(torch.from_numpy(live.reshape(-1).view(np.uint8)), part, keys)
        return lambda: None
    matching.regions.append(overlap.Region(live, part, boxes.whole(part.shape), keys))
    value = matching.fresh(stored)
    return lambda: np.copyto(live, value())


def _is_array(stored: Any) -> bool:
    return isinstance(stored, Composite) and stored.kind == "array"


def _can_hold(live: Any, stored: Any) -> bool:
    if not _is_array(stored) or not live.flags.writeable or stored.about["shape"] != live.shape:
        return False
    is_expanded = any(step == 0 and length > 1 for step, length in zip(live.strides, live.shape, strict=True))
    part = stored.parts["bytes"]
    is_whole = (part.dtype, part.shape) == (torch.uint8, (live.nbytes,))
    return is_whole and not is_expanded and dtypes.from_numpy(stored.about["dtype"]) == live.dtype
