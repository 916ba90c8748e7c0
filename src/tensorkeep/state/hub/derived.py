"""Stored tensors in another layout, found by watching the code that would convert them, without any data.

What that code only cuts, joins or transposes is read straight from the stored boxes, so a rank reads just its part.
The result of any other operation is computed from whole tensors when it is read.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch.overrides import TorchFunctionMode

from tensorkeep.format import boxes, tree
from tensorkeep.format.boxes import Box, Shape
from tensorkeep.format.tree import Read, Stored


class Tensors(Protocol):
    def check(self, stored: Stored) -> None: ...

    def read(self, reads: Sequence[Read]) -> None: ...


class Piece(NamedTuple):
    """`box` of a derived tensor holds the elements of `stored` from `corner` on."""

    box: Box
    stored: Stored
    corner: Shape
    # For each dimension of `box`: that of `stored` along which it runs. `None` for a new one, of length 1.
    dims: tuple[int | None, ...]

    def cut(self, box: Box) -> "Piece | None":
        if (part := self.box.overlap(box)) is None:
            return None
        moved = {dim: new - old for dim, new, old in zip(self.dims, part.offset, self.box.offset, strict=True)}
        return self._replace(box=part, corner=tuple(at + moved.get(dim, 0) for dim, at in enumerate(self.corner)))

    def shift(self, dim: int, by: int) -> "Piece":
        offset = tuple(at + by * (d == dim) for d, at in enumerate(self.box.offset))
        return self._replace(box=Box(offset, self.box.size))

    def arrange(self, order: Sequence[int | None]) -> "Piece":
        """With its dimensions in this order, and a new one for `None`."""

        def pick(items: Sequence[Any], new: Any) -> tuple[Any, ...]:
            return tuple(new if dim is None else items[dim] for dim in order)

        return self._replace(box=Box(pick(self.box.offset, 0), pick(self.box.size, 1)), dims=pick(self.dims, None))

    def read(self, into: torch.Tensor) -> Read:
        axes = [self.dims.index(dim) if dim in self.dims else None for dim in range(len(self.corner))]
        size = tuple(1 if axis is None else into.shape[axis] for axis in axes)
        strides = [1 if axis is None else into.stride(axis) for axis in axes]
        return Read(self.stored, Box(self.corner, size), into.as_strided(size, strides))


def _whole(stored: Stored) -> list[Piece]:
    return [Piece(boxes.whole(stored.shape), stored, (0,) * len(stored.shape), tuple(range(len(stored.shape))))]


class Derived:
    """A checkpoint's tensors, and those derived from them. One thread at a time uses it."""

    def __init__(self, source: Tensors) -> None:
        self._source = source
        self._recipes: dict[Stored, list[Piece] | Callable[[], torch.Tensor]] = {}
        # An export reads a tensor in several turns.
        self._last: tuple[Stored, torch.Tensor] | None = None

    def add(self, like: torch.Tensor, recipe: list[Piece] | Callable[[], torch.Tensor]) -> Stored:
        if isinstance(recipe, list) and recipe and recipe == _whole(recipe[0].stored):
            return recipe[0].stored
        # No stored tensor's name has this escape.
        stored = Stored(f"\\derived {len(self._recipes)}", like.dtype, tuple(like.shape))
        self._recipes[stored] = recipe
        return stored

    def check(self, stored: Stored) -> None:
        if stored not in self._recipes:
            self._source.check(stored)

    def read(self, reads: Sequence[Read]) -> None:
        self._source.read([plain for read in reads for plain in self._resolve(read)] if self._recipes else reads)

    def _resolve(self, read: Read) -> Iterable[Read]:
        if (recipe := self._recipes.get(read.stored)) is None:
            yield read
        elif isinstance(recipe, list):
            for piece in filter(None, (piece.cut(read.box) for piece in recipe)):
                yield from self._resolve(piece.read(read.into.detach()[piece.box.within(read.box)]))
        else:
            if not self._last or self._last[0] != read.stored:
                self._last = read.stored, recipe()
            read.into.detach().copy_(self._last[1][read.box.within(boxes.whole(read.stored.shape))])

    def load(self, stored: Stored) -> torch.Tensor:
        self.check(stored)
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read([Read(stored, boxes.whole(stored.shape), tensor)])
        return tensor


class Tracer(TorchFunctionMode):
    """Within `with`, it follows what is done to the tensors that `hollow` has made. For the thread that made it."""

    def __init__(self, derived: Derived) -> None:
        self._derived = derived
        # By id. Each tensor is held, so that its id is not given out again.
        self._traced: dict[int, tuple[torch.Tensor, list[Piece]]] = {}

    def hollow(self, stored: Stored) -> torch.Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        self._traced[id(tensor)] = tensor, _whole(stored)
        return tensor

    def stored(self, tensor: torch.Tensor) -> Stored:
        if id(tensor) not in self._traced:
            raise NotImplementedError("it makes a tensor that does not come from the stored ones")
        return self._derived.add(tensor, self._traced[id(tensor)][1])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        inputs = [item for _, item in tree.leaves([args, kwargs]) if id(item) in self._traced]
        if inputs and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs):
            raise NotImplementedError(f"it changes a tensor in place, with {name}")
        result = func(*args, **kwargs)
        outputs = [item for _, item in tree.leaves(result) if isinstance(item, torch.Tensor)]
        if inputs and outputs and id(outputs[0]) not in self._traced:
            found = self._rearranged(name, inputs, outputs, args, kwargs)
            for at, tensor in enumerate(outputs):
                pieces = found[at] if found else self._computed(func, [args, kwargs], at, tensor)
                self._traced[id(tensor)] = tensor, pieces
        return result

    def _rearranged(
        self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], args: Any, kwargs: Any
    ) -> list[list[Piece]] | None:
        """The pieces of each output, if the call only moves boxes about."""
        pieces, ndim = [self._traced[id(tensor)][1] for tensor in inputs], inputs[0].dim()
        order: list[int | None] = list(range(ndim))

        def dim(position: int, key: str = "dim", default: int | None = 0) -> Any:
            found = args[position] if len(args) > position else kwargs.get(key, default)
            return found % max(ndim, outputs[0].dim()) if type(found) is int else None

        if not ndim or any(tensor.dtype != outputs[0].dtype or tensor.dim() != ndim for tensor in inputs):
            return None
        if name in ("cat", "concat", "stack") and args and len(inputs) == len(args[0]):
            order[dim(1) : dim(1)] = [None] * (name == "stack")
            joined, at = [], 0
            for tensor, own in zip(inputs, pieces, strict=True):
                joined += [piece.arrange(order).shift(dim(1), at) for piece in own]
                at += 1 if name == "stack" else tensor.shape[dim(1)]
            return [joined]
        if name in ("chunk", "split"):
            parts, at = [], 0
            for tensor in outputs:
                shifted = (piece.shift(dim(2), -at).cut(boxes.whole(tuple(tensor.shape))) for piece in pieces[0])
                parts.append(list(filter(None, shifted)))
                at += tensor.shape[dim(2)]
            return parts
        if name == "transpose":
            one, other = dim(1, "dim0"), dim(2, "dim1")
            order[one], order[other] = other, one
        elif name == "squeeze" and dim(1, default=None) is not None:
            order = [d for d in order if d != dim(1) or outputs[0].dim() == ndim]
        elif name not in ("contiguous", "clone", "detach"):
            return None
        return [[piece.arrange(order) for piece in pieces[0]]]

    def _computed(self, func: Any, call: list[Any], at: int, like: torch.Tensor) -> list[Piece]:
        def handle(item: Any) -> Any:
            return self.stored(item) if isinstance(item, torch.Tensor) and item.is_meta else item

        return _whole(self._derived.add(like, partial(_compute, self._derived, func, tree.transform(call, handle), at)))


def _compute(derived: Derived, func: Any, call: list[Any], at: int) -> torch.Tensor:
    args, kwargs = tree.transform(call, lambda item: derived.load(item) if isinstance(item, Stored) else item)
    return [item for _, item in tree.leaves(func(*args, **kwargs)) if isinstance(item, torch.Tensor)][at]
