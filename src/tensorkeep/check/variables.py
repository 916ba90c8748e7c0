"""The variables of the script's own code. What a script forgot to put in its state is among them."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

import tensorkeep
from tensorkeep.check import checksums
from tensorkeep.check.protocol import Kind, Variable
from tensorkeep.compat import sharding
from tensorkeep.data import Resumable
from tensorkeep.format import generators
from tensorkeep.state import survey, wrappers

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(tensorkeep.__file__).parent), "<")
_KINDS: list[tuple[Any, Kind]] = [
    (nn.Module, "module"),
    (Optimizer, "optimizer"),
    (LRScheduler, "scheduler"),
    (torch.amp.GradScaler, "scaler"),
    (generators.Generator, "generator"),
    (Resumable | DataLoader, "loader"),
]
# A script's variables may lead to all of its data.
_DEPTH, _MOST_ITEMS, _MOST_ELEMENTS = 4, 64, 1 << 22


def inspect_script(states: Iterable[Mapping[Any, Any]]) -> dict[str, Variable]:
    """By the shortest name that leads to each, such as `scheduler`, `self.count` or `stats['best']`."""
    saved = _Saved(states)
    queue = deque((name, value, 0, False) for name, value in _in_frames())
    found: dict[str, Variable] = {}
    seen: dict[int, Any] = {}
    while queue:
        name, value, depth, is_held = queue.popleft()
        if name in found or id(value) in seen:
            continue
        # These are anybody's objects, in the middle of a step. One that cannot be read is only one clue less.
        with suppress(Exception):
            if not isinstance(value, bool | int | float):
                seen[id(value)] = value
            if variable := _describe(value, is_held or value in saved):
                found[name] = variable
            if isinstance(value, nn.Module):
                modes = [module.training for module in value.modules()]
                shown = "train" if all(modes) else "partly eval" if any(modes) else "eval"
                found[f"{name}.training"] = Variable("mode", checksums.of_value(modes), shown, False)
            if depth < _DEPTH:
                holds = value in saved and not wrappers.is_stateful(value)
                queue += [(name + suffix, item, depth + 1, holds) for suffix, item in _parts(value)]
    return found


class _Saved:
    """What is in the script's states: itself, or as its `state_dict()`, which is how Lightning and others save."""

    def __init__(self, states: Iterable[Mapping[Any, Any]]) -> None:
        held: list[Any] = []
        for state in states:
            held += [*_nodes(state), *(entry for _, entry in survey.entries(state))]
        held += [part for entry in held if isinstance(entry, nn.Module) for part in entry.modules()]
        held += [part for entry in held if isinstance(entry, nn.Module) for part in entry.parameters(recurse=False)]
        # A wrapped loader is saved with its wrapper.
        held += [part for entry in held if isinstance(entry, Resumable) for part in vars(entry).values()]
        self._ids = {id(entry) for entry in held if not isinstance(entry, bool | int | float)}
        self._addresses = _addresses(held)
        self._keys = {frozenset(entry) for entry in held if isinstance(entry, dict) and entry}

    def __contains__(self, value: Any) -> bool:
        if id(value) in self._ids:
            return True
        if isinstance(value, nn.Module):
            return self._addresses >= _addresses(value.parameters())
        if isinstance(value, Optimizer):
            return bool(self._addresses & _addresses(_nodes(list(value.state.values()))))
        if isinstance(value, type | ModuleType | Resumable | DataLoader) or not wrappers.is_stateful(value):
            return False
        return frozenset(value.state_dict()) in self._keys


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _nodes(child)


def _addresses(items: Iterable[Any]) -> set[int]:
    parts = [sharding.local(item) for item in items if isinstance(item, torch.Tensor)]
    return {part.data_ptr() for part in parts if checksums.is_readable(part)}


def _has_users_class(value: Any) -> bool:
    module = type(value).__module__
    return _is_users(module, getattr(sys.modules.get(module), "__file__", None))


def _is_users(module: str, file: str | None) -> bool:
    return module == "__main__" or not (file is None or file.startswith(_LIBRARIES) or "-packages" in file)


def users_globals() -> list[dict[str, Any]]:
    """Those of each of the script's own modules."""
    found = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [names for names in found if _is_users(str(names.get("__name__")), names.get("__file__"))]


def _in_frames() -> Iterator[tuple[str, Any]]:
    frame: FrameType | None = inspect.currentframe()
    # The script's objects whose inherited methods are running, such as a `LightningModule`.
    unnamed = {}
    while frame := frame and frame.f_back:
        if _is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename):
            for names in (frame.f_locals, frame.f_globals):
                yield from [(name, value) for name, value in names.items() if name != "_" and name[:2] != "__"]
        elif _has_users_class(owner := frame.f_locals.get("self")):
            unnamed[type(owner).__name__] = owner
    yield from unnamed.items()


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items] if len(value) <= _MOST_ITEMS else []
    if isinstance(value, GeneratorType) and value.gi_frame:
        return [(f".{name}", item) for name, item in value.gi_frame.f_locals.items()]
    if isinstance(value, ModuleType | type):
        return []
    parts: dict[str, Any] = {}
    if _has_users_class(value) or type(value).__module__ in ("types", "argparse"):
        defaults = {name: item for name, item in vars(type(value)).items() if isinstance(item, int | float)}
        parts |= {name: item for name, item in defaults.items() if name[0] != "_"} | vars(value)
    if isinstance(value, nn.Module):
        parts = {name: item for name, item in parts.items() if name not in vars(nn.Module())}
        parts |= dict(value.named_buffers(recurse=False))
        parts |= {name: child for name, child in value.named_modules() if name and _has_users_class(child)}
    return [(f".{name}", item) for name, item in parts.items()]


def _describe(value: Any, is_in_state: bool) -> Variable | None:
    kind = next((kind for types, kind in _KINDS if isinstance(value, types)), None)
    if kind is None and not isinstance(value, type | ModuleType) and wrappers.is_stateful(value):
        # A library's may change between its save and the step after, as a callback that has just made that save does.
        kind = None if is_in_state and not _has_users_class(value) else "object"
    if kind == "loader":
        return Variable(kind, 0, type(value).__name__, is_in_state, wrappers.is_stateful(value))
    if kind:
        return Variable(kind, _of_object(value), type(value).__name__, is_in_state)
    if isinstance(value, bool | int | float | np.number):
        return Variable("value", checksums.of_value(float(value)), f"{value:.6g}", is_in_state)
    # A tensor with a history is the work of this step.
    if isinstance(value, torch.Tensor) and value.grad_fn is None and value.numel() <= _MOST_ELEMENTS:
        return Variable("value", checksums.of_tensor(value), "a tensor", is_in_state)
    if isinstance(value, list | deque | set):
        return Variable("value", len(value), f"a {type(value).__name__} of {len(value)}", is_in_state)
    return None


def _of_object(value: Any) -> int:
    if isinstance(value, nn.Module):
        # Not `state_dict()`, which may wait for other ranks.
        return checksums.of_value([checksums.of_tensor(parameter) for parameter in value.parameters()])
    if isinstance(value, Optimizer):
        found, _ = checksums.of_optimizer(value, "")
        return checksums.of_value(sorted(item for item in found.items() if item[0].startswith("/state/")))
    if isinstance(value, LRScheduler):
        # One that is made anew with `last_epoch` differs in its private counts, and goes on the same way.
        public = {name: item for name, item in vars(value).items() if isinstance(item, int | float) and name[0] != "_"}
        return checksums.of_value(sorted(public.items()))
    if isinstance(value, generators.Generator):
        return checksums.of_value(value)
    return checksums.of_value(sorted(checksums.of_state({"": value})[0].items()))
