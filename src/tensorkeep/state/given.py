"""The settings that a script has given its optimizers and schedulers, before training began to change them.

A stored rate that differs from the live one may have been decayed, or the script may have been edited. Only what the
script had given at the save tells which, so a checkpoint keeps that beside the state.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.compat import optimizers
from tensorkeep.format.tree import Tree
from tensorkeep.state import fence, wrappers

# Stands for a value that is not known, or not plain enough to compare.
UNKNOWN: Any = object()

# What torch's schedulers make of arguments with other names.
_DERIVED = {"total_size", "step_ratio", "default_min_lr", *optimizers.PER_GROUP, *optimizers.PRIVATE_SETTINGS}
_PROGRESS = {"last_epoch", "verbose", optimizers.LAST_RATES}

# By optimizer or scheduler: its settings when it was first seen, or `None` if training had begun by then.
_first_seen = WeakIdKeyDictionary()


def remember(entries: Iterable[Any]) -> None:
    """Note the settings of the optimizers and schedulers that are seen for the first time, outside a save."""
    for entry in map(wrappers.bare, entries):
        if isinstance(entry, Optimizer) and entry not in _first_seen:
            _first_seen[entry] = None if _has_stepped(entry) else list(map(_plain_items, entry.param_groups))
        elif isinstance(entry, LRScheduler) and entry not in _first_seen:
            is_new = isinstance(epoch := getattr(entry, "last_epoch", None), int) and epoch <= 0
            _first_seen[entry] = settings(entry) if is_new else None


def first_seen(entry: Any) -> Any:
    """An optimizer's settings for each group, or a scheduler's by path. `None` if it was not seen in time."""
    return _first_seen.setdefault(wrappers.bare(entry), None)


def of_optimizer(optimizer: Optimizer) -> Tree:
    """What a checkpoint keeps: its class, its constructor's arguments and what each group had instead, if known."""
    # A tensor among the defaults is the one that a scheduler writes to.
    found = getattr(optimizer, "defaults", {}).items()
    defaults = _plain_items({key: value for key, value in found if not isinstance(value, torch.Tensor)})
    if (groups := first_seen(optimizer)) is not None:
        groups = [{key: value for key, value in g.items() if defaults.get(key, UNKNOWN) != value} for g in groups]
    return {"defaults": defaults, "groups": groups, "class": algorithm(optimizer)}


def algorithm(optimizer: Optimizer) -> str | None:
    """The name of the optimizer of torch's that it is, or is derived from."""
    bases = (base for base in type(fence.stepper(optimizer)).__mro__ if base is not Optimizer)
    return next((base.__name__ for base in bases if base.__module__.startswith("torch.optim.")), None)


def settings(scheduler: Any) -> Tree:
    """By path within its state: those of a scheduler's values that come from its constructor's arguments."""
    return _plain_items(dict(_settings(scheduler, scheduler.state_dict(), "")))


def _settings(scheduler: Any, state: Any, above: str) -> Iterator[tuple[str, Any]]:
    kind: type = type(scheduler)
    for key, value in state.items() if isinstance(state, dict) else ():
        if key == optimizers.INNER_SCHEDULERS:
            for at, (inner, own) in enumerate(zip(getattr(scheduler, key), value, strict=False)):
                yield from _settings(inner, own, f"{above}{key}/{at}/")
        elif key in _setting_names(kind):
            yield above + key, value


@cache
def _setting_names(kind: type) -> set[str]:
    constructors = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    return _DERIVED.union(*(inspect.signature(init).parameters for init in constructors)) - _PROGRESS


def plain(value: Any) -> Any:
    """A copy of a setting that can be stored and compared, in which a tuple equals a list."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        return value.item()
    if isinstance(value, list | tuple):
        items = list(map(plain, value))
        return UNKNOWN if any(item is UNKNOWN for item in items) else items
    if isinstance(value, dict) and all(type(key) in (int, str) for key in value):
        items = plain(list(value.values()))
        return UNKNOWN if items is UNKNOWN else dict(zip(value, items, strict=True))
    return UNKNOWN


def _plain_items(values: Tree) -> Tree:
    found = ((key, plain(value)) for key, value in values.items() if type(key) is str and key not in wrappers.MEMBERS)
    return {key: value for key, value in found if value is not UNKNOWN}


def _has_stepped(optimizer: Optimizer) -> bool:
    # Adagrad makes its state at once.
    counts = (m.get("step", 1) if isinstance(m, dict) else 1 for m in optimizer.state.values() if m is not None)
    return any(plain(count) != 0 for count in counts) or any(
        p.is_leaf and p.grad is not None for group in optimizer.param_groups for p in group["params"]
    )
