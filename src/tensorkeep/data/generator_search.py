"""The random generators that a sampler, a dataset or a collate function holds, or makes on the way."""

import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorkeep.compat.streams import adopt_generator
from tensorkeep.compat.twisters import memory_reader
from tensorkeep.data.attributes import WIDEST_CONTAINER
from tensorkeep.devices.generators import Generator, GeneratorSet, global_generators, set_state, state_of
from tensorkeep.format.tree import SCALARS
from tensorkeep.runtime.log import warn

# A dataset may hold millions of records. Its generators sit near the top, among few neighbours.
_MOST_OBJECTS = 2000
# So many of the topmost attributes are looked at after each batch, for a new generator.
_WATCHED_SLOTS = 128
_MAKERS: dict[str, Any] = {"Generator": torch.Generator, "Random": random.Random, "RandomState": np.random.RandomState}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class _Slot(NamedTuple):
    name: str
    holder: Mapping[Any, object]
    key: Any
    value: object


def find_generators(roots: Mapping[str, object], *, ignoring: Iterable[object] = ()) -> dict[str, Generator]:
    """The generators that `roots` hold, other than the global ones, by a name that says where."""
    return _generators_in(_slots(roots, ignoring))


class WatchedGenerators(GeneratorSet):
    """Generators that are read for every batch. Asking a Mersenne Twister for its state takes 15 to 40 µs."""

    def __init__(self, generators: Mapping[str, Generator]) -> None:
        super().__init__(generators)
        self._readers = [(name, generator, memory_reader(generator)) for name, generator in generators.items()]
        self._memory: dict[str, object] = {}
        self._states: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        for name, generator, read_memory in self._readers:
            if read_memory is None:
                self._states[name] = state_of(generator)
            elif (memory := read_memory()) != self._memory.get(name):
                self._states[name] = state_of(generator)
                self._memory[name] = memory
        return dict(self._states)


class HeldGenerators:
    """The generators of `roots` over time. Transformers' collators, for one, make theirs for the first batch."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._original = set(self.find())
        self._was_none = {slot.name for slot in self._watched if slot.value is None}

    def find(self) -> dict[str, Generator]:
        slots = list(_slots(self._roots))
        empty = [slot for slot in slots if slot.value is None][:_WATCHED_SLOTS]
        self._watched = empty + [slot for slot in slots if isinstance(slot.value, Generator)]
        self._sizes = [(slot.holder, len(slot.holder)) for slot in slots[:_WATCHED_SLOTS]]
        self._sizes = list({id(holder): (holder, size) for holder, size in self._sizes}.values())
        return _generators_in(slots)

    def may_have_changed(self) -> bool:
        """A quick look at where a generator was at the last `find`, or could have been put since."""
        return any(holder.get(key) is not value for _, holder, key, value in self._watched) or any(
            len(holder) != size for holder, size in self._sizes
        )

    def made(self) -> dict[str, Generator]:
        """Those that were not there at first."""
        return {name: generator for name, generator in self.find().items() if name not in self._original}

    def keep_only(self, names: Collection[str]) -> None:
        """Take away the other generators that were made, so that they are made again."""
        for name in self.made().keys() - names:
            path = name.rpartition(":")[0]
            holder, key = self._place(path)
            if path in self._was_none:
                holder[key] = None
            else:
                holder.pop(key, None)

    def put(self, states: Mapping[str, Any]) -> None:
        """Give generators these states, and make those that are not there yet."""
        found = self.find()
        for name in states:
            path, _, kind = name.rpartition(":")
            holder, key = self._place(path)
            if name not in found and holder.get(key) is None:
                holder[key] = _make(kind)
            adopt_generator(holder)
        found = self.find()
        for name, state in states.items():
            if name in found:
                set_state(found[name], state)
            else:
                warn(f"The generator {name} cannot be made again, so its draws differ. Make it in __init__.")

    def _place(self, path: str) -> tuple[dict[Any, Any], str]:
        parent, _, key = path.rpartition(".")
        parts = next((_parts(slot.value) for slot in _slots(self._roots) if slot.name == parent), {})
        return (parts if isinstance(parts, dict) else {}), key


def _slots(roots: Mapping[str, object], ignoring: Iterable[object] = ()) -> Iterator[_Slot]:
    """Each object once, the topmost first, and each attribute that is `None`."""
    seen = {id(value) for value in (*global_generators().values(), *ignoring)}
    queue = deque(_Slot(name, roots, name, value) for name, value in roots.items())
    while queue and len(seen) < _MOST_OBJECTS:
        slot = queue.popleft()
        if slot.value is None:
            yield slot
        elif type(slot.value) not in SCALARS and id(slot.value) not in seen:
            seen.add(id(slot.value))
            yield slot
            parts = {} if isinstance(slot.value, Generator) else _parts(slot.value)
            inner = [_Slot(f"{slot.name}.{key}", parts, key, part) for key, part in parts.items()]
            # So that an object with nothing but numbers in it is watched too.
            yield _Slot("", parts, None, 0)
            queue.extend(inner)


def _generators_in(slots: Iterable[_Slot]) -> dict[str, Generator]:
    return {
        f"{name}:{type(getattr(value, 'bit_generator', value)).__name__}": value
        for name, _, _, value in slots
        if isinstance(value, Generator) and not isinstance(value, random.SystemRandom)
    }


def _parts(value: object) -> Mapping[Any, object]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= WIDEST_CONTAINER else {}
    if isinstance(value, dict):
        return value if len(value) <= WIDEST_CONTAINER else {}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, type | ModuleType | FunctionType):
        return {}
    return getattr(value, "__dict__", {})


def _make(kind: str) -> Generator | None:
    if kind in _BIT_GENERATORS:
        return np.random.Generator(getattr(np.random, kind)(0))
    return _MAKERS[kind]() if kind in _MAKERS else None
