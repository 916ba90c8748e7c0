"""`resize`: the tensors that may have another size than the stored ones, and get the part that both have."""

from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import containers
from tensorkeep.state.selection import Patterns, Selection
from tensorkeep.state.sharded import is_sharded
from tensorkeep.state.survey import Survey


class Resizing:
    """The patterns of one attempt to restore, for the thread that restores. A tied tensor goes by any of its names."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = Selection(skip=patterns)
        self._ids: set[int] = set()
        self._places: set[Keys] = set()

    def find(self, state: Tree, survey: Survey, stored: Tree) -> None:
        """Look for the tensors that the patterns cover."""
        if self._patterns.is_everything:
            return
        found = [((*keys, key), value) for keys, view in survey.modules() for key, value in view.values.items()]
        found += _loose(state, ())
        self._ids = {id(value) for keys, value in found if _is_tensor(value) and self._matches(keys)}
        self._places = {keys for keys, value in found if id(value) in self._ids}
        for keys, _ in tree.leaves(stored):
            self._matches(keys)

    def _matches(self, keys: Keys) -> bool:
        return self._patterns.skips(paths.join(keys))

    def allows(self, live: object, keys: Keys | None) -> bool:
        if self._patterns.is_everything:
            return False
        return id(live) in self._ids or (keys is not None and (keys in self._places or self._matches(keys)))

    def unused(self) -> list[str]:
        return [line.replace("skip", "resize", 1) for line in self._patterns.unused()]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_sharded(value)


def _loose(node: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    for key, item in containers.children(node):
        yield from [((*keys, key), item)] if _is_tensor(item) else _loose(item, (*keys, key))
