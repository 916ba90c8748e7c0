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
from tensorkeep.format import paths
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state import leaves, sharded
from tensorkeep.state.allocate import CPU, with_huge_pages
from tensorkeep.state.kinds.kind import Finish

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import NamedParameter


class Moments:
    """Matches the state of one live parameter, on the thread that restores."""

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

    def restore(self, taken: list[tuple[NamedParameter, Tree, Keys]]) -> dict[Any, Finish]:
        finishes: dict[Any, Finish] = {}
        # Only a parameter with dimensions tells a moment from a count.
        for named, moments, place in sorted(taken, key=lambda item: not (item[0].window and item[0].window.shape)):
            # A rank without a part of the parameter never steps it, so a count there would go stale.
            if named.window and not named.window.count and not self._parameter.numel():
                continue
            if not self._has_shape(named, moments, place):
                continue
            for key, stored in moments.items():
                if key not in finishes or key in self._flat:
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
        return named.window.shape if named.window else tuple(self._parameter.shape)

    def _has_shape(self, named: NamedParameter, moments: Tree, place: Keys) -> bool:
        shape = self._shape(named)
        shapes = [m.shape for m in moments.values() if isinstance(m, Stored) and m.shape]
        if not shapes or shape in shapes or self._is_lbfgs:
            return True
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
        if not isinstance(stored, Stored):
            value = matching.allocator.value(stored, device)
            # A dense gradient cannot be added to the sparse momentum of an embedding that was sparse.
            if isinstance(stored, Composite) and getattr(named.owner, "sparse", None) is False:
                return lambda: value().to_dense()
            return value
        matching.note_origin(stored, keys)
        dtype = stored.dtype if key == "step" else self._dtype(named, stored, keys)
        live = self._live.get(key)
        if isinstance(live, torch.Tensor):
            leaves.check_form(live, keys)
        if not (isinstance(live, torch.Tensor) and leaves.is_dense(live) and live.dtype == dtype and not live.is_meta):
            live = None
        if key == "step":
            tensor = self._count(live, stored, keys)
        elif named.window and stored.shape == named.window.shape:
            if key not in self._flat:
                self._flat[key] = live if live is not None else self._new_flat(named.window, dtype, device)
            tensor = self._flat[key]
            matching.fill(sharded.of_window(named.window, tensor), stored, keys)
        elif live is not None and live.shape == stored.shape:
            tensor = live
            matching.fill(tensor, stored, keys)
        elif stored.shape == self._shape(named) and leaves.is_dense(parameter) and not nn.parameter.is_lazy(parameter):
            tensor = with_huge_pages(torch.empty_like(parameter, dtype=dtype, device=device))
            matching.fill(tensor, stored, keys)
        elif stored.shape and sharding.is_dtensor(parameter):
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


def _cleared(flat: torch.Tensor, windows: list[Window]) -> torch.Tensor:
    for window in windows:
        for _, part in sharded.of_window(window, flat).shards:
            part.zero_()
    return flat
