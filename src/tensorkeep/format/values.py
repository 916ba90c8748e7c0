"""The value codec: nested Python values to MessagePack and back, with their types and without pickle.

`None`, bools, floats, bytes, and most ints and text stand for themselves. Everything else is an array
whose first item is a tag.
"""

import argparse
import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from tensorkeep.compat import modules
from tensorkeep.errors import CheckpointError, CorruptError, UnsupportedError
from tensorkeep.format import composite, paths, scalars, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys

NESTING_LIMIT = 100

_AS_THEY_ARE = frozenset({type(None), bool, float, bytes})
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (*_SEQUENCES.values(), dict, Counter, OrderedDict, deque, int, float, complex, bool, str, bytes)
}
_TOO_DEEP = f"nested more than {NESTING_LIMIT} deep"


class Ref(msgspec.Struct, frozen=True, gc=False):
    """Stands for a tensor, whose bytes are elsewhere."""

    name: str
    requires_grad: bool | None = None
    strides: tuple[int, ...] | None = None


# Is shown each value that is no built-in, with its place. Returns a `Ref`, something to store in its
# stead, or the value itself to leave it to the codec.
Hook = Callable[[Any, Keys], Any]


def fields(value: object) -> dict[str, Any] | None:
    """The data of a dataclass or a namespace."""
    if isinstance(value, argparse.Namespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return None


def encode(value: Any, hook: Hook) -> bytes:
    return msgspec.msgpack.encode(_pack(value, (), 0, hook))


def _pack(value: Any, keys: Keys, depth: int, hook: Hook) -> Any:
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is int and value.bit_length() < 64):
        return value
    if kind is str and (value.isascii() or value.isprintable()):
        return value
    if kind is Ref:
        if value.requires_grad is None and value.strides is None:
            return ["tensor", value.name]
        return ["tensor", value.name, value.requires_grad, value.strides]
    if pack := _CONTAINERS.get(kind):
        if depth >= NESTING_LIMIT:
            raise UnsupportedError(f"{paths.join(keys[:5])}/... is {_TOO_DEEP}, or contains itself.")
        return pack(value, keys, depth + 1, hook)
    if (instead := hook(value, keys)) is not value:
        return _pack(instead, keys, depth, hook)
    return scalars.write(value) or _pack(_plain(value, keys), keys, depth, hook)


def _plain(value: Any, keys: Keys) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple(value)
    if (data := fields(value)) is not None:
        return data
    if taken := composite.take_apart(value):
        return taken
    kind = type(value)
    what = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if hasattr(value, "dtype"):
        what += f" of {value.dtype}"
    raise UnsupportedError(
        f"{paths.join(keys) or 'The value'} is a {what}, which cannot be stored without pickle. Convert it to "
        "plain values and tensors, give it state_dict() and load_state_dict(), or leave it out."
    )


def _pack_items(items: Iterable[Any], keys: Keys, depth: int, hook: Hook) -> Iterable[Any]:
    kinds = set(map(type, items))
    if kinds <= _AS_THEY_ARE or (kinds == {int} and max(map(int.bit_length, items)) < 64):
        return items
    return [_pack(item, (*keys, position), depth, hook) for position, item in enumerate(items)]


def _pack_pairs(mapping: dict[Any, Any], keys: Keys, depth: int, hook: Hook) -> list[Any]:
    packed = []
    for key, item in mapping.items():
        place = (*keys, key)
        packed.append(key if type(key) is str and key.isascii() else _pack(key, place, depth, _refuse_tensor))
        packed.append(_pack(item, place, depth, hook))
    _check_distinct(mapping, packed[::2], keys)
    return packed


def _check_distinct(members: Iterable[Any], packed: list[Any], keys: Keys) -> None:
    """An enum is stored as its value, which may be another key too, or unfit to be one."""
    if set(map(type, members)) <= {str, int}:
        return
    with suppress(TypeError):
        if len({_unpack(node, 0, Ref) for node in packed}) == len(packed):
            return
    raise UnsupportedError(
        f"{paths.join(keys) or 'The state'} has enums as keys or in a set, and their values cannot stand for them "
        "there. Use their names."
    )


def _refuse_tensor(value: Any, keys: Keys) -> Any:
    if isinstance(value, enum.Enum | tuple) or scalars.write(value):
        return value
    raise UnsupportedError(
        f"{paths.join(keys[:-1]) or 'The state'} has a {type(value).__name__} as a key or in a set. "
        "Only plain values can be stored there."
    )


def _pack_sequence(value: Any, keys: Keys, depth: int, hook: Hook) -> list[Any]:
    return [type(value).__name__, *_pack_items(value, keys, depth, hook)]


def _pack_set(value: Any, keys: Keys, depth: int, hook: Hook) -> list[Any]:
    # Sorted, so that equal sets give equal bytes in every process.
    items = sorted(_pack_items(value, keys, depth, _refuse_tensor), key=msgspec.msgpack.encode)
    _check_distinct(value, items, keys)
    return [type(value).__name__, *items]


def _pack_ordered(value: Any, keys: Keys, depth: int, hook: Hook) -> list[Any]:
    metadata = _pack(modules.versions(value), (*keys, "_metadata"), depth, hook)
    return ["OrderedDict", metadata, *_pack_pairs(value, keys, depth, hook)]


def _pack_default(value: Any, keys: Keys, depth: int, hook: Hook) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return ["defaultdict", name, *_pack_pairs(value, keys, depth, hook)]
    raise UnsupportedError(
        f"{paths.join(keys)} is a defaultdict whose factory, {value.default_factory!r}, is code and cannot "
        "be stored. Use a built-in type as the factory, or a plain dict."
    )


def _pack_composite(value: Composite, keys: Keys, depth: int, hook: Hook) -> list[Any]:
    about = _pack(value.about, keys, depth, hook)
    return ["composite", value.kind, about, *_pack_pairs(value.parts, keys, depth, hook)]


_CONTAINERS: dict[type, Callable[[Any, Keys, int, Hook], list[Any]]] = {
    list: _pack_sequence,
    tuple: _pack_sequence,
    set: _pack_set,
    frozenset: _pack_set,
    deque: lambda value, *rest: ["deque", value.maxlen, *_pack_items(value, *rest)],
    dict: lambda value, *rest: ["dict", *_pack_pairs(value, *rest)],
    Counter: lambda value, *rest: ["Counter", *_pack_pairs(value, *rest)],
    OrderedDict: _pack_ordered,
    defaultdict: _pack_default,
    Composite: _pack_composite,
}


def decode(data: bytes, tensor: Callable[[str], Any], where: str) -> Any:
    """The values in `data`, with `tensor(name)` for each tensor. Composites are left in parts."""
    try:
        return _unpack(msgspec.msgpack.decode(data), 0, tensor)
    except CheckpointError:
        raise
    except RecursionError:
        raise CorruptError(f"{where} is damaged: its values are {_TOO_DEEP}") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise CorruptError(f"{where} is damaged: a value is not valid: {error!r}") from None


def _unpack(node: Any, depth: int, tensor: Callable[[str], Any]) -> Any:
    if type(node) is not list:
        if type(node) not in (str, int) and type(node) not in _AS_THEY_ARE:
            raise ValueError(f"a bare {type(node).__name__}")
        return node
    tag = node[0]
    if tag == "tensor":
        return tensor(node[1]) if len(node) == 2 else tree.annotated(tensor(node[1]), *node[2:])
    if read := scalars.READ.get(tag):
        return read(*node[1:])
    if depth >= NESTING_LIMIT:
        raise RecursionError
    items = [_unpack(item, depth + 1, tensor) for item in node[1:]]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    match tag:
        case "dict":
            return _pairs(items)
        case "Counter":
            return Counter(_pairs(items))
        case "deque":
            return deque(items[1:], node[1])
        case "defaultdict":
            return defaultdict(_FACTORIES[node[1]], _pairs(items[1:]))
        case "OrderedDict":
            ordered = OrderedDict(_pairs(items[1:]))
            if items[0] is not None:
                modules.set_versions(ordered, items[0])
            return ordered
        case "composite":
            if any(part[0] != "tensor" for part in node[4::2]):
                raise ValueError("a part that is no tensor")
            return composite.checked(Composite(node[1], items[1], _pairs(items[2:])))
    raise ValueError(f"the tag {tag!r}")


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))
