"""The state of samplers and datasets: their own `state_dict()`, and their plain attributes."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

from tensorkeep.compat import streams
from tensorkeep.format.tree import SCALARS

# Attributes past these sizes are taken for data, which is not copied for every pass.
_LARGEST_ARRAY = 64 << 20
_MOST_RECORDS = 100_000
# Longer lists are not searched for generators, samplers or stages.
WIDEST_CONTAINER = 64

# The order of a pass hangs on these, whenever they were set.
_ALWAYS_KEPT = (".epoch", ".seed")


def own_state(holder: Any) -> Any:
    """A copy of what `holder.state_dict()` gives, or None if it has no such pair of methods."""
    return copy.deepcopy(holder.state_dict()) if has_state(holder) else None


def load_own_state(holder: Any, state: Any) -> None:
    if state is not None and has_state(holder):
        holder.load_state_dict(copy.deepcopy(state))


def has_state(holder: object) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


class Attributes:
    """The plain attributes of a sampler or an iterable, and of those that it wraps.

    Only what has changed since the start is kept: a counter of passes, a list shuffled in place.
    The rest is configuration, which belongs to the program that restores. Only the iterating thread uses it.
    """

    def __init__(self, root: object, *, ignoring: object = None) -> None:
        self._ignored = ignoring
        self._holders: dict[str, object] = {}
        self._adopt("", root)
        self._start, _ = self._read()

    @property
    def holders(self) -> Iterable[object]:
        return self._holders.values()

    def snapshot(self) -> dict[str, Any]:
        plain, others = self._read()
        changed = {
            path: value
            for path, value in plain.items()
            if _is_always_kept(path, value) or path not in self._start or not _same(value, self._start[path])
        }
        # As a list, a long order would be encoded item by item in every save.
        orders = {path: np.array(value, "<i8").tobytes() for path, value in changed.items() if _is_order(value)}
        return {
            "values": {path: value for path, value in changed.items() if path not in orders},
            "orders": orders,
            "others": others,
        }

    def with_epochs_of(self, other: Mapping[str, Any]) -> dict[str, Any]:
        """A snapshot of these attributes, but with the counts of passes from another."""
        snapshot = self.snapshot()
        snapshot["values"] |= {path: value for path, value in other["values"].items() if path.endswith(".epoch")}
        return snapshot

    def carry(self, old: Mapping[str, Any], new: Mapping[str, Any], *, only_untouched: bool = False) -> None:
        """Make the changes that lead from one snapshot to another; if `only_untouched`, where `old` still holds."""
        before, after, (now, _) = self._values(old), self._values(new), self._read()

        def differs(path: str, values: Mapping[str, Any]) -> bool:
            return not _same(before.get(path, _NotPlain), values.get(path, _NotPlain))

        for path in after.keys() - {*new["others"]}:
            if differs(path, after) and not (only_untouched and differs(path, now)):
                self.set(path, after[path])

    def set(self, path: str, value: Any) -> None:
        place, _, name = path.rpartition(".")
        if place in self._holders:
            attributes = vars(self._holders[place])
            attributes[name] = _fill(attributes.get(name), copy.deepcopy(value))

    def bindings(self) -> list[dict[str, Any]]:
        """What each attribute refers to. This copies no value."""
        return [vars(holder).copy() for holder in self._holders.values()]

    def assigned_since(self, bindings: list[dict[str, Any]]) -> list[tuple[str, Any]]:
        """The attributes that have been given another number or string."""
        return [
            (f"{place}.{name}", value)
            for (place, holder), old in zip(self._holders.items(), bindings, strict=True)
            for name, value in vars(holder).items()
            if old.get(name, _NotPlain) is not value and type(value) in SCALARS
        ]

    def _values(self, snapshot: Mapping[str, Any]) -> dict[str, Any]:
        orders = {path: np.frombuffer(data, "<i8").tolist() for path, data in snapshot["orders"].items()}
        return {**self._start, **snapshot["values"], **orders}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        wanted = self._values(snapshot)
        plain, others = self._read()
        for path in (wanted.keys() | plain.keys()) - {*others, *snapshot["others"]}:
            place, _, name = path.rpartition(".")
            if place not in self._holders:
                continue
            if path not in wanted:
                del vars(self._holders[place])[name]
            elif path not in plain or not _same(plain[path], wanted[path]):
                self.set(path, wanted[path])

    def _adopt(self, place: str, holder: object) -> None:
        known = any(holder is other for other in self._holders.values())
        if known or holder is self._ignored or not hasattr(holder, "__dict__"):
            return
        self._holders[place] = holder
        for name, value in vars(holder).items():
            if name in ("sampler", "batch_sampler") or _is_part(value):
                self._adopt(f"{place}.{name}", value)
            elif type(value) in (list, tuple) and len(value) <= WIDEST_CONTAINER:
                for number, item in enumerate(value):
                    if _is_part(item):
                        self._adopt(f"{place}.{name}.{number}", item)

    def _read(self) -> tuple[dict[str, Any], list[str]]:
        """Copies of the plain attributes, and the paths of the others."""
        plain, others = {}, []
        for place, holder in self._holders.items():
            for name, value in vars(holder).items():
                try:
                    if value is self._ignored and value is not None:
                        raise _NotPlain
                    plain[f"{place}.{name}"] = _copy_attribute(value)
                except (_NotPlain, RecursionError):
                    others.append(f"{place}.{name}")
        return plain, others


class _NotPlain(Exception):
    pass


def _is_part(value: object) -> bool:
    return isinstance(value, Sampler | IterableDataset | DataLoader) or streams.is_pipeline_stage(value)


def _is_always_kept(path: str, value: Any) -> bool:
    # webdataset draws a seed for its shards when it is made, and keeps it among a stage's keywords.
    return path.endswith(_ALWAYS_KEPT) or (path.endswith(".kw") and type(value) is dict and "seed" in value)


def _copy_attribute(value: Any) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= _LARGEST_ARRAY:
        return value.copy()
    dense = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    # Shared memory is how the training process tells its workers the epoch, so it is not theirs to put back.
    if dense and value.is_shared() and get_worker_info():
        raise _NotPlain
    if dense and not value.requires_grad and value.nbytes <= _LARGEST_ARRAY:
        return value.clone()
    return _copy_plain(value)


def _copy_plain(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS or isinstance(value, np.number):
        return value
    if kind in (list, tuple) and SCALARS.issuperset(map(type, value)):
        return kind(value)
    if kind not in (list, tuple, dict) or len(value) > _MOST_RECORDS:
        raise _NotPlain
    return kind(map(_copy_plain, value.items() if kind is dict else value))


def _is_order(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) == {int} and max(map(abs, value)) < 1 << 63


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def _fill(old: Any, new: Any) -> Any:
    """`new`, written into `old` where that can be done, since others may refer to `old`."""
    alike = type(old) is type(new)
    if alike and isinstance(old, list):
        old[:] = new
    elif alike and isinstance(old, np.ndarray | torch.Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    else:
        return new
    return old
