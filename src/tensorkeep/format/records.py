"""Objects that consist of their attributes: dataclasses, namespaces, attrs and pydantic classes, Hugging Face configs.

They are known by type, without an import. Declared fields are always stored. Other attributes are if they can be.
"""

import argparse
import copy
import dataclasses
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from tensorkeep.compat import configs
from tensorkeep.format import composite, omega, scalars, typed
from tensorkeep.format.tree import SCALARS
from tensorkeep.format.typed import Typed


class Style(enum.Enum):
    NAMESPACE = enum.auto()
    DATACLASS = enum.auto()
    ATTRS = enum.auto()
    PYDANTIC = enum.auto()
    HUGGING_FACE = enum.auto()


_BY_BASE = {
    "pydantic.main.BaseModel": Style.PYDANTIC,
    "pydantic.v1.main.BaseModel": Style.PYDANTIC,
    "transformers.configuration_utils.PreTrainedConfig": Style.HUGGING_FACE,
    "transformers.configuration_utils.PretrainedConfig": Style.HUGGING_FACE,
    "transformers.generation.configuration_utils.GenerationConfig": Style.HUGGING_FACE,
}
_CONTAINERS = frozenset({list, tuple, set, frozenset, deque, dict, Counter, OrderedDict, defaultdict})


@lru_cache(maxsize=1024)
def _style(kind: type) -> Style | None:
    if issubclass(kind, argparse.Namespace | SimpleNamespace):
        return Style.NAMESPACE
    if found := next(filter(None, (_BY_BASE.get(typed.name_of(base)) for base in kind.__mro__)), None):
        return found
    if dataclasses.is_dataclass(kind):
        return Style.DATACLASS
    return Style.ATTRS if hasattr(kind, "__attrs_attrs__") else None


def style(value: object) -> Style | None:
    """`None` for what is no record."""
    kind: type = type(value)
    return _style(kind)


def declared(record: Any) -> dict[str, Any]:
    if style(record) in (Style.NAMESPACE, Style.PYDANTIC):
        return dict(vars(record))
    found = dataclasses.fields(record) if dataclasses.is_dataclass(record) else getattr(record, "__attrs_attrs__", ())
    return {field.name: getattr(record, field.name) for field in found if hasattr(record, field.name)}


def _attributes(record: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = getattr(record, "__dict__", {})
    if style(record) is not Style.PYDANTIC:
        return attributes
    extra, private = (getattr(record, name, None) or {} for name in ("__pydantic_extra__", "__pydantic_private__"))
    return attributes | extra | private


def split(record: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its declared fields, the other attributes that can be stored, and those that cannot."""
    own, kept, left_out = declared(record), {}, {}
    for name, value in _attributes(record).items():
        if name not in own:
            if _can_store(value, {id(record): None}):
                kept[name] = value
            else:
                left_out[name] = value
    return own, kept, left_out


def fields(value: object) -> dict[str, Any] | None:
    """What is stored of a record."""
    if style(value) is None:
        return None
    own, kept, _ = split(value)
    return own | kept


def take_apart(record: Any) -> dict[str, Any]:
    own, kept, _ = split(record)
    if not kept and (isinstance(record, argparse.Namespace) or dataclasses.is_dataclass(record)):
        return own
    about = {"undeclared": list(kept)} if kept else {}
    if (given := getattr(record, "__pydantic_fields_set__", None)) is not None:
        about["given"] = sorted(given)
    return Typed(typed.name_of(type(record)), about, own | kept)


def _can_store(value: Any, seen: dict[int, bool | None]) -> bool:
    """`seen` has the verdicts so far, and `None` for what `value` lies within: a way back there is no data."""
    kind = type(value)
    if kind in SCALARS:
        return True
    if id(value) in seen:
        return bool(seen[id(value)])
    seen[id(value)] = None
    if kind in typed.registered or (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        verdict = True
    elif kind is defaultdict and value.default_factory not in scalars.FACTORIES.values():
        verdict = False
    elif kind in _CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_fields")):
        keys = value if isinstance(value, dict | set | frozenset) else ()
        items = value.values() if isinstance(value, dict) else value
        verdict = all(map(_is_key, keys)) and all(_can_store(item, seen) for item in items)
    elif style(value):
        verdict = all(_can_store(item, seen) for item in (declared(value) | _attributes(value)).values())
    elif isinstance(value, enum.Enum):
        verdict = _can_store(value.value, seen)
    elif isinstance(value, torch.Tensor):
        verdict = not value.is_meta and not value.is_nested
    elif kind is np.ndarray:
        verdict = not value.dtype.hasobject
    else:
        verdict = bool(scalars.write(value) or omega.is_config(value) or composite.take_apart(value))
    seen[id(value)] = verdict
    return verdict


def _is_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_key, key))
    return type(key) in SCALARS or isinstance(key, enum.Enum) or bool(scalars.write(key))


def takes(record: Any, name: Any, stored: dict[Any, Any]) -> bool:
    """Whether a stored attribute that the live record lacks is added to it. A field that is gone is not."""
    if type(name) is not str or not hasattr(record, "__dict__"):
        return False
    is_undeclared = type(stored) is Typed and name in stored.about.get("undeclared", ())
    if style(record) is Style.PYDANTIC:
        return is_undeclared and _table(record, name) is not None
    return is_undeclared or style(record) is Style.NAMESPACE


def _table(model: Any, name: str) -> dict[str, Any] | None:
    """Where a pydantic model keeps an attribute."""
    if name in vars(model):
        return cast(dict[str, Any], vars(model))
    is_private = name in model.__private_attributes__
    table: dict[str, Any] | None = getattr(model, "__pydantic_private__" if is_private else "__pydantic_extra__", None)
    return table


def is_frozen(record: Any) -> bool:
    if style(record) is Style.PYDANTIC:
        return bool(getattr(record, "model_config", {}).get("frozen"))
    return getattr(getattr(record, "__dataclass_params__", None), "frozen", False) or configs.is_frozen_attrs(
        type(record)
    )


def set_fields(record: Any, values: dict[str, Any], stored: dict[Any, Any]) -> Any:
    """`record` with these values, unchecked as unpickling leaves them. One that is frozen is copied first."""
    record = copy.copy(record) if is_frozen(record) else record
    for name, value in values.items():
        if style(record) is Style.PYDANTIC and (table := _table(record, name)) is not None:
            table[name] = value
        elif name in getattr(record, "__dict__", ()):
            # A class may have a property of this name too, which keeps its value here.
            vars(record)[name] = value
        else:
            object.__setattr__(record, name, value)
    if type(stored) is Typed and "given" in stored.about and hasattr(record, "__pydantic_fields_set__"):
        given = {name for name in values if name in stored.about["given"]}
        object.__setattr__(record, "__pydantic_fields_set__", given)
    return record
