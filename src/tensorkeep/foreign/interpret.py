"""From a parsed pickle to plain values. What is not on the allow-list becomes a line of text that names it."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep.compat.modules import set_versions
from tensorkeep.foreign import allowed
from tensorkeep.foreign.allowed import NotAllowed
from tensorkeep.foreign.pickles import OUTSIDE, Call, Name, Parsed
from tensorkeep.format.placeholders import placeholder
from tensorkeep.format.values import NESTING_LIMIT
from tensorkeep.runtime import log

# What is read can also be saved, with an entry or two around it.
_DEEPEST = NESTING_LIMIT - 4


@dataclass(frozen=True, eq=False)
class PickledObject:
    """The attributes of an object of a class that the caller has asked for."""

    state: Any


def interpret(parsed: Parsed, outside: Callable[[Any], Any] | None = None, wanted: tuple[str, ...] = ()) -> Any:
    """`outside` finds a storage by its id. An object whose class starts with `wanted` becomes a `PickledObject`."""
    return _Interpreter(parsed, outside, wanted).value(parsed.root)


class _Interpreter:
    """One thread's walk through one pickle: what it has made, and how much more it may."""

    def __init__(self, parsed: Parsed, outside: Callable[[Any], Any] | None, wanted: tuple[str, ...]) -> None:
        self._outside, self._wanted = outside, wanted
        # A few bytes of references to references can stand for more values than fit in memory.
        self._budget = 300_000 + 50 * parsed.opcodes
        self._open: set[int] = set()
        self._made: dict[int, Any] = {}
        self._met: set[int] = set()

    def value(self, node: Any) -> Any:
        self._spend(1)
        if isinstance(node, Name):
            return allowed.CONSTANTS.get(node.text) or placeholder(node.text)
        if not isinstance(node, Call | tuple):
            return self._again(node)
        if id(node) in self._made:
            return self._again(self._made[id(node)])
        if id(node) in self._open:
            return placeholder("a value that contains itself")
        with self._inside(node):
            if isinstance(node, tuple):
                return tuple([self.value(item) for item in node])
            try:
                return self._call(node)
            except NotAllowed:
                return placeholder(_name(node))

    @contextmanager
    def _inside(self, container: object) -> Iterator[None]:
        if len(self._open) >= _DEEPEST:
            raise ValueError(f"its values are nested more than {_DEEPEST} deep")
        self._open.add(id(container))
        try:
            yield
        finally:
            self._open.remove(id(container))

    def _spend(self, count: int) -> None:
        self._budget -= count
        if self._budget < 0:
            raise ValueError("its pickle repeats the same values too many times")

    def _again(self, value: Any) -> Any:
        """Long text costs its length each time that it is met after the first."""
        if isinstance(value, str | bytes | bytearray) and len(value) > 255:
            self._spend(len(value) >> 8 if id(value) in self._met else 0)
            self._met.add(id(value))
        return value

    def _argument(self, node: Any) -> Any:
        """Storages and NumPy's dtypes are parts of other values, and no values of their own."""
        if isinstance(node, Call) and node.target == OUTSIDE:
            if self._outside is None:
                raise NotAllowed
            return self._outside(node.args)
        if isinstance(node, Call) and _name(node) == "numpy.dtype":
            return allowed.numpy_dtype(node.args[0], node.state)
        value = self.value(node)
        if isinstance(value, range | np.generic):
            raise NotAllowed
        return value

    def _call(self, call: Call) -> Any:
        name, args = _name(call), call.args
        if name == "torch._tensor._rebuild_from_type_v2":
            name, args = _name(Call(args[0])), args[2]
        if name in allowed.FUNCTIONS:
            made = self._made[id(call)] = allowed.FUNCTIONS[name](*map(self._argument, args))
            return made
        if name == "numpy.core.multiarray._reconstruct":
            shape, dtype, is_fortran, data = map(self._argument, call.state[-4:])
            made = self._made[id(call)] = allowed.array(data, dtype, shape, "F" if is_fortran else "C")
            return made
        if name in allowed.COLLECTIONS:
            return self._collection(allowed.COLLECTIONS[name], call)
        if name in allowed.MAPPINGS:
            return self._mapping(allowed.MAPPINGS[name], call)
        if name == "collections.defaultdict":
            return defaultdict(allowed.FACTORIES.get(_name(Call(*args[:1] or [None]))), self._pairs(call))
        if name in allowed.NAMESPACES:
            return self.value(call.state) or {}
        if name.startswith(self._wanted):
            return PickledObject(self.value(call.state))
        return self._unknown(name, call)

    def _pairs(self, call: Call) -> dict[Any, Any]:
        values = [self.value(item) for item in call.pairs]
        return dict(zip(values[::2], values[1::2], strict=True))

    def _collection(self, kind: Any, call: Call) -> Any:
        given = self._argument(call.args[0]) if call.args else ()
        items = [*given, *[self.value(item) for item in call.items]]
        return deque(items, *call.args[1:2]) if kind is deque else kind(items)

    def _mapping(self, kind: Any, call: Call) -> Any:
        mapping = kind(dict(self._argument(call.args[0]) if call.args else ()) | self._pairs(call))
        if kind is OrderedDict and isinstance(metadata := self.value(_attributes(call).get("_metadata")), dict):
            set_versions(mapping, metadata)
        return mapping

    def _unknown(self, name: str, call: Call) -> Any:
        if "_parameters" in _attributes(call):
            log.warn(f"The class {name} is not imported. The pickled module is read as its state_dict().")
            return OrderedDict(self._state_dict(call, ""))
        if call.pairs:
            log.warn(f"The class {name} is not imported. Its items are read as a plain dict.")
            return self._pairs(call)
        raise NotAllowed

    def _state_dict(self, module: Any, prefix: str) -> list[tuple[str, Any]]:
        attributes = _attributes(module)
        transient = self.value(attributes.get("_non_persistent_buffers_set", ()))
        own = self.value(attributes["_parameters"]) | self.value(attributes["_buffers"])
        found = [(prefix + key, value) for key, value in own.items() if value is not None and key not in transient]
        with self._inside(attributes):
            for key, child in _entries(attributes["_modules"]).items():
                self._spend(1)
                found += self._state_dict(child, f"{prefix}{key}.") if "_parameters" in _attributes(child) else ()
        return found


def _name(call: Call) -> str:
    target = call.target
    if isinstance(target, Call) and target.target == OUTSIDE:
        # The old format stores a module's class with its source code.
        target = target.args[1]
    if target == Name("copyreg._reconstructor"):
        target = call.args[0]
    if target == OUTSIDE:
        return "torch.Storage"
    return target.text if isinstance(target, Name) else "the result of a call"


def _entries(node: Any) -> dict[str, Any]:
    """The items with text keys of a dict that has not been interpreted."""
    pairs = node.pairs if isinstance(node, Call) else []
    return {key: item for key, item in zip(pairs[::2], pairs[1::2], strict=True) if type(key) is str}


def _attributes(node: Any) -> dict[str, Any]:
    return _entries(node.state) if isinstance(node, Call) else {}
