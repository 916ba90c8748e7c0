"""The value codec: nested Python values to MessagePack and back, with their types and without pickle.

`None`, bools, floats, bytes, and most ints and text stand for themselves. Everything else is an array
whose first item is a tag.
"""

import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
from torch.nn import Parameter

from tensorkeep.compat import modules
from tensorkeep.errors import CheckpointError, CorruptError, UnsupportedError
from tensorkeep.format import composite, paths, records, scalars, tree, typed
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import SCALARS
from tensorkeep.format.typed import Typed

NESTING_LIMIT = 100

_SMALL = frozenset({type(None), bool, float})
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Those of format version 1.
_FIRST_COMPOSITES = frozenset(
    {"array", "quantized", "torch.Generator", "random.Random", "numpy.Generator", "numpy.RandomState"}
    | {f"sparse_{layout}" for layout in ("coo", "csr", "csc", "bsr", "bsc")}
)
_LARGE = 4096
_MOST_LINES = 200
_TOO_DEEP = f"nested more than {NESTING_LIMIT} deep"
_ADVICE = (
    "Call tk.register_type(cls, to_state, from_state) for such a class, give it state_dict() and load_state_dict(), "
    "convert it to plain values and tensors, or leave it out."
)


class Ref(msgspec.Struct, frozen=True, gc=False):
    """Stands for a tensor, whose bytes are elsewhere."""

    name: str
    requires_grad: bool | None = None
    strides: tuple[int, ...] | None = None


class Constant(msgspec.Struct):
    """What is stored again and again, unchanged and at one place. If it needs no hook, it is encoded only once."""

    value: Any
    encoded: msgspec.Raw | None = None


# Is shown each value that is no built-in, with its place. Returns a `Ref`, something to store in its
# stead, or the value itself to leave it to the codec.
Hook = Callable[[Any, Keys], Any]


def encode(value: Any, hook: Hook) -> bytes:
    return Encoder(hook).encode(value)


class Encoder:
    """One walk over a value, on one thread. It goes on past what cannot be stored, to name all of that at once."""

    def __init__(self, hook: Hook, limit: float = math.inf) -> None:
        self._hook, self._limit = hook, limit
        # The lowest format version that can hold what has been seen.
        self.version = 1
        # At least so many bytes will come of it, and the hook has been asked so many times.
        self._size = self._asked = 0
        # Large containers of built-ins alone, by id and depth. A few references to references stand for any size.
        self._packed: dict[tuple[int, int], tuple[list[Any], int, Any]] = {}
        self._refusals: list[str] = []
        self._has_unknown = False
        # By path: the class of a value that is stored as plain data, and that of such keys or members of a set.
        self.classes: dict[str, str] = {}
        self.key_classes: dict[str, str] = {}

    def encode(self, value: Any) -> bytes:
        packed = self._pack(value, (), 0, False)
        if self._refusals:
            raise UnsupportedError(self._refusal())
        self._check_size(self._size)
        encoded = msgspec.msgpack.encode(packed)
        self._check_size(len(encoded))
        return encoded

    def constant(self, value: Any, keys: Keys) -> Constant:
        """`value` as it is now, for later walks to have at the place `keys`."""
        packed = self._pack(value, keys, len(keys), False)
        if self._refusals:
            raise UnsupportedError(self._refusal())
        return Constant(None, msgspec.Raw(msgspec.msgpack.encode(packed)))

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise UnsupportedError(
                "The state's plain values take more than 512 MiB. Put large data in tensors or NumPy arrays."
            )

    def _refusal(self) -> str:
        lines = list(dict.fromkeys(self._refusals))
        if len(lines) == 1:
            return lines[0] + f" {_ADVICE}" * self._has_unknown
        more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
        listed = "".join(f"\n  {line}" for line in lines[:_MOST_LINES] + more)
        return f"{len(lines)} values cannot be stored:{listed}" + f"\n{_ADVICE}" * self._has_unknown

    def _pack(self, value: Any, keys: Keys, depth: int, is_key: bool) -> Any:
        """A key, or a member of a set, must come back as something that can be hashed."""
        kind = type(value)
        if kind in _SMALL or (kind is int and value.bit_length() < 64):
            return value
        if kind is bytes or (kind is str and (value.isascii() or value.isprintable())):
            self._size += len(value)
            if self._size > self._limit:
                self._check_size(self._size)
            return value
        if kind in _CONTAINERS:
            return self._pack_container(value, keys, depth, is_key)
        if kind is Ref:
            return _pack_ref(value)
        if kind is Constant:
            return value.encoded or self._pack_constant(value, keys, depth)
        self._asked += 1
        try:
            instead = _as_key(value, keys) if is_key else self._hook(value, keys)
            if instead is value and not is_key and (taken := typed.take_apart(value)) is not None:
                instead = taken
            if instead is value:
                if scalar := scalars.write(value):
                    self.version = 2 if scalar[0] in scalars.NEWER else self.version
                    self._size += len(scalar[-1]) if type(scalar[-1]) is bytes else 0
                    self._check_size(self._size)
                    return scalar
                instead = self._plain(value, keys)
                if type(instead) not in (Typed, Composite):
                    self._note_class(kind, keys, is_key)
            # An object counts only within an entry: `None` for a whole entry is a way to ask for its `state_dict()`.
            elif value.requires_grad if kind is Parameter else len(keys) > 1 and hasattr(kind, "load_state_dict"):
                self._note_class(kind, keys, is_key)
        except UnsupportedError as error:
            self._check_size(self._size)
            self._refusals.append(str(error))
            return None
        if type(instead) is Ref:
            return _pack_ref(instead)
        return self._pack(instead, keys, depth, is_key)

    def _pack_constant(self, constant: Constant, keys: Keys, depth: int) -> Any:
        asked, packed = self._asked, self._pack(constant.value, keys, depth, False)
        if self._asked == asked:
            constant.encoded = msgspec.Raw(msgspec.msgpack.encode(packed))
        return packed

    def _note_class(self, kind: type, keys: Keys, is_key: bool) -> None:
        place = paths.join(key.value if isinstance(key, enum.Enum) else key for key in keys)
        (self.key_classes if is_key else self.classes).setdefault(place, kind.__name__)

    def _plain(self, value: Any, keys: Keys) -> Any:
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple(value)
        if records.style(value):
            return records.take_apart(value)
        if taken := composite.take_apart(value):
            return taken
        kind = type(value)
        what = typed.name_of(kind).removeprefix("builtins.") + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
        base = next((base for base in kind.__mro__ if base in typed.registered), None)
        note = f" Only its base, {base.__name__}, is registered." if base else ""
        self._has_unknown = True
        place = paths.join(keys) or "The value"
        raise UnsupportedError(f"{place} is a {what}, which cannot be stored without pickle.{note}")

    def _pack_container(self, value: Any, keys: Keys, depth: int, is_key: bool) -> list[Any]:
        if depth >= NESTING_LIMIT:
            raise UnsupportedError(f"{paths.join(keys[:5])}/... is {_TOO_DEEP}, or contains itself.")
        size, asked = self._size, self._asked
        if self._packed and (known := self._packed.get((id(value), depth))):
            packed = known[0]
            self._size += known[1]
        else:
            self._size += len(value.parts if type(value) is Composite else value) + 4
            packed = _CONTAINERS[type(value)](self, value, keys, depth + 1, is_key)
            if self._size - size > _LARGE and self._asked == asked:
                self._packed[id(value), depth] = packed, self._size - size, value
        if self._size > self._limit:
            self._check_size(self._size)
        return packed

    def _items(self, items: Collection[Any], keys: Keys, depth: int, is_key: bool) -> Iterable[Any]:
        kinds = set(map(type, items))
        if kinds <= _SMALL or (kinds == {int} and max(map(int.bit_length, items)) < 64):
            if len(items) > 64:
                self._size += len(msgspec.msgpack.encode(list(items))) - len(items)
            return items
        # The place is needed only for what has children or may be refused, and takes longer to make the deeper it is.
        pack = self._pack
        return [
            pack(item, keys if type(item) in SCALARS else (*keys, at), depth, is_key) for at, item in enumerate(items)
        ]

    def _pairs(self, mapping: dict[Any, Any], keys: Keys, depth: int) -> list[Any]:
        packed, pack, size, has_other_keys = [], self._pack, 0, False
        for key, item in mapping.items():
            if type(key) is str and key.isascii():
                size += len(key)
                packed.append(key)
            else:
                has_other_keys |= type(key) not in SCALARS
                packed.append(pack(key, keys, depth, True))
            packed.append(pack(item, keys if type(item) in SCALARS else (*keys, key), depth, False))
        self._size += size
        if has_other_keys:
            self._check_distinct(packed[::2], keys)
        return packed

    def _check_distinct(self, packed: list[Any], keys: Keys) -> None:
        """An enum is stored as its value, which may be another key too, or unfit to be one."""
        with suppress(TypeError):
            if self._refusals or len({_unpack(node, 0, Ref) for node in packed}) == len(packed):
                return
        self._refusals.append(
            f"{paths.join(keys) or 'The state'} has enums as keys or in a set, and their values cannot stand for "
            "them there. Use their names."
        )

    def _sequence(self, value: Any, keys: Keys, depth: int, is_key: bool) -> list[Any]:
        return [type(value).__name__, *self._items(value, keys, depth, is_key)]

    def _deque(self, value: Any, keys: Keys, depth: int, is_key: bool) -> list[Any]:
        return ["deque", value.maxlen, *self._items(value, keys, depth, is_key)]

    def _set(self, value: Any, keys: Keys, depth: int, _: bool) -> list[Any]:
        # Sorted, so that equal sets give equal bytes in every process.
        items = sorted((self._pack(item, keys, depth, True) for item in value), key=msgspec.msgpack.encode)
        if not set(map(type, value)) <= SCALARS:
            self._check_distinct(items, keys)
        return [type(value).__name__, *items]

    def _dict(self, value: Any, keys: Keys, depth: int, _: bool) -> list[Any]:
        return [type(value).__name__, *self._pairs(value, keys, depth)]

    def _ordered(self, value: Any, keys: Keys, depth: int, _: bool) -> list[Any]:
        metadata = self._pack(modules.versions(value), (*keys, "_metadata"), depth, False)
        return ["OrderedDict", metadata, *self._pairs(value, keys, depth)]

    def _default(self, value: Any, keys: Keys, depth: int, _: bool) -> list[Any]:
        name = next((name for name, factory in scalars.FACTORIES.items() if value.default_factory is factory), "")
        if name == "":
            self._refusals.append(
                f"{paths.join(keys)} is a defaultdict whose factory, {value.default_factory!r}, is code and cannot "
                "be stored. Use a built-in type as the factory, or a plain dict."
            )
        return ["defaultdict", name or None, *self._pairs(value, keys, depth)]

    def _composite(self, value: Composite, keys: Keys, depth: int, _: bool) -> list[Any]:
        self.version = self.version if value.kind in _FIRST_COMPOSITES else 2
        about = self._pack(value.about, keys, depth, False)
        return ["composite", value.kind, about, *self._pairs(value.parts, keys, depth)]

    def _typed(self, value: Typed, keys: Keys, depth: int, _: bool) -> list[Any]:
        self.version = 2
        name, about = (self._pack(part, keys, depth, False) for part in (value.name, value.about))
        return ["object", name, about, *self._pairs(value, keys, depth)]

    PACKERS: ClassVar[dict[type, Callable[..., list[Any]]]] = {
        list: _sequence,
        tuple: _sequence,
        set: _set,
        frozenset: _set,
        deque: _deque,
        dict: _dict,
        Counter: _dict,
        OrderedDict: _ordered,
        defaultdict: _default,
        Composite: _composite,
        Typed: _typed,
    }


_CONTAINERS = Encoder.PACKERS


def is_built_in(kind: type) -> bool:
    """Whether the codec stores values of this type without asking anybody."""
    return kind in _CONTAINERS or kind in SCALARS


def _pack_ref(ref: Ref) -> list[Any]:
    if ref.requires_grad is None and ref.strides is None:
        return ["tensor", ref.name]
    return ["tensor", ref.name, ref.requires_grad, ref.strides]


def _as_key(value: Any, keys: Keys) -> Any:
    if isinstance(value, enum.Enum | tuple) or scalars.write(value):
        return value
    raise UnsupportedError(
        f"{paths.join(keys) or 'The state'} has a {type(value).__name__} as a key or in a set. "
        "Only plain values can be stored there."
    )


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
        if type(node) not in SCALARS:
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
            return defaultdict(scalars.FACTORIES[node[1]], _pairs(items[1:]))
        case "OrderedDict":
            ordered = OrderedDict(_pairs(items[1:]))
            if items[0] is not None:
                modules.set_versions(ordered, items[0])
            return ordered
        case "composite":
            if any(part[0] != "tensor" for part in node[4::2]):
                raise ValueError("a part that is no tensor")
            return composite.checked(Composite(node[1], items[1], _pairs(items[2:])))
        case "object":
            return typed.read(items[0], items[1], _pairs(items[2:]))
    raise ValueError(f"the tag {tag!r}")


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))
