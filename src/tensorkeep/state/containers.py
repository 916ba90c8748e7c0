"""The user's own containers and records: looking into them, and putting restored values in."""

import copy
import enum
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkeep.devices import generators
from tensorkeep.format import tree, values
from tensorkeep.format.composite import GENERATORS


def stored_key(key: Any) -> Any:
    return key.value if isinstance(key, enum.Enum) else key


def holds(node: Any, wanted: Callable[[Any], bool]) -> bool:
    """Whether a value that `wanted` accepts is anywhere in the container `node`."""
    node = values.fields(node) or (tuple(node) if isinstance(node, tuple) else node)
    return any(wanted(item) or holds(item, wanted) for _, item in tree.children(node) or ())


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
    elif isinstance(live, GENERATORS):
        generators.set_state(live, generators.state_of(value))
    else:
        return value
    return live
