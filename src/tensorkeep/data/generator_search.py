"""Find the random generators that a sampler, a dataset or a collate function holds."""

import random
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tensorkeep.data.attributes import SCALARS
from tensorkeep.devices.generators import Generator, global_generators

# A dataset may hold millions of records. Its generators sit near the top, among few neighbours.
_MOST_OBJECTS = 2000
_WIDEST_CONTAINER = 64


def find_generators(roots: Mapping[str, object], *, ignoring: Iterable[object] = ()) -> dict[str, Generator]:
    """The generators that `roots` hold, other than the global ones, by a name that says where."""
    found: dict[str, Generator] = {}
    seen = {id(value) for value in (*global_generators().values(), *ignoring)}
    queue = deque(roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if type(value) in SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, Generator):
            queue.extend((f"{name}.{key}", part) for key, part in _parts(value).items())
        elif not isinstance(value, random.SystemRandom):
            found[f"{name}:{_kind(value)}"] = value
    return found


def _parts(value: object) -> Mapping[Any, object]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _WIDEST_CONTAINER else {}
    if isinstance(value, dict):
        return value if len(value) <= _WIDEST_CONTAINER else {}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, type | ModuleType | FunctionType):
        return {}
    return getattr(value, "__dict__", {})


def _kind(generator: Generator) -> str:
    return type(getattr(generator, "bit_generator", generator)).__name__
