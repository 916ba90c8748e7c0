"""Tensor subclasses that keep their data in inner tensors, and name them in `__tensor_flatten__`.

A stored name is only ever looked up among the classes that the process has imported by itself.
"""

import dataclasses
import enum
import sys
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.compat import sharding
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import strides
from tensorkeep.format.boxes import Shape

About = dict[str, Any]
Parts = dict[str, torch.Tensor]

_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytes, torch.dtype)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Size": torch.Size}
_CONSTANTS = (torch.layout, torch.memory_format, torch.qscheme)


def has_own_form(kind: type[torch.Tensor]) -> bool:
    """Whether its elements are something else than the bytes at its address."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_wrapper(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    if kind in sharding.PLAIN or not hasattr(kind, "__tensor_flatten__"):
        return False
    return has_own_form(kind) and not sharding.is_dtensor(tensor) and not tensor.is_nested


def flatten(tensor: Any, path: str) -> tuple[About, Parts]:
    """A description in plain values, and the tensors that are no wrappers themselves, by dotted names."""
    kind, shape = type(tensor), tuple(tensor.shape)
    parts: Parts = {}
    inner: dict[str, About] = {}
    try:
        names, context = tensor.__tensor_flatten__()
        settings = _describe(context, shape, 0)
    except (NotImplementedError, ValueError) as error:
        raise UnsupportedError(f"{path} is a {kind.__name__} that cannot be taken apart: {error}") from None
    for name in names:
        if not isinstance(part := getattr(tensor, name), torch.Tensor):
            raise UnsupportedError(f"{path} is a {kind.__name__} whose inner tensor {name} is no tensor.")
        if is_wrapper(part):
            about, found = flatten(part, path)
            inner[name] = about | {"shape": None} if about["shape"] == shape else about
            parts |= {f"{name}.{key}": item for key, item in found.items()}
        else:
            parts[name] = part
    named = {"type": kind.__name__, "module": kind.__module__}
    return named | {"shape": shape, "dtype": tensor.dtype, "context": settings, "inner": inner}, parts


def _describe(value: Any, shape: Shape, depth: int) -> Any:
    """A context as tagged tuples. The tensor's own shape and device are left open, since a shard's are others."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if depth > 20:
        raise ValueError("its context is nested too deep, or contains itself")
    if kind is torch.device:
        return ("device",)
    if kind in _CONSTANTS:
        return "constant", str(value).removeprefix("torch.")
    if kind in _SEQUENCES.values():
        items = tuple(_describe(item, shape, depth + 1) for item in value)
        return ("shape", kind.__name__) if shape and items == shape else (kind.__name__, items)
    if isinstance(value, dict):
        return "dict", _pairs(value, shape, depth)
    named = kind.__module__, kind.__qualname__
    if isinstance(value, enum.Enum):
        return "enum", *named, value.name
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "fields", *named, tuple(_describe(item, shape, depth + 1) for item in value)
    if hasattr(value, "__qualname__"):
        return "code", value.__module__, value.__qualname__
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return (
            "object",
            *named,
            _pairs({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, shape, depth),
        )
    if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor):
        return "object", *named, _pairs(vars(value), shape, depth)
    raise ValueError(f"its context has a {kind.__name__}")


def _pairs(items: dict[Any, Any], shape: Shape, depth: int) -> tuple[Any, ...]:
    return tuple((_describe(key, (), depth + 1), _describe(item, shape, depth + 1)) for key, item in items.items())


def form(about: About, with_numbers: bool = True) -> Any:
    """Equal for tensors whose inner tensors mean the same. A number in a context may be data, as a scale is."""

    def blank(node: Any) -> Any:
        return tuple(map(blank, node)) if type(node) is tuple else type(node) if type(node) in (int, float) else node

    inner = {name: (item["shape"], form(item, with_numbers)) for name, item in about["inner"].items()}
    return about["type"], about["dtype"], about["context"] if with_numbers else blank(about["context"]), inner


def unflatten(about: About, parts: Parts, shape: Shape, like: Any = None) -> torch.Tensor:
    """The tensor that has these very `parts`. `like` lends its class, and its context if that is the same.

    Raises `ValueError` if it cannot be made here.
    """
    try:
        made = _unflatten(about, parts, shape, like)
        found, inside = flatten(made, "It")
    except Exception as error:
        # The subclass's own code may raise anything.
        raise ValueError(str(error) or repr(error)) from None
    if form(found) != form(about) or found["shape"] != shape or inside.keys() != parts.keys():
        raise ValueError("its __tensor_unflatten__ makes another tensor of it")
    return made


def _unflatten(about: About, parts: Parts, shape: Shape, like: Any) -> torch.Tensor:
    inner = {name: part for name, part in parts.items() if "." not in name}
    for name, item in about["inner"].items():
        below = {key.partition(".")[2]: part for key, part in parts.items() if key.startswith(name + ".")}
        size = shape if item["shape"] is None else item["shape"]
        inner[name] = _unflatten(item, below, size, getattr(like, name, None))
    is_alike = type(like).__name__ == about["type"]
    kind = type(like) if is_alike else _subclass(about["module"], about["type"])
    context = like.__tensor_flatten__()[1] if is_alike else None
    device = next(iter(inner.values())).device
    if not is_alike or like.device != device or _describe(context, shape, 0) != about["context"]:
        context = _context(about["context"], shape, device)
    steps = next((part.stride() for part in inner.values() if part.shape == shape), strides.row_by_row(shape))
    made: torch.Tensor = kind.__tensor_unflatten__(dict(inner), context, torch.Size(shape), steps)
    # Some leave out an inner tensor that is optional.
    for name, part in inner.items():
        if getattr(made, name, None) is None:
            setattr(made, name, part)
    return made


def _descendants(kind: type[Any]) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _subclass(module: str, name: str) -> Any:
    found = [kind for kind in _descendants(torch.Tensor) if kind.__name__ == name and name != "DTensor"]
    # Libraries move their classes, but only the module tells two of one name apart.
    if len({kind.__module__ for kind in found}) > 1:
        found = [kind for kind in found if kind.__module__ == module]
    if not found:
        raise ValueError(f"{module}.{name} is not imported")
    return found[-1]


def _imported(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in name.split("."):
        # A module may import on `getattr`.
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        raise ValueError(f"{module}.{name} is not imported")
    return found


def _context(node: Any, shape: Shape, device: torch.device) -> Any:
    """Records are filled in without a call of their code."""

    def make(node: Any) -> Any:
        match node:
            case _ if type(node) is not tuple:
                return node
            case ("device",):
                return device
            case ("constant", name) if type(constant := vars(torch).get(name)) in _CONSTANTS:
                return constant
            case ("shape", name):
                return _SEQUENCES[name](shape)
            case ("dict", tuple(pairs)):
                return {make(key): make(item) for key, item in pairs}
            case (name, tuple(items)) if name in _SEQUENCES:
                return _SEQUENCES[name](map(make, items))
            case ("enum", module, name, member) if issubclass(kind := _imported(module, name), enum.Enum):
                return kind[member]
            case ("fields", module, name, tuple(items)) if hasattr(kind := _imported(module, name), "_fields"):
                return tuple.__new__(kind, map(make, items))
            case ("object", module, name, tuple(pairs)) if dataclasses.is_dataclass(_imported(module, name)):
                record = object.__new__(_imported(module, name))
                for key, item in pairs:
                    object.__setattr__(record, key, make(item))
                return record
        raise ValueError(f"its context has code or an object that is no dataclass: {node[:3]}")

    return make(node)
