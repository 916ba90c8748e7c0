"""DCP's names: a value is known by the keys that lead to it, joined with dots, however the dicts are nested."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import containers
from tensorkeep.state.sharded import Sharded


class Slot(NamedTuple):
    """Where a value lies in a state dict."""

    container: Any
    key: Any

    @property
    def value(self) -> Any:
        return self.container[self.key]


def slots(state: Tree, *, flatten: bool) -> dict[str, Slot]:
    """The values of a live state dict by name."""
    found: dict[str, Slot] = {}
    for name, slot in _walk(state, "", flatten):
        if not (flatten and _is_flattened(slot.value)) and found.setdefault(name, slot) is not slot:
            raise UnsupportedError(f"Two values of the state dict have the name {name}. Rename one of them.")
    return found


def stored(state: Tree) -> dict[str, Any]:
    """The values of a stored tree by name, and the containers too, since a live object may stand for one."""
    found: dict[str, Any] = {}
    for name, slot in _walk(state, "", True):
        if name not in found or not _is_flattened(slot.value):
            found[name] = slot.value
    return found


def leaves(nodes: dict[str, Any]) -> Iterator[str]:
    """The names in the result of `stored` that are no containers'."""
    return (name for name, node in nodes.items() if not _is_flattened(node))


def _walk(node: Any, prefix: str, flatten: bool) -> Iterator[tuple[str, Slot]]:
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        name = prefix + (key if type(key) is str else str(containers.stored_key(key)))
        yield name, Slot(node, key)
        if flatten and _is_flattened(item):
            yield from _walk(item, name + ".", flatten)


def _is_flattened(node: Any) -> bool:
    """A list is one value, unless a dict or a tensor is somewhere in it."""
    if type(node) is not list or tree.children(node) is None:
        return isinstance(node, dict)
    return any(isinstance(item, torch.Tensor | Sharded | Stored | Composite) or _is_flattened(item) for item in node)
