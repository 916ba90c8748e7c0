"""The user's own containers and records: looking into them, and putting restored values in."""

import enum
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from tensorkeep.format import records, tree
from tensorkeep.format.paths import Keys
from tensorkeep.state.selection import HOLE


def stored_key(key: Any) -> Any:
    return key.value if isinstance(key, enum.Enum) else key


def children(node: Any) -> Iterable[tuple[Hashable, Any]]:
    """The keys and items of a container or record, without plain scalars."""
    items = tree.children(records.fields(node) or (tuple(node) if isinstance(node, tuple) else node)) or ()
    return [(key, item) for key, item in items if type(item) not in tree.SCALARS]


def at(node: Any, keys: Keys) -> Any:
    """The stored value for the live one at `keys`, or `HOLE`."""
    for key in map(stored_key, keys):
        if node is HOLE:
            break
        if isinstance(node, dict):
            node = node.get(key, HOLE)
        else:
            node = node[key] if type(node) in tree.SEQUENCES and key in range(len(node)) else HOLE
    return node


def typed_keys(template: Any) -> dict[Hashable, Hashable]:
    """Keys that are stored as plain data, by that data."""
    kinds = {type(key) for key in template if isinstance(key, enum.Enum)}
    members = {member.value: member for kind in kinds for member in kind}
    plain = {key for key in template if not isinstance(key, enum.Enum)}
    records = {key: key for key in template if hasattr(key, "_fields")}
    return {data: key for data, key in members.items() if data not in plain} | records


def sequence(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_fields") else tree.like(kind, enumerate(items))


def overwrite(live: Any, value: Any) -> Any:
    """Put `value` into `live` where that can be done, since others may hold `live` too."""
    if type(live) is not type(value) or live is value:
        return value
    if isinstance(live, list | bytearray):
        live[:] = value
    elif isinstance(live, dict | set):
        live.clear()
        live.update(value)
    elif isinstance(live, deque) and live.maxlen == value.maxlen:
        live.clear()
        live.extend(value)
    elif (
        isinstance(live, np.ndarray) and live.flags.writeable and (live.shape, live.dtype) == (value.shape, value.dtype)
    ):
        live[...] = value
    else:
        return value
    return live
