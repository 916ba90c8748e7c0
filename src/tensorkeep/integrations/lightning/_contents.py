"""Lightning's checkpoint dict as plain values and back. It expects pickle, above all for hyperparameters."""

import enum
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from lightning.fabric.utilities.data import AttributeDict

from tensorkeep.compat import modules
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import omega, paths, records, typed, values
from tensorkeep.format.paths import Keys
from tensorkeep.runtime import log

# The entry that says which values were something else, as `(keys, kind)`.
KINDS = "tensorkeep_kinds"
# A hyperparameter that holds records, enums or named tuples, and one that is not stored.
RECORD, LEFT_OUT = "record", "left out"
_REBUILT: dict[str, Any] = {"namespace": lambda data: Namespace(**data), "attributes": AttributeDict}
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_OWN_TYPES = ("hparams_type", "datamodule_hparams_type")

Kinds = list[tuple[Keys, str]]


def pack(checkpoint: dict[str, Any]) -> dict[str, Any]:
    kinds: Kinds = []
    packed = type(checkpoint)() if isinstance(checkpoint, OrderedDict) else {}
    for key, value in checkpoint.items():
        if key in _OWN_TYPES and isinstance(value, type):
            # For a type's name, Lightning makes the hyperparameters an `AttributeDict`. `unpack` knows OmegaConf's.
            packed[key] = value.__name__
        elif key in _HYPERPARAMETERS and isinstance(value, Mapping) and not omega.is_config(value):
            packed[key] = _hyperparameters(key, value, kinds)
        else:
            packed[key] = _plain(value, (key,), kinds)
    if (versions := modules.versions(checkpoint)) is not None:
        modules.set_versions(packed, versions)
    if kinds:
        packed[KINDS] = kinds
    return packed


def unpack(stored: dict[str, Any]) -> Kinds:
    """Give the values in `stored` their types back. Returns those that only the module's class can tell."""
    kinds: Kinds = stored.pop(KINDS, [])
    for keys, kind in kinds:
        if kind in _REBUILT:
            holder: Any = stored
            for key in keys[:-1]:
                holder = holder[key]
            holder[keys[-1]] = _REBUILT[kind](holder[keys[-1]])
    for section, own_type in zip(_HYPERPARAMETERS, _OWN_TYPES, strict=True):
        if own_type in stored and omega.is_config(stored.get(section)):
            stored[own_type] = type(stored[section])
    return [(keys, kind) for keys, kind in kinds if kind not in _REBUILT]


def _plain(value: Any, keys: Keys, kinds: Kinds) -> Any:
    """Inner values come first in `kinds`, so each is still in plain dicts when its turn comes."""
    if len(keys) > values.NESTING_LIMIT or type(value) in (OrderedDict, Counter, defaultdict):
        return value
    if omega.is_config(value) or type(value) in typed.registered:
        return value
    if isinstance(value, Mapping | Namespace):
        items = vars(value) if isinstance(value, Namespace) else value
        plain = {key: _plain(item, (*keys, key), kinds) for key, item in items.items()}
        if type(value) is not dict:
            kinds.append((keys, "namespace" if isinstance(value, Namespace) else "attributes"))
        return plain
    if type(value) is list:
        return [_plain(item, (*keys, at), kinds) for at, item in enumerate(value)]
    return value


def _hyperparameters(section: str, given: Mapping[str, Any], kinds: Kinds) -> dict[str, Any]:
    kept = {}
    for name, value in given.items():
        keys, inner = (section, name), Kinds()
        plain = _plain(value, keys, inner)
        try:
            has_records = _has_records(plain)
        except UnsupportedError:
            # Lightning records every argument of `__init__` unasked, so this must not end a run.
            log.warn(
                f"{paths.join(keys)} holds objects that cannot be stored without pickle, and is left out. Pass "
                f"{name}= to load_from_checkpoint(), and ignore=[{name!r}] to save_hyperparameters()."
            )
            kinds.append((keys, LEFT_OUT))
            continue
        kept[name] = plain
        kinds += inner + [(keys, RECORD)] * has_records
    return kept


def _has_records(value: Any) -> bool:
    found = []

    def look(item: Any, _: Keys) -> Any:
        if not (omega.is_config(item) or type(item) in (*typed.registered, SimpleNamespace)):
            found.append(isinstance(item, enum.Enum) or bool(records.style(item)) or hasattr(item, "_fields"))
        return values.Ref("") if isinstance(item, torch.Tensor) else item

    values.encode(value, look)
    return any(found)
