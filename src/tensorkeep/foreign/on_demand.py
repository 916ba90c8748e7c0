"""A source's tensors as rows of bytes that are read when they are asked for."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from tensorkeep.engine.read.source import Source
from tensorkeep.format import boxes, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.tree import OnDemand, Read, Stored, Tree


class _Parameter(OnDemand, torch.nn.Parameter):
    """It is stored with its `requires_grad`, by which an export and a `Trainable` know what was trained."""


def reads(stored: Stored, dtype: torch.dtype, start: int, into: memoryview) -> Iterator[Read]:
    """What fills `into` with the bytes that `stored` has as `dtype`, from byte `start` on."""
    flat, first, at = torch.frombuffer(into, dtype=dtype), start // dtype.itemsize, 0
    for box in boxes.whole(stored.shape).runs(first, first + len(flat)):
        yield Read(stored, box, flat[at : at + box.volume].view(box.size))
        at += box.volume


def handles(node: Any) -> list[Stored]:
    """The tensors in a tree, tied ones once."""
    return list(dict.fromkeys(part for _, leaf in tree.leaves(node) for part in tree.handles(leaf)))


def state(source: Source, advance: Callable[[int], None]) -> Tree:
    """The source's values in a form that can be saved, with none of its tensors in memory."""

    def fetch(stored: Stored, start: int, into: memoryview) -> None:
        if into:
            source.read(list(reads(stored, stored.dtype, start, into)))
            advance(len(into))

    @cache
    def tensor(stored: Stored) -> OnDemand:
        kind = OnDemand if stored.requires_grad is None else _Parameter
        made = torch.empty(stored.shape, dtype=stored.dtype, device="meta").as_subclass(kind)
        made.requires_grad_(bool(stored.requires_grad) and (made.is_floating_point() or made.is_complex()))
        made.fetch = partial(fetch, stored)
        return made

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Composite):
            return Composite(leaf.kind, leaf.about, {key: tensor(part) for key, part in leaf.parts.items()})
        return tensor(leaf) if isinstance(leaf, Stored) else leaf

    converted: Tree = tree.transform(source.tree(), convert)
    return converted
