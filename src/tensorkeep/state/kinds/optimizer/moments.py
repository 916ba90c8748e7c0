"""Restoring one parameter's optimizer state."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from tensorkeep.compat import sharding
from tensorkeep.compat.sharding import Window
from tensorkeep.format import paths, strides, tree
from tensorkeep.format.boxes import Shape
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.format.typed import Typed
from tensorkeep.state import inner, leaves, sharded
from tensorkeep.state.allocate import CPU, with_huge_pages
from tensorkeep.state.kinds import plain, subclass
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.tensor import has_memory
from tensorkeep.state.sharded import differs_in_padding

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import NamedParameter

# The key of a parameter's state that is no dict, but a tensor or a list, say.
_WHOLE = object()


class Moments:
    """Matches the state of one live parameter, on the thread that restores."""

    def __init__(
        self,
        optimizer: Optimizer,
        settings: Tree,
        parameter: torch.Tensor,
        live: Any,
        matching: Matching,
        by_position: bool,
    ) -> None:
        self._by_position = by_position
        self._is_lbfgs = isinstance(optimizer, LBFGS)
        self._counts_on_device = bool(settings.get("capturable") or settings.get("fused"))
        self._parameter = parameter
        self._device = matching.place(parameter)
        self._live = live if isinstance(live, dict) else {_WHOLE: live}
        self._matching = matching
        self._flat: dict[Hashable, torch.Tensor] = {}

    def restore(self, taken: list[tuple[NamedParameter, Any, Keys]]) -> Finish:
        named, stored, place = taken[0]
        if isinstance(stored, dict) and type(stored) is not Typed:
            self._matching.report.inexact |= self._matching.classes.lost_at(place)
            finishes = self._by_key(taken)
            return lambda: {key: done() for key, done in finishes.items()}
        return self._moment(named, _WHOLE, stored, place) if self._has_shape(named, {_WHOLE: stored}, place) else dict

    def _by_key(self, taken: list[tuple[NamedParameter, Tree, Keys]]) -> dict[Any, Finish]:
        finishes: dict[Any, Finish] = {}
        # Only a parameter with dimensions tells a moment from a count.
        for named, moments, place in sorted(taken, key=lambda item: not (item[0].window and item[0].window.shape)):
            # A rank without a part of the parameter never steps it, so a count there would go stale.
            if named.window and not named.window.count and not self._parameter.numel():
                continue
            if (old := self._resized_from(named, moments, place)) is None:
                if not self._has_shape(named, moments, place):
                    continue
            elif all(_goes_with(old, stored) for stored in moments.values()):
                self._matching.note(place, f"resized from {list(old)}, and any new moments are zero")
            else:
                self._matching.note(place, "starts afresh, since this optimizer's state cannot be resized")
                moments = {}
            for key, stored in moments.items():
                if key in finishes and key not in self._flat:
                    continue
                if old and isinstance(stored, Stored) and stored.shape and key != "step":
                    finishes[key] = self._resized(named, key, stored, old, (*place, key))
                else:
                    finishes[key] = self._moment(named, key, stored, (*place, key))
            for key, value in self._live.items():
                if key not in finishes and self._matching.is_excluded((*place, key)):
                    finishes[key] = lambda value=value: value  # type: ignore[misc]
        for key, flat in self._flat.items():
            lacking = [(named, place) for named, moments, place in taken if key not in moments]
            if lacking := [(named, place) for named, place in lacking if not self._matching.is_excluded((*place, key))]:
                finishes[key] = partial(_cleared, flat, [named.window for named, _ in lacking if named.window])
                why = "has no stored state, but shares a flat tensor and its count of steps with some that have"
                self._matching.report.inexact |= {paths.join(place): why for _, place in lacking}
        return finishes

    def _shape(self, named: NamedParameter) -> tuple[int, ...]:
        if nn.parameter.is_lazy(self._parameter):
            stored = self._matching.parameters.get(named.name)
            return stored.shape if stored else ()
        whole = named.window or named.whole
        return whole.shape if whole else tuple(self._parameter.shape)

    def _is_boxed(self, named: NamedParameter, stored: Any) -> bool:
        """Whether `stored` is the whole of which the parameter's moment is a box."""
        if not named.whole or not isinstance(stored, Stored) or stored.rank is not None:
            return False
        return stored.shape == named.whole.shape or differs_in_padding(named.whole, stored.shape)

    def _resized_from(self, named: NamedParameter, moments: Tree, place: Keys) -> Shape | None:
        """The shape that the parameter had, if `resize` lets it have another now."""
        resizing = self._matching.resizing
        if not moments or not (resizing.allows(self._parameter, named.keys) or resizing.allows(None, place)):
            return None
        shapes = [m.shape for m in moments.values() if isinstance(m, Stored) and m.shape]
        if original := self._matching.parameters.get(named.name):
            old = original.shape
        else:
            # Factored moments each have some of its dimensions.
            most = max(map(len, shapes), default=0)
            old = tuple(map(max, zip(*(shape for shape in shapes if len(shape) == most), strict=True)))
        return old if old != self._shape(named) and len(old) == len(self._shape(named)) else None

    def _resized(self, named: NamedParameter, key: Hashable, stored: Stored, old: Shape, keys: Keys) -> Finish:
        parameter, dtype = self._parameter, self._dtype(named, stored, keys)
        shape = tuple(new if n == was else n for n, was, new in zip(stored.shape, old, self._shape(named), strict=True))
        if named.whole and named.whole.like:
            tensor = torch.zeros_like(parameter, dtype=dtype, device=self._device)
            self._matching.fill(named.whole.like(tensor), stored, keys)
            return lambda: tensor
        if named.window:
            if key not in self._flat:
                self._flat[key] = self._new_flat(named.window, dtype, self._device)
            tensor = _cleared(self._flat[key], [named.window])
        elif shape == parameter.shape:
            tensor = torch.zeros_like(parameter, dtype=dtype, device=self._device)
        else:
            tensor = parameter.new_zeros(shape, dtype=dtype, device=self._device)
        self._matching.fill(sharded.of_window(named.window, tensor) if named.window else tensor, stored, keys)
        return lambda: tensor

    def _has_shape(self, named: NamedParameter, moments: Tree, place: Keys) -> bool:
        shape = self._shape(named)
        shapes = [m.shape for m in moments.values() if isinstance(m, Stored) and m.shape]
        if not shapes or shape in shapes or self._is_lbfgs:
            return True
        if named.whole:
            own = tuple(self._parameter.shape)
            if not (fits := all(self._is_boxed(named, m) or _goes_with(own, m) for m in moments.values())):
                self._matching.report.problems[paths.join(place)] = f"stored {list(shapes[0])}, wanted {list(shape)}"
            return fits
        # Factored and quantised moments have other shapes. The parameter they were made for tells.
        if self._by_position:
            # Only the shapes can show whose moments these are. A factored one lacks one of the last two dimensions.
            rows, columns = shape[:-1], (*shape[:-2], *shape[-1:])
            fits = len(shapes) > 1 and set(shapes) <= {rows, columns, (*rows, 1), (*shape[:-2], 1, *shape[-1:])}
        elif original := self._matching.parameters.get(named.name):
            fits = original.shape == shape
        else:
            fits = all(len(s) == len(shape) and all(n in (1, m) for n, m in zip(s, shape, strict=True)) for s in shapes)
        if not fits:
            self._matching.report.problems[paths.join(place)] = f"stored {list(shapes[0])}, wanted {list(shape)}"
        return fits

    def _moment(self, named: NamedParameter, key: Hashable, stored: Any, keys: Keys) -> Finish:
        matching, parameter, device = self._matching, self._parameter, self._device
        if isinstance(live := self._live.get(key), torch.Tensor):
            leaves.check_form(live, keys)
        if subclass.is_stored(stored):
            return self._quantized(live, stored, keys)
        if not isinstance(stored, Stored):
            if live is not None and matching.classes.lost_within(keys):
                return matching.rebuild(live, stored, keys)
            value = plain.fresh(stored, keys, matching, device)
            # A dense gradient cannot be added to the sparse momentum of an embedding that was sparse.
            if isinstance(stored, Composite) and getattr(named.owner, "sparse", None) is False:
                return lambda: value().to_dense()
            return value
        matching.note_origin(stored, keys)
        dtype = stored.dtype if key == "step" else self._dtype(named, stored, keys)
        if key == "step" and self._counts_on_device:
            dtype = torch.float32
        if not _can_hold(live, dtype):
            live = None
        if key == "step":
            tensor = self._count(live, stored, dtype, keys)
        elif named.whole and named.whole.like and self._is_boxed(named, stored):
            tensor = (
                live if live is not None and live.shape == parameter.shape else _plain_like(parameter, dtype, device)
            )
            matching.fill(named.whole.like(tensor), stored, keys)
        elif named.window and stored.shape == named.window.shape:
            if key not in self._flat:
                self._flat[key] = live if live is not None else self._new_flat(named.window, dtype, device)
            tensor = self._flat[key]
            matching.fill(sharded.of_window(named.window, tensor), stored, keys)
        elif live is not None and live.shape == stored.shape and self._has_strides(live, named, stored):
            tensor = live
            matching.fill(tensor, stored, keys)
        elif self._is_like_parameter(named, stored):
            tensor = with_huge_pages(_plain_like(parameter, dtype, device))
            matching.fill(tensor, stored, keys)
        elif stored.shape and sharding.is_dtensor(parameter):
            matching.allocator.check(stored)
            tensor = parameter.new_empty(stored.shape, dtype=dtype)
            matching.fill(tensor, stored, keys)
        else:
            tensor = matching.allocator.tensor(stored, device, dtype)
        return lambda: tensor

    def _quantized(self, live: Any, stored: Composite, keys: Keys) -> Finish:
        is_alike = isinstance(live, torch.Tensor) and type(sharding.local(live)).__name__ == stored.about["type"]
        if is_alike and inner.has_inner(live):
            return self._matching.restore(live, stored, keys)
        made = subclass.create(stored, self._parameter, self._device, keys, self._matching)
        return lambda: made

    def _is_like_parameter(self, named: NamedParameter, stored: Stored) -> bool:
        """Whether it had its parameter's shape and strides. It then takes the live one's, as a fused step needs."""
        parameter, original = self._parameter, self._matching.parameters.get(named.name)
        if nn.parameter.is_lazy(parameter) or not leaves.is_dense(parameter) or stored.shape != self._shape(named):
            return False
        return sharding.is_dtensor(parameter) or stored.strides == (original.strides if original else None)

    def _has_strides(self, live: torch.Tensor, named: NamedParameter, stored: Stored) -> bool:
        if sharding.is_dtensor(live):
            return True
        if not self._is_like_parameter(named, stored):
            return strides.of(live) == stored.strides
        return live.stride() == self._parameter.stride() or strides.of(live) == strides.of(self._parameter)

    def _count(self, live: torch.Tensor | None, stored: Stored, dtype: torch.dtype, keys: Keys) -> torch.Tensor:
        device = self._device if self._counts_on_device else CPU
        if live is None or (live.shape, live.device) != (stored.shape, device) or self._matching.is_taken(live, stored):
            return self._matching.allocator.tensor(stored, device, dtype)
        # A captured step holds on to this very tensor.
        self._matching.fill(live, stored, keys)
        return live

    def _new_flat(self, window: Window, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Zeros, for the padding's sake. The parameter may be gathered just now, and so of another size."""
        shape = sharding.shard_shape(self._parameter, window.count)
        return with_huge_pages(torch.empty(shape, dtype=dtype, device=device)).zero_()

    def _dtype(self, named: NamedParameter, stored: Stored, keys: Keys) -> torch.dtype:
        """The stored dtype, unless that was just the parameter's and the parameter has another now."""
        wanted = self._parameter.dtype
        if stored.dtype == wanted or not (stored.dtype.is_floating_point and wanted.is_floating_point):
            return stored.dtype
        original = self._matching.parameters.get(named.name)
        if original is None or original.dtype != stored.dtype or (original.shape and not stored.shape):
            return stored.dtype
        self._matching.note_conversion(stored, wanted, keys)
        return wanted


def _can_hold(live: Any, dtype: torch.dtype) -> bool:
    is_plain = isinstance(live, torch.Tensor) and leaves.is_dense(live) and not inner.has_inner(live)
    return is_plain and live.dtype == dtype and has_memory(live)


def _plain_like(parameter: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The moment of a subclass was stored as a plain tensor, and so it was one."""
    if not inner.has_inner(parameter):
        return torch.empty_like(parameter, dtype=dtype, device=device)
    part = torch.empty(sharding.local(parameter).shape, dtype=dtype, device=device)
    return sharding.as_shard_of(parameter, part) if sharding.is_dtensor(parameter) else part


def _goes_with(shape: Shape, stored: Any) -> bool:
    """Whether it has a value for each element, row or column of a parameter of `shape`, or just one."""
    if not isinstance(stored, Stored):
        return not any(tree.handles(leaf) for _, leaf in tree.leaves(stored))
    is_alike = len(stored.shape) == len(shape) and all(n in (1, m) for n, m in zip(stored.shape, shape, strict=True))
    return is_alike or not stored.shape


def _cleared(flat: torch.Tensor, windows: list[Window]) -> torch.Tensor:
    for window in windows:
        for _, part in sharded.of_window(window, flat).shards:
            part.zero_()
    return flat
