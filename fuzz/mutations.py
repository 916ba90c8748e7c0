"""Changes to a MessagePack or JSON document that leave it one, so that they reach the code behind the syntax."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from types import ModuleType
from typing import Any

import msgspec

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    65,
    255,
    625,
    *(sign * 2**n + d for n in (17, 22, 31, 40, 62) for sign in (1, -1) for d in (0, -1)),
]
NUMBERS += [2**63 - 1, -(2**63), 2**64 - 1]
# JSON's numbers have no limit.
LONG_NUMBERS = [2**64, 10**400]
TEXTS = [
    *("", "\0", "é", "../x", "/", "x" * 300, "Europe", "tzdata.zi", "nan", "0x" + "f" * 10, "-0x1", "0x0"),
    *("bool", "uint8", "int64", "bfloat16", "float64", "complex128", "qint8", "quint4x2", "uint1", "bits16"),
    *("float16", "meanstd_float16", "quantile_8bit", "cuda:0", "meta", "xla", "privateuseone", "cpu:99"),
    *("O", "T", "<U1", "|V0", "|S0", "<M8[0s]", "<m8", "<M8", "(,)f8", "f8,O", "(99999999,)f8", "<U500000000", "a1"),
]
ENDLESS = ["range", "0x0", "0x10000000000", "0x1"]
NODES = [None, True, 0.5, math.nan, math.inf, b"", b"\xff" * 4, [], {}, ENDLESS, ["list", ENDLESS], ["tuple"], ["dict"]]
NODES += [["int", b"\x7f" * 2000], ["size", 2**40], ["composite", "random.Random", ["dict"]]]
SHAPES = [[], [0], [0, 2**62], [0, 2**62, 2**62], [2**62, 2**62, 0], [-1, -1], [1] * 70, [2**62] * 1000]

# More of a long list would only crowd the rest out.
_FROM_EACH = 12

Place = tuple[Any, Any]


class _Embedded(list[Any]):
    """Holds a document that stands in another as bytes, as the values do in an index."""


def mutate(data: bytes, syntax: ModuleType, random: Random) -> bytes:
    """`data`, a document in `msgspec.json` or `msgspec.msgpack`, with a few changes. If it is none, other bytes."""
    with suppress(ValueError, RecursionError):
        top = [_opened(syntax.decode(data))]
        numbers = NUMBERS + LONG_NUMBERS * 4 if syntax is msgspec.json else NUMBERS
        for _ in range(random.choice((1, 1, 1, 2, 3))):
            _change(top, numbers, random)
        with suppress(TypeError, OverflowError):
            return syntax.encode(_closed(top[0]))
    return _bytes(data, random)


def _opened(node: Any) -> Any:
    if isinstance(node, list):
        return [_opened(item) for item in node]
    if isinstance(node, dict):
        return {key: _opened(item) for key, item in node.items()}
    if isinstance(node, bytes):
        with suppress(ValueError, TypeError):
            if isinstance(inner := msgspec.msgpack.decode(node), list):
                return _Embedded([inner])
    return node


def _closed(node: Any) -> Any:
    if isinstance(node, _Embedded):
        return b"".join(map(msgspec.msgpack.encode, node))
    if isinstance(node, list):
        return [_closed(item) for item in node]
    return {key: _closed(item) for key, item in node.items()} if isinstance(node, dict) else node


def _places(node: Any, random: Random) -> Iterator[Place]:
    keys = list(node) if isinstance(node, dict) else range(len(node))
    if len(keys) > 4 * _FROM_EACH:
        keys = [keys[0], keys[-1], *random.sample(keys, _FROM_EACH)]
    for key in keys:
        yield node, key
        if isinstance(node[key], list | dict):
            yield from _places(node[key], random)


def _change(top: list[Any], numbers: list[int], random: Random) -> None:
    places = list(_places(top, random))
    parent, key = random.choice(places)
    old = parent[key]
    match random.randrange(12):
        case 0 if parent is not top:
            del parent[key]
        case 1 if isinstance(parent, list):
            parent[key:key] = [copy.deepcopy(old) for _ in range(random.choice((1, 1, 2, 70)))]
        case 2:
            for _ in range(random.choice((1, 1, 98, 150))):
                parent[key] = ["list", parent[key]]
        case 3 | 4:
            other, at = random.choice(places)
            parent[key] = copy.deepcopy(other[at])
        case 5 | 6:
            parent[key] = copy.deepcopy(random.choice(random.choice((NODES, NODES, TEXTS, numbers))))
        case 7 | 8:
            # Sizes, names and dtypes are said in several places, which must agree to get past the first check.
            new = _alike(old, numbers, random)
            for other, at in places:
                if type(other[at]) is type(old) and other[at] == old:
                    other[at] = copy.deepcopy(new)
        case _:
            parent[key] = _alike(old, numbers, random)


def _alike(node: Any, numbers: list[int], random: Random) -> Any:
    match node:
        case bool():
            return not node
        case int() | float():
            return random.choice([random.choice(numbers), node + random.randint(-4, 4), -node, 2 * node, node // 2])
        case str():
            return random.choice([random.choice(TEXTS), _bytes(node.encode(), random).decode(errors="ignore")])
        case bytes():
            return _bytes(node, random)
        case list() if all(type(item) is int for item in node):
            return list(random.choice([*SHAPES, node[::-1], [*node, 1], [*node, *[1] * 70], [-n for n in node]]))
        case list():
            return type(node)(random.choice([node[:-1], node[::-1], [*node, random.choice(numbers)]]))
    return copy.deepcopy(random.choice(NODES))


def _bytes(data: bytes, random: Random) -> bytes:
    # Headers are at the start.
    at = random.randint(0, min(len(data), random.choice((16, 64, len(data)))))
    new = random.choice([random.randbytes(1), b"\0", b"\xff" * 4, b"\0" * 4, random.randbytes(8)])
    return random.choice([data[:at], data[:at] + new + data[at:], *[data[:at] + new + data[at + len(new) :]] * 4])
