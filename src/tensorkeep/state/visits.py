"""The live containers and objects that one restore has come to. None of them may get two stored values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from tensorkeep.format import merge, paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.state import containers
from tensorkeep.state.selection import HOLE

if TYPE_CHECKING:
    from tensorkeep.state.kinds.kind import Finish
    from tensorkeep.state.matching import Matching


class Contents(NamedTuple):
    """What a live value is, or has anywhere within it."""

    objects: bool = False
    # Or generators, which are filled in place too.
    tensors: bool = False
    parameters: bool = False
    arrays: bool = False


@dataclass(slots=True)
class _Visit:
    live: Any
    stored: Any
    keys: Keys
    # Some of the places that have this value were stored with another.
    is_split: bool = False


class Visits:
    """By the id of each live value, which is held so that its id stays its own. Only the restoring thread uses it."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Contents, Any]] = {}
        self._first: dict[int, _Visit] = {}

    def contents(self, live: Any, matching: Matching) -> Contents:
        kind = matching.kind_of(live)
        if not kind.holds_items:
            is_trained = isinstance(live, torch.Tensor) and live.requires_grad
            return Contents(kind.is_object, kind.is_filled, is_trained, isinstance(live, np.ndarray))
        if id(live) not in self._contents:
            found = {self.contents(item, matching) for _, item in containers.children(live)}
            self._contents[id(live)] = Contents(*map(any, zip(*found, strict=True))), live
        return self._contents[id(live)][0]

    def once(self, live: Any, stored: Any, keys: Keys, matching: Matching, fill: Callable[[], Finish]) -> Finish:
        """`fill()` for the first place that has `live`. Later ones get values of their own, unless all are equal."""
        first = self._first.setdefault(id(live), visit := _Visit(live, stored, keys))
        if first is visit:
            return fill()
        holds = self.contents(live, matching)
        if holds.objects or holds.parameters:
            # Nothing can take their place.
            self.claim_object(live, stored, keys, matching)
            return fill()
        pairs = _tensor_pairs(first.stored, stored, matching.selection.is_everything)
        first.is_split |= pairs is None or any(one != other for one, other in pairs)
        if first.is_split:
            return matching.rebuild(live, stored, keys)
        if pairs:
            return fill()
        shared, own = fill(), matching.rebuild(live, stored, keys)
        return lambda: own() if first.is_split else shared()

    def claim_object(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> None:
        """An object that is in two places of the state must have been stored with equal values in both."""
        first = self._first.setdefault(id(live), _Visit(live, stored, keys))
        if first.keys == keys:
            return
        names = paths.join(first.keys), paths.join(keys)
        if (pairs := _tensor_pairs(first.stored, stored, matching.selection.is_everything)) is None:
            matching.report.problems[names[1]] = f"is the same object as {names[0]}, but is stored with other values"
        for one, other in pairs or ():
            if one != other:
                matching.tie(names, (one, other))


def _tensor_pairs(first: Any, second: Any, is_whole: bool) -> list[tuple[Stored, Stored]] | None:
    """The tensors at the same places of two stored values. `None` if these differ in more than those tensors' bytes."""
    ours, theirs = ({k: leaf for k, leaf in tree.leaves(node) if leaf is not HOLE} for node in (first, second))
    common = [keys for keys in ours if keys in theirs]
    if (ours.keys() != theirs.keys() and (is_whole or not common)) or any(
        form(ours[k]) != form(theirs[k]) for k in common
    ):
        return None
    return [pair for k in common for pair in zip(tree.handles(ours[k]), tree.handles(theirs[k]), strict=True)]


def form(leaf: Any) -> bytes:
    """All of a stored leaf but its tensors' bytes."""
    about = (leaf.kind, leaf.about) if isinstance(leaf, Composite) else None if isinstance(leaf, Stored) else leaf
    return merge.encode((about, [(part.dtype, part.shape) for part in tree.handles(leaf)]))
