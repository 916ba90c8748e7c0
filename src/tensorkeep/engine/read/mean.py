"""The mean of several checkpoints as one more source, whose tensors are worked out as they are read."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from tensorkeep.engine.read import pieces
from tensorkeep.engine.read.source import Source
from tensorkeep.errors import MismatchError
from tensorkeep.format import boxes, dtypes, paths, tree
from tensorkeep.format.boxes import Box
from tensorkeep.format.composite import Composite
from tensorkeep.format.notes import Notes
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.state import quantized
from tensorkeep.state.kinds import bitsandbytes
from tensorkeep.state.selection import HOLE, Patterns, Selection
from tensorkeep.state.trees import all_values, warn_of_first_values

# The elements of a batch. Larger ones keep more requests to a remote store in flight.
_FEWEST, _MOST = 1 << 20, 1 << 24
_MOST_LINES = 200

# One tensor's handle in each checkpoint.
_Versions = tuple[Stored, ...]


class Mean:
    """The last source's values, with the mean of all sources for each floating tensor. Any thread may read.

    Making one raises if the sources do not fit each other, and warns of what is not averaged.
    """

    ranks = 1
    per_rank: Sequence[str] = ()

    def __init__(self, sources: Sequence[Source], only: Patterns) -> None:
        self._sources, self.location = sources, sources[-1].location
        self._lock, self._buffer, self._sums = threading.Lock(), pieces.Buffer(), pieces.Buffer()
        selection, whole = Selection(only), [all_values(source) for source in sources]
        chosen = [selection.apply(stored)[0] for stored in whole]
        selection.check_used(self.location, " tk.open(path).keys() lists its paths.")
        self._tensors = [{k: leaf for k, leaf in tree.leaves(stored) if _is_tensor(leaf)} for stored in chosen]
        self._check()
        # A tensor may have differed between the ranks in an earlier checkpoint only.
        warn_of_first_values(chosen[-1], sources[-1].per_rank, *chosen[:-1])
        largest = max(
            (math.prod(p.shape) for leaf in self._tensors[-1].values() for p in tree.handles(leaf)), default=0
        )
        # A batch takes 12 bytes for each float32, so this stays well below one more tensor.
        self._limit = min(max(largest // 8, _FEWEST), _MOST)
        # From the whole tree, since `only` may have left out a tensor's scales.
        self._quantized = quantized.places(whole[-1])
        self._handles: dict[_Versions, Stored] = {}
        self._unaveraged: list[str] = []
        self._tree: Tree = self._plan(chosen[-1], ())
        self._versions = {handle: versions for versions, handle in self._handles.items()}
        if self._unaveraged:
            log.warn(
                f"These differ between the checkpoints but are quantized, sparse or of a tensor subclass, so they "
                f"are not averaged, and come from {self.location}: {log.some(self._unaveraged)}. "
                "To average them, save them as dense floats."
            )

    def _check(self) -> None:
        lines = [*self._other_forms(), *self._other_bases()]
        if lines:
            more = [f"and {len(lines) - _MOST_LINES} more"] * (len(lines) > _MOST_LINES)
            raise MismatchError(
                f"These checkpoints cannot be averaged ({len(lines)} problem{'s' * (len(lines) > 1)}):"
                + "".join(f"\n  {line}" for line in lines[:_MOST_LINES] + more)
                + '\nPass only= or --only with the paths that fit, such as "model", or leave a checkpoint out.'
            )

    def _other_forms(self) -> Iterator[str]:
        for keys in dict.fromkeys(keys for tensors in reversed(self._tensors) for keys in tensors):
            holders: dict[str, list[str]] = {}
            for source, tensors in zip(self._sources, self._tensors, strict=True):
                holders.setdefault(_form(tensors.get(keys), keys), []).append(source.location)
            if len(holders) > 1:
                forms = "; ".join(f"{form} in {log.some(where, 2)}" for form, where in holders.items())
                yield f"{paths.join(keys)}   {forms}"

    def _other_bases(self) -> Iterator[str]:
        """What a `Trainable` leaves out must be the same, as it must for a restore."""
        present = {paths.join(keys[:-1]) for keys in self._tensors[-1]}
        frozen = [
            {
                (path, name, at, sample.dtype, sample.shape, sample.box): sample.data
                for path, note in source.notes(0).items()
                for name, samples in (note.frozen or {}).items()
                for at, sample in enumerate(samples)
                if path in present
            }
            for source in self._sources
        ]
        for source, samples in zip(self._sources, frozen, strict=True):
            for path in dict.fromkeys(key[0] for key, data in samples.items() if frozen[-1].get(key, data) != data):
                yield f"{path}   has other frozen weights in {source.location} than in {self.location}"

    def _plan(self, node: Any, keys: Keys) -> Any:
        if (items := tree.children(node)) is not None:
            return tree.like(node, [(key, self._plan(item, (*keys, key))) for key, item in items])
        if not _is_tensor(node):
            return None if node is HOLE else node
        versions = tuple(tensors[keys] for tensors in self._tensors)
        if isinstance(node, Composite) or keys in self._quantized:
            if not all(self._is_same(at, leaf, node) for at, leaf in enumerate(versions[:-1])):
                self._unaveraged.append(paths.join(keys))
        elif pieces.is_float(node.dtype):
            # Paths are tied in the mean if they are in every checkpoint. No stored name has a lone backslash.
            return self._handles.setdefault(versions, replace(node, name=f"{node.name}\\mean{len(self._handles)}"))
        return node

    def _is_same(self, at: int, leaf: Any, last: Any) -> bool:
        """Whether the source at position `at` has the bits that the last one has."""
        if isinstance(leaf, Composite) and (repr(leaf.about), list(leaf.parts)) != (repr(last.about), list(last.parts)):
            return False
        source, final = self._sources[at], self._sources[-1]
        for theirs, ours in zip(tree.handles(leaf), tree.handles(last), strict=True):
            if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
                return False
            if pieces.fingerprint(source, theirs) == pieces.fingerprint(final, ours):
                continue
            for batch in pieces.batches([(theirs, boxes.whole(ours.shape))], self._limit):
                pairs = self._buffer.read(source, batch), self._sums.read(final, [(ours, box) for _, box in batch])
                if not all(a.view(torch.uint8).equal(b.view(torch.uint8)) for a, b in zip(*pairs, strict=True)):
                    return False
        return True

    def tree(self, rank: int | None = None) -> Tree:
        return self._tree

    def generators(self, rank: int) -> dict[str, Any] | None:
        return None

    def given(self, rank: int) -> Tree:
        return {}

    def notes(self, rank: int) -> Notes:
        return self._sources[-1].notes(0)

    def check(self, stored: Stored) -> None:
        self._sources[-1].check(self._versions.get(stored, (stored,))[-1])

    def read(self, reads: Sequence[Read]) -> None:
        with self._lock:
            if kept := [read for read in reads if read.stored not in self._versions]:
                self._sources[-1].read(kept)
            averaged = ((read, read.box) for read in reads if read.stored in self._versions)
            for batch in pieces.batches(averaged, self._limit):
                self._average(batch)

    def _average(self, batch: list[tuple[Read, Box]]) -> None:
        wide = [torch.complex128 if read.stored.dtype.is_complex else torch.float64 for read, _ in batch]
        sums = self._sums.take([(dtype, box.volume) for dtype, (_, box) in zip(wide, batch, strict=True)])
        for at, source in enumerate(self._sources):
            flats = self._buffer.read(source, [(self._versions[read.stored][at], box) for read, box in batch])
            for total, flat in zip(sums, flats, strict=True):
                slices = (pieces.reals(tensor).split(pieces.SLICE) for tensor in (total, flat))
                for part, values in zip(*slices, strict=True):
                    _include(part, values, at, len(self._sources))
        for (read, box), total in zip(batch, sums, strict=True):
            read.into.detach()[box.within(read.box)].copy_(total.view(box.size))


def _include(total: torch.Tensor, values: torch.Tensor, at: int, count: int) -> None:
    """Take in the values at position `at` of `count`. After the last, `total` is the mean.

    A value that is the same in all comes out as it went in, an infinite one too.
    """
    if not at:
        total.copy_(values)
    elif values.dtype == torch.float64:
        # Nothing is wider, so a sum would be rounded, and could overflow. This keeps the mean so far instead.
        total.copy_(torch.where(values == total, total, total * (at / (at + 1)) + values / (at + 1)))
    else:
        total.add_(values.to(torch.float64))
        if at == count - 1:
            total.div_(count)


def _is_tensor(leaf: Any) -> bool:
    """NumPy arrays and generators count as plain values."""
    return bool(tree.handles(leaf)) and not (isinstance(leaf, Composite) and leaf.kind == "array")


def _form(leaf: Stored | Composite | None, keys: Keys) -> str:
    if leaf is None:
        return "no tensor"
    if isinstance(leaf, Composite):
        return f"{leaf.about.get('type', leaf.kind)} {list(leaf.about['shape'])}"
    return "text" if bitsandbytes.is_packed(paths.text(keys[-1])) else f"{dtypes.NAMES[leaf.dtype]} {list(leaf.shape)}"
