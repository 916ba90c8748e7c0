"""The drawing of a stored tree that `show` prints. It needs torch."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from tensorkeep.cli import folding, leaves
from tensorkeep.cli.stats import FIGURES, Stats
from tensorkeep.engine.read.pieces import is_float
from tensorkeep.foreign.on_demand import handles
from tensorkeep.format import paths, tree
from tensorkeep.format.tree import Stored
from tensorkeep.format.typed import Typed
from tensorkeep.runtime import log
from tensorkeep.state.selection import HOLE


@dataclass(frozen=True)
class Outline:
    """`depth` is how many keys of a path are drawn. With `stats`, the rows have a column for each figure."""

    folds: bool
    depth: int | None
    stats: dict[Stored, Stats] | None

    def titles(self, node: Any) -> list[str]:
        return [".", log.size_text(leaves.size(node)), "", *([] if self.stats is None else [*FIGURES, ""])]

    def rows(self, alike: list[Any], indent: str = "", level: int = 1) -> Iterator[list[str]]:
        """What is below some nodes of one form, drawn once. A row's size and figures are of all that it stands for."""
        columns = zip(*map(_items, alike), strict=True)
        named = [(paths.escape(column[0][0]), [item for _, item in column]) for column in columns]
        if self.folds:
            folded = folding.fold((name, self._form(items[0]), items) for name, items in named)
            named = [(name, [item for items in members for item in items]) for name, members in folded]
        for position, (name, items) in enumerate(named, 1):
            branch, below = ("└─ ", "   ") if position == len(named) else ("├─ ", "│  ")
            is_open = bool(_items(items[0])) and level != self.depth
            total = sum(part.size for part in {part for item in items for part in handles(item)})
            size = log.size_text(total) if total or tree.handles(items[0]) else ""
            about = _text(items[0]) if is_open or not _items(items[0]) else _summary(items[0])
            times = f"{len(items)} x " if len(items) > 1 and about and size else ""
            yield [indent + branch + name, size, times + about, *self._figures([] if is_open else items)]
            if is_open:
                yield from self.rows(items, indent + below, level + 1)

    def _form(self, node: Any) -> Hashable:
        """Equal for nodes that are drawn alike. A layer with NaN or infinity does not hide among those without."""
        if items := _items(node):
            return _text(node), *((paths.escape(key), self._form(item)) for key, item in items)
        if parts := tree.handles(node):
            return _text(node), any(self.stats[part].faults() for part in parts if self.stats and part in self.stats)
        # The text of a long value is cut, and so does not tell.
        return object() if "..." in (text := _text(node)) else text

    def _figures(self, items: list[Any]) -> list[str]:
        if self.stats is None:
            return []
        parts = dict.fromkeys(part for item in items for part in handles(item) if part in self.stats)
        # Beside floats, counters would swamp the figures. Those of a sparse or quantized tensor's parts would mislead.
        dense = {leaf for item in items for _, leaf in tree.leaves(item) if isinstance(leaf, Stored)}
        counted = [part for part in parts if part in dense and (is_float(part.dtype) or isinstance(items[0], Stored))]
        figures = sum((self.stats[part] for part in counted), Stats()).figures().values()
        faults = sum((self.stats[part] for part in parts), Stats()).faults()
        return [*("" if figure is None else f"{figure:.4g}" for figure in figures), faults]


def _items(node: Any) -> list[tuple[Hashable, Any]]:
    return [(key, item) for key, item in tree.children(node) or () if item is not HOLE]


def _text(node: Any) -> str:
    if _items(node):
        return node.name if type(node) is Typed else ""
    if "size" not in (leaf := leaves.describe(node)):
        return str(leaf["value"])
    return f"{leaf['dtype']} {leaf['shape']}" + (f"  lossy: {leaf['codec']}" if "codec" in leaf else "")


def _summary(node: Any) -> str:
    found = [bool(tree.handles(leaf)) for leaf in leaves.selected(node).values()]
    counts = {"tensor": sum(found), "value": len(found) - sum(found)}
    text = ", ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    return f"{_text(node)} ({text})".lstrip()
