"""Two checkpoints, leaf by leaf, with only a few tensors in memory at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import torch

from tensorkeep.cli import leaves
from tensorkeep.devices import memory
from tensorkeep.engine.read import restore
from tensorkeep.engine.read.source import Source
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.state.allocate import CPU
from tensorkeep.state.selection import Patterns, Selection
from tensorkeep.state.visits import form

_BATCH = 1 << 26
_SLICE = 1 << 20


class Change(msgspec.Struct, omit_defaults=True):
    path: str
    change: str
    old: str | None = None
    new: str | None = None
    # For tensors of one shape: the share of elements that differ, the largest difference, and the norm
    # of the difference over that of the old tensor.
    fraction: float | None = None
    max_abs: float | None = None
    relative: float | None = None

    def how(self) -> str:
        parts = [" -> ".join(dict.fromkeys(text for text in (self.old, self.new) if text))]
        if self.fraction is not None:
            parts.append(f"{self.fraction:.1%} of elements, max abs {self.max_abs:.3g}, relative {self.relative:.3g}")
        return "  ".join(parts)


def _text(leaf: Any) -> str:
    about = leaves.describe(leaf)
    return about.get("value") or f"{about['dtype']} {about['shape']}"


def _of_all_ranks(source: Source, selection: Selection) -> dict[Keys, Any]:
    """The selected leaves. Where a rank has another value than the first one, that is a leaf such as `w (rank 1)`."""
    merged = source.tree()
    found = leaves.selected(selection.apply(merged)[0])
    handles = (part for _, leaf in tree.leaves(merged) for part in tree.handles(leaf))
    for rank in range(1, source.ranks) if source.per_rank or any(part.rank is not None for part in handles) else ():
        for keys, leaf in leaves.selected(selection.apply(source.tree(rank))[0]).items():
            first = found.setdefault(keys, leaf)
            if tree.handles(leaf) != tree.handles(first) or (type(leaf) is not Stored and form(leaf) != form(first)):
                found[(*keys[:-1], f"{paths.text(keys[-1])} (rank {rank})")] = leaf
    return found


class Comparison:
    def __init__(self, old: Source, new: Source, only: Patterns) -> None:
        self._sources, selection = (old, new), Selection(only)
        self._old, self._new = (_of_all_ranks(source, selection) for source in self._sources)
        selection.check_used("both checkpoints")
        self.places = list(self._old | self._new)
        self.size = sum(leaves.size(leaf) for keys, leaf in self._old.items() if keys in self._new)

    def changes(self, advance: Callable[[int], None]) -> Iterator[Change]:
        batch: list[Keys] = []
        size = 0
        for keys in self.places:
            if keys not in self._new:
                yield Change(paths.join(keys), "removed", old=_text(self._old[keys]))
            elif keys not in self._old:
                yield Change(paths.join(keys), "added", new=_text(self._new[keys]))
            else:
                batch.append(keys)
                size += leaves.size(self._old[keys])
            if batch and (size >= _BATCH or keys is self.places[-1]):
                yield from self._compare(batch)
                advance(size)
                batch, size = [], 0

    def _compare(self, batch: list[Keys]) -> Iterator[Change]:
        olds, news = (
            restore.load(source, [tree.handles(side[keys]) for keys in batch], CPU)
            for source, side in zip(self._sources, (self._old, self._new), strict=True)
        )
        for keys, old_parts, new_parts in zip(batch, olds, news, strict=True):
            old, new = self._old[keys], self._new[keys]
            if form(old) == form(new) and all(map(torch.equal, map(_bytes, old_parts), map(_bytes, new_parts))):
                continue
            change = Change(paths.join(keys), "changed", _text(old), _text(new))
            if isinstance(old, Stored) and isinstance(new, Stored) and old.shape == new.shape and old.size:
                # Torch has no arithmetic for some dtypes.
                with suppress(RuntimeError):
                    change.fraction, change.max_abs, change.relative = _measure(old_parts[0], new_parts[0])
            yield change


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return memory.flat(tensor).view(torch.uint8)


def _measure(old: torch.Tensor, new: torch.Tensor) -> tuple[float, float, float]:
    wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
    count, largest, moved, norm = 0, torch.zeros((), dtype=torch.float64), 0.0, 0.0
    for before, after in zip(old.reshape(-1).split(_SLICE), new.reshape(-1).split(_SLICE), strict=True):
        a, b = before.to(wide), after.to(wide)
        differs = (before != after if before.dtype == after.dtype else a != b) & ~(a.isnan() & b.isnan())
        gap = torch.where(differs, (a - b).abs(), 0)
        count, largest = count + int(differs.sum()), torch.maximum(largest, gap.max())
        moved, norm = moved + float(gap.square().sum()), norm + float(a.abs().nan_to_num(0, 0).square().sum())
    return (
        count / old.numel(),
        float(largest),
        math.sqrt(moved / norm) if norm else math.inf if moved else 0.0,
    )
