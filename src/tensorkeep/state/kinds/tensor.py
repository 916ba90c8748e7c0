"""Tensors, a `DTensor` included. A restore fills the live one, which stays the object that it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorkeep.compat import sharding
from tensorkeep.format import tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.state import inner, leaves, weights
from tensorkeep.state.allocate import with_huge_pages
from tensorkeep.state.kinds import subclass
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.leaves import Motion, Role, Use
from tensorkeep.state.weights import Watch

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


_weight = partial(Use, is_parameter=True, watch=Watch.NAN_AND_INFINITY)
_TRAINED = _weight(Role.REPLICATED, Motion.TRAINED, requires_grad=True)
_IDLE = _weight(Role.REPLICATED, Motion.IDLE, requires_grad=True)
_FROZEN = _weight(Role.REPLICATED, Motion.FROZEN, requires_grad=False)
_OTHER = {watch: Use(Role.COMPARED, Motion.OTHER, is_parameter=False, watch=watch) for watch in Watch}


class TensorKind(Kind):
    is_object = False
    is_filled = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        is_trained = id(value) in capture.trained
        if isinstance(value, nn.Parameter):
            use = (_TRAINED if is_trained else _IDLE) if value.requires_grad else _FROZEN
        elif value.requires_grad and value.is_leaf:
            use = _weight(Role.COMPARED, Motion.TRAINED if is_trained else Motion.IDLE)
        elif id(value) in capture.leaves.buffers or nn.parameter.is_lazy(value):
            use = _OTHER[Watch.NOTHING]
        elif capture.leaves.parameters and weights.address(value) in capture.leaves.parameters:
            use = _OTHER[Watch.NAN_AND_INFINITY]
        else:
            use = _OTHER[weights.watch(value, keys, lambda: capture.survey.shapes)]
        return capture.leaves.add(value, keys, use, id(value) in capture.deferred)

    def check(self, value: Any, keys: Keys) -> None:
        leaves.check_form(value, keys)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        leaves.check_form(live, keys)
        matching.note_frozen(live, stored, keys)
        if nn.parameter.is_lazy(live):
            _restore_lazy(live, stored, keys, matching)
        elif inner.has_inner(live):
            subclass.restore(live, stored, keys, matching)
        elif not leaves.is_dense(live):
            _restore_composite(live, stored, keys, matching)
        elif matching.fits(live, stored, keys):
            matching.fill(live if has_memory(live) else materialise(live, stored, matching), stored, keys)
        return lambda: live

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if not tree.handles(stored):
            return matching.fresh(stored)
        leaves.check_form(template, keys)
        device = matching.place(template)
        if subclass.is_stored(stored):
            made = subclass.create(stored, template, device, keys, matching)
            return lambda: made
        if id(template) in matching.in_place or (inner.has_inner(template) and sharding.is_dtensor(template)):
            return self.restore(template, stored, keys, matching)
        if leaves.is_dense(template) and not nn.parameter.is_lazy(template) and not inner.has_inner(template):
            if matching.resizes(template, stored, keys):
                return self.restore(template.detach().clone(), stored, keys, matching)
            if sharding.is_dtensor(template):
                return self.restore(torch.empty_like(template), stored, keys, matching)
        if isinstance(stored, Stored):
            matching.note_origin(stored, keys)
        value = matching.fresh(stored, device)
        return (lambda: _as_trainable(value(), template)) if isinstance(stored, Stored) else value


def _as_trainable(tensor: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
    """A `load_state_dict` may keep the tensor that it is given in the place of a parameter."""
    requires_grad = template.requires_grad and template.is_leaf and (tensor.is_floating_point() or tensor.is_complex())
    if type(template) is nn.Parameter:
        return nn.Parameter(tensor, requires_grad)
    return tensor.detach().requires_grad_() if requires_grad else tensor


def is_uninitialized(stored: Any) -> bool:
    return isinstance(stored, Composite) and stored.kind == "uninitialized"


def _restore_lazy(live: Any, stored: Any, keys: Keys, matching: Matching) -> None:
    if is_uninitialized(stored):
        matching.report.matched += 1
    elif not isinstance(stored, Stored):
        matching.refuse(keys, stored, "a dense tensor")
    else:
        if id(live) not in matching.materialised:
            device = matching.place(live) if live.device.type == "meta" else live.device
            real = matching.materialised[id(live)] = matching.allocator.empty(stored, device, live.dtype)
            matching.early.append(partial(initialize, live, real))
        if matching.fits(real := matching.materialised[id(live)], stored, keys):
            matching.fill(real, stored, keys)


def initialize(lazy: Any, real: torch.Tensor) -> None:
    """Make an uninitialized parameter or buffer the tensor that `real` is."""
    if nn.parameter.is_lazy(lazy):
        lazy.materialize((0,))
        sharding.swap(lazy, real)


def _restore_composite(live: torch.Tensor, stored: Any, keys: Keys, matching: Matching) -> None:
    kind = "quantized" if live.is_quantized else str(live.layout).removeprefix("torch.")
    if not isinstance(stored, Composite) or stored.kind != kind or stored.about["shape"] != live.shape:
        matching.refuse(keys, stored, f"{kind} {list(live.shape)}")
        return
    matching.visits.claim_object(live, stored, keys, matching)
    value = matching.fresh(stored, live.device)
    # The number of elements in a sparse tensor may change, which `copy_` does not allow for.
    matching.early.append(lambda: sharding.swap(live, value() if live.is_quantized else value().to(live.dtype)))


def materialise(live: torch.Tensor, stored: Stored, matching: Matching) -> torch.Tensor:
    """Real memory for a meta or expanded tensor. Ties and optimizers go on seeing the same object."""
    if id(live) not in matching.materialised:
        device = matching.place(live) if live.is_meta else live.device
        real = with_huge_pages(torch.empty_like(live, device=device, requires_grad=False))
        if stored.shape != live.shape:
            real = real.zero_() if live.is_meta else real.copy_(live.detach())
        matching.materialised[id(live)] = real
        matching.early.append(lambda: sharding.swap(live, real))
    return matching.materialised[id(live)]


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether each element of a dense tensor has a place of its own. Those of an expanded one do not."""
    strides = tensor.stride()
    is_expanded = 0 in strides and any(step == 0 and size > 1 for step, size in zip(strides, tensor.shape, strict=True))
    return not tensor.is_meta and not (is_expanded and tensor.numel())


def sizes(values: Iterable[Any], ranks: int) -> Iterator[tuple[torch.Tensor, int]]:
    """The dense tensors among `values`, with this rank's share of their bytes."""
    for value in values:
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided:
            size = _bytes(sharding.local(value))
            yield value, size if sharding.is_dtensor(value) else size // ranks


def _bytes(tensor: torch.Tensor) -> int:
    return sum(part.nbytes for part in inner.parts(tensor)) if inner.has_inner(tensor) else tensor.nbytes
