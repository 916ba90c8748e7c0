"""Restoring an optimizer: its state follows each parameter's name, and no step is ever taken."""

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from tensorkeep.format import paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import fence, sharded, wrappers
from tensorkeep.state.allocate import CPU, with_huge_pages
from tensorkeep.state.fit.groups import fit_groups
from tensorkeep.state.fit.matching import Finish, Matching, is_dense
from tensorkeep.state.survey import Slot

Groups = list[list[tuple[torch.Tensor, list[Slot]]]]


def has_usual_form(live: object, stored: Any) -> bool:
    """Whether `live` is an optimizer of groups and moments. One with a state of its own form is like any object."""
    if not isinstance(live, Optimizer):
        return False
    is_known = type(wrappers.bare(live)).state_dict is Optimizer.state_dict or wrappers.is_partitioned(live)
    return is_known or tree.is_optimizer(stored) or tree.is_optimizer(live.state_dict())


def fit_optimizer(optimizer: Optimizer, stored: Any, keys: Keys, matching: Matching) -> Finish:
    if not isinstance(stored, dict) or stored.keys().isdisjoint({"state", "param_groups"}):
        matching.refuse(keys, stored, "an optimizer")
        return lambda: optimizer
    groups = matching.survey.groups(optimizer)
    stored_groups = [group if isinstance(group, dict) else {} for group in stored.get("param_groups", ())]
    stored_state = stored.get("state", {})
    names = _stored_names(groups, stored_groups, keys, matching)
    if names is None:
        return lambda: optimizer
    by_position = any((type(mine) is str) != (type(theirs) is str) for mine, theirs in names.items())
    known = dict.fromkeys(name for group in stored_groups for name in group.get("params", ()))
    inner = fence.stepper(optimizer)
    held = {id(p) for group in matching.survey.masters.get(optimizer) or _members(inner) for p in group}

    selection = matching.selection
    states: dict[torch.Tensor, dict[Any, Finish]] = {}
    for settings, group in zip(optimizer.param_groups, groups, strict=True):
        for parameter, slots in group:
            live, taken = inner.state.get(parameter, {}), []
            for slot in slots:
                place, name = (*keys, "state", slot.name), names[slot.name]
                if slot.keys and not selection.is_everything and selection.skips(paths.join(slot.keys)):
                    matching.report.skipped.append(paths.join(place))
                elif name in stored_state or (name in known and not _is_excluded(place, matching)):
                    taken.append((slot, stored_state.get(name, {}), place))
                elif _is_excluded(place, matching) or (known and slot.name not in matching.survey.frozen):
                    matching.absent(place)
                else:
                    taken.append((slot, {}, place))
            if taken and id(parameter) in held:
                states[parameter] = _Moments(optimizer, settings, parameter, live, matching, by_position).fit(taken)

    wanted = set(names.values())
    for name in known:
        # Whether an optimizer lists the frozen parameters makes no difference.
        if name in wanted or (name not in stored_state and name in matching.survey.frozen):
            continue
        if not _was_skipped(name, (*keys, "state", name), matching):
            matching.report.unexpected.append(paths.join((*keys, "state", name)))
    members = [{names[slot.name] for _, slots in group for slot in slots} for group in groups]
    taken_settings = fit_groups(optimizer, members, stored_groups, keys, matching)
    matching.report.matched += any(taken_settings) or bool(states)
    # Some optimizers keep values beside those of their parameters.
    beside = {k: v for k, v in stored_state.items() if known and k not in known and k not in wanted}
    rest = {key: value for key, value in stored.items() if key not in ("state", "param_groups")}
    extras = matching.allocator.value((beside, rest), matching.device or CPU)

    def finish() -> Optimizer:
        # What the optimizer has put beside its parameters' state since the save must go.
        state = {
            key: value
            for key, value in inner.state.items()
            if (value if isinstance(key, torch.Tensor) else not known or _is_excluded((*keys, "state", key), matching))
        }
        for parameter, moments in states.items():
            state[parameter] = {key: done() for key, done in moments.items()}
            if not moments:
                del state[parameter]
        beside, rest = extras()
        settings = [{key: done() for key, done in taken.items()} for taken in taken_settings]
        _install(optimizer, state | beside, settings, rest)
        return optimizer

    return finish


def _members(optimizer: Optimizer) -> list[list[torch.Tensor]]:
    return [group["params"] for group in optimizer.param_groups]


def _is_excluded(keys: Keys, matching: Matching) -> bool:
    selection = matching.selection
    if selection.is_everything:
        return False
    path = paths.join(keys)
    return selection.excludes(path) or selection.skips(path + "/")


def _was_skipped(name: Hashable, keys: Keys, matching: Matching) -> bool:
    return _is_excluded(keys, matching) or name in matching.selection.skipped_parameters


def _stored_names(
    groups: Groups, stored: list[Tree], keys: Keys, matching: Matching
) -> dict[Hashable, Hashable] | None:
    """The stored name of each slot: its own, or by position where only one side has names."""
    live = [[slot.name for _, slots in group for slot in slots] for group in groups]
    theirs = [group.get("params", []) for group in stored]
    mine, others = [name for names in live for name in names], [name for names in theirs for name in names]
    if not others or (any(type(n) is str for n in mine) and any(type(n) is str for n in others)):
        # A tied parameter goes by its first name, which may be another one now.
        unknown = set(mine) - set(others)
        tensors = matching.parameters if unknown else {}
        twins: dict[Stored | None, Hashable] = {tensors[name]: name for name in others if name in tensors}
        return {name: twins.get(tensors.get(name), name) if name in unknown else name for name in mine}
    if list(map(len, live)) != list(map(len, theirs)):
        matching.report.problems[paths.join(keys)] = (
            f"stored groups of {list(map(len, theirs))} parameters, wanted {list(map(len, live))}, "
            "and they have only positions to be matched by"
        )
        return None
    return dict(zip(mine, others, strict=True))


class _Moments:
    """The state of one live parameter."""

    def __init__(
        self,
        optimizer: Optimizer,
        settings: Tree,
        parameter: torch.Tensor,
        live: Tree,
        matching: Matching,
        by_position: bool,
    ) -> None:
        self._by_position = by_position
        self._is_lbfgs = isinstance(optimizer, LBFGS)
        self._counts_on_device = bool(settings.get("capturable") or settings.get("fused"))
        self._parameter = parameter
        self._device = matching.place(parameter)
        self._live = live
        self._matching = matching
        self._flat: dict[Hashable, torch.Tensor] = {}

    def fit(self, taken: list[tuple[Slot, Tree, Keys]]) -> dict[Any, Finish]:
        finishes: dict[Any, Finish] = {}
        # Only a parameter with dimensions tells a moment from a count.
        for slot, moments, place in sorted(taken, key=lambda item: not (item[0].window and item[0].window.shape)):
            # A rank without a part of the parameter never steps it, so a count there would go stale.
            if slot.window and not slot.window.count and not self._parameter.numel():
                continue
            if not self._has_shape(slot, moments, place):
                continue
            for key, stored in moments.items():
                if key not in finishes or key in self._flat:
                    finishes[key] = self._moment(slot, key, stored, (*place, key))
            for key, value in self._live.items():
                if key not in finishes and _is_excluded((*place, key), self._matching):
                    finishes[key] = lambda value=value: value  # type: ignore[misc]
        for key, flat in self._flat.items():
            lacking = [(slot, place) for slot, moments, place in taken if key not in moments]
            if lacking := [(slot, place) for slot, place in lacking if not _is_excluded((*place, key), self._matching)]:
                finishes[key] = partial(_cleared, flat, [slot.window for slot, _ in lacking if slot.window])
                why = "has no stored state, but shares a flat tensor and its count of steps with some that have"
                self._matching.report.inexact |= {paths.join(place): why for _, place in lacking}
        return finishes

    def _shape(self, slot: Slot) -> tuple[int, ...]:
        if nn.parameter.is_lazy(self._parameter):
            stored = self._matching.parameters.get(slot.name)
            return stored.shape if stored else ()
        return slot.window.shape if slot.window else tuple(self._parameter.shape)

    def _has_shape(self, slot: Slot, moments: Tree, place: Keys) -> bool:
        shape = self._shape(slot)
        shapes = [m.shape for m in moments.values() if isinstance(m, Stored) and m.shape]
        if not shapes or shape in shapes or self._is_lbfgs:
            return True
        # Factored and quantised moments have other shapes. The parameter they were made for tells.
        if self._by_position:
            # Only the shapes can show whose moments these are. A factored one lacks one of the last two dimensions.
            rows, columns = shape[:-1], (*shape[:-2], *shape[-1:])
            fits = len(shapes) > 1 and set(shapes) <= {rows, columns, (*rows, 1), (*shape[:-2], 1, *shape[-1:])}
        elif original := self._matching.parameters.get(slot.name):
            fits = original.shape == shape
        else:
            fits = all(len(s) == len(shape) and all(n in (1, m) for n, m in zip(s, shape, strict=True)) for s in shapes)
        if not fits:
            self._matching.report.problems[paths.join(place)] = f"stored {list(shapes[0])}, wanted {list(shape)}"
        return fits

    def _moment(self, slot: Slot, key: Hashable, stored: Any, keys: Keys) -> Finish:
        matching, parameter, device = self._matching, self._parameter, self._device
        if not isinstance(stored, Stored):
            value = matching.allocator.value(stored, device)
            # A dense gradient cannot be added to the sparse momentum of an embedding that was sparse.
            if isinstance(stored, Composite) and getattr(slot.owner, "sparse", None) is False:
                return lambda: value().to_dense()
            return value
        matching.note_origin(stored, keys)
        dtype = stored.dtype if key == "step" else self._dtype(slot, stored, keys)
        live = self._live.get(key)
        if not (isinstance(live, torch.Tensor) and is_dense(live) and live.dtype == dtype and not live.is_meta):
            live = None
        if key == "step":
            tensor = self._count(live, stored, keys)
        elif slot.window and stored.shape == slot.window.shape:
            if key not in self._flat:
                self._flat[key] = live if live is not None else self._new_flat(slot.window, dtype, device)
            tensor = self._flat[key]
            matching.fill(slot.window.view(tensor), stored, keys)
        elif live is not None and live.shape == stored.shape:
            tensor = live
            matching.fill(tensor, stored, keys)
        elif stored.shape == self._shape(slot) and is_dense(parameter) and not nn.parameter.is_lazy(parameter):
            tensor = with_huge_pages(torch.empty_like(parameter, dtype=dtype, device=device))
            matching.fill(tensor, stored, keys)
        elif stored.shape and sharded.is_dtensor(parameter):
            matching.allocator.check(stored)
            tensor = parameter.new_empty(stored.shape, dtype=dtype)
            matching.fill(tensor, stored, keys)
        else:
            tensor = matching.allocator.tensor(stored, device, dtype)
        return lambda: tensor

    def _count(self, live: torch.Tensor | None, stored: Stored, keys: Keys) -> torch.Tensor:
        device = self._device if self._counts_on_device else CPU
        if live is None or (live.shape, live.device) != (stored.shape, device) or self._matching.is_taken(live, stored):
            return self._matching.allocator.tensor(stored, device)
        # A captured step holds on to this very tensor.
        self._matching.fill(live, stored, keys)
        return live

    def _new_flat(self, window: sharded.Window, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeros, for the padding's sake. The parameter may be gathered just now, and so of another size."""
        shard = getattr(self._parameter, "_local_shard", self._parameter)
        is_original = hasattr(self._parameter, "_fsdp_flattened") and not hasattr(self._parameter, "_is_flat_param")
        shape = (window.count,) if is_original and shard.numel() != window.count else shard.shape
        return with_huge_pages(torch.empty(shape, dtype=dtype, device=device)).zero_()

    def _dtype(self, slot: Slot, stored: Stored, keys: Keys) -> torch.dtype:
        """The stored dtype, unless that was just the parameter's and the parameter has another now."""
        wanted = self._parameter.dtype
        if stored.dtype == wanted or not (stored.dtype.is_floating_point and wanted.is_floating_point):
            return stored.dtype
        original = self._matching.parameters.get(slot.name)
        if original is None or original.dtype != stored.dtype or (original.shape and not stored.shape):
            return stored.dtype
        self._matching.note_conversion(stored, wanted, keys)
        return wanted


def _cleared(flat: torch.Tensor, windows: list[sharded.Window]) -> torch.Tensor:
    for window in windows:
        for _, part in window.view(flat).shards:
            part.zero_()
    return flat


def _has_own_loading(optimizer: Optimizer) -> bool:
    # A wrapper that has its own need not have called `Optimizer.__init__`, which makes the tables of hooks.
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict or bool(
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )


def _install(optimizer: Optimizer, state: Tree, settings: list[Tree], rest: Tree) -> None:
    inner = fence.stepper(optimizer)
    if wrappers.is_partitioned(optimizer):
        for group, taken in zip(optimizer.param_groups, settings, strict=True):
            group.update(taken)
    groups = [group | taken for group, taken in zip(inner.param_groups, settings, strict=False)]
    # ZeRO 3 lists a parameter only while it steps it, and `load_state_dict` knows no other.
    if not _has_own_loading(inner) or not any(_members(inner)):
        # This is how `load_state_dict` ends. Before that, it casts each moment to its parameter's dtype.
        for group, new in zip(inner.param_groups, groups, strict=True):
            group.update(new)
        inner.__setstate__({"state": defaultdict(dict, state), "param_groups": inner.param_groups})
        return
    parameters = [p for group in groups for p in group["params"]]
    position = {id(p): at for at, p in enumerate(parameters)}
    by_position = {position.get(id(key), key): moments for key, moments in state.items()}
    packed = [group | {"params": [position[id(p)] for p in group["params"]]} for group in groups]
    inner.load_state_dict({"state": by_position, "param_groups": packed, **rest})
    for parameter in parameters:
        for key, ours in state.get(parameter, {}).items():
            theirs = inner.state.get(parameter, {}).get(key)
            was_cast = (
                isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor) and ours.dtype != theirs.dtype
            )
            if was_cast or isinstance(ours, str):
                inner.state[parameter][key] = ours
