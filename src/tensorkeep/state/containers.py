"""The user's own containers and records: looking into them, and putting restored values in."""

import copy
import enum
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from tensorkeep.format import tree, values
from tensorkeep.format.paths import Keys
from tensorkeep.state.selection import HOLE


def stored_key(key: Any) -> Any:
    return key.value if isinstance(key, enum.Enum) else key


def children(node: Any) -> Iterable[tuple[Hashable, Any]]:
    """The keys and items of a container or record. Plain scalars in a sequence are left out if it has nothing else."""
    return tree.children(values.fields(node) or (tuple(node) if isinstance(node, tuple) else node)) or ()


def holds(node: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether a value that `wanted` accepts is anywhere in the container `node`."""
    return any(wanted(item) or holds(item, wanted) for _, item in children(node))


def at(node: Any, keys: Keys) -> Any:
    """The stored value for the live one at `keys`, or `HOLE`."""
    for key in map(stored_key, keys):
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


def set_fields(record: Any, fields: dict[str, Any]) -> Any:
    if getattr(getattr(record, "__dataclass_params__", None), "frozen", False):
        record = copy.copy(record)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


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
