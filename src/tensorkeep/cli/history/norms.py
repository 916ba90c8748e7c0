"""The norms of one checkpoint after another. It needs torch."""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tensorkeep.cli.history.timeline import Reading
from tensorkeep.cli.stats import Meter, Stats
from tensorkeep.engine.read import pieces
from tensorkeep.engine.read.source import Source
from tensorkeep.format import paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.state.selection import Patterns, Selection
from tensorkeep.state.trees import all_values

# For optimizers whose state has a form of its own.
_OF_OPTIMIZER = re.compile(r"(^|/)optim|exp_avg")


class Norms:
    """It remembers the checkpoint before, so that a tensor with the same checksums is not read again."""

    def __init__(self, only: Patterns) -> None:
        self.selection, self._meter = Selection(only), Meter(norms_only=True)
        self._known: dict[Hashable, Stats] = {}

    def of(self, reader: CheckpointReader, advance: Callable[[int], None]) -> dict[str, Reading]:
        """By path, for each floating tensor. `advance` is told of the checkpoint's size in all."""
        source = reader.open()
        whole = all_values(source)
        optimizers, versions = set(_optimizers(whole, ())), self._versions(source, whole)
        prints = {stored: pieces.fingerprint(source, stored) for found in versions.values() for stored in found}
        unread = [stored for stored, key in prints.items() if key not in self._known]
        share = reader.manifest.size / (sum(stored.size for stored in unread) or 1)
        measured = self._meter.measure(source, unread, lambda size: advance(round(size * share)))
        advance(0 if unread else reader.manifest.size)
        self._known = {key: measured.get(stored) or self._known[key] for stored, key in prints.items()}
        readings = {}
        for keys, found in versions.items():
            stats, path = sum((self._known[prints[stored]] for stored in found), Stats()), paths.join(keys)
            is_optimizers = paths.is_within(keys, optimizers) or bool(_OF_OPTIMIZER.search(path))
            # An optimizer's count of steps is a float, and always moves.
            if not (is_optimizers and keys[-1] == "step"):
                is_weight = found[0].requires_grad is not None
                readings[path] = Reading(stats.norm, stats.nan, stats.inf, found[0].shape, is_weight, is_optimizers)
        return readings

    def _versions(self, source: Source, whole: Any) -> dict[Keys, list[Stored]]:
        """Tied tensors count under their first path. One that differed between ranks has a version from each."""
        first: dict[str, Keys] = {}
        found = {
            keys: [stored]
            for keys, stored in _floats(self.selection.apply(whole)[0])
            if first.setdefault(stored.name, keys) == keys
        }
        if any(stored.rank is not None for stored, *_ in found.values()):
            for rank in range(source.ranks):
                for keys, stored in _floats(source.tree(rank)):
                    if keys in found and stored.rank not in (None, found[keys][0].rank):
                        found[keys].append(stored)
        return found


def _floats(node: Any) -> Iterator[tuple[Keys, Stored]]:
    """Of a sparse or quantized tensor, the parts that are floats."""
    for keys, leaf in tree.leaves(node):
        parts = {(*keys, k): part for k, part in leaf.parts.items()} if isinstance(leaf, Composite) else {keys: leaf}
        for place, part in parts.items():
            if isinstance(part, Stored) and pieces.is_float(part.dtype) and part.size:
                yield place, part


def _optimizers(node: Any, keys: Keys) -> Iterator[Keys]:
    if tree.is_optimizer(node):
        yield keys
        return
    for key, item in tree.children(node) or ():
        yield from _optimizers(item, (*keys, key))
