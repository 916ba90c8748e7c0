"""A stored tree in words and sizes, for `show` and `diff`. It needs torch, so they import it late."""

import reprlib
from collections.abc import Iterator
from typing import Any

from tensorkeep.format import composite, dtypes, paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.typed import Typed
from tensorkeep.runtime import log
from tensorkeep.state.selection import HOLE

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 60


def selected(node: Any) -> dict[Keys, Any]:
    """The leaves that a `Selection` has left in `node`."""
    return {keys: leaf for keys, leaf in tree.leaves(node) if keys and leaf is not HOLE}


def size(node: Any) -> int:
    """Tied tensors count once."""
    return sum(part.size for part in {part for _, leaf in tree.leaves(node) for part in tree.handles(leaf)})


def describe(leaf: Any) -> dict[str, Any]:
    """A stored leaf as plain data."""
    if isinstance(leaf, tree.Stored):
        dtype, shape = dtypes.NAMES[leaf.dtype], leaf.shape
    elif not isinstance(leaf, composite.Composite):
        # Python refuses to write a very large int in decimal.
        is_huge = type(leaf) is int and leaf.bit_length() > 4096
        return {"value": hex(leaf)[:60] + "..." if is_huge else _short.repr(leaf)}
    elif not leaf.parts:
        return {"value": f"<{leaf.kind}>"}
    else:
        is_array = leaf.kind == "array"
        inner = leaf.parts.get("values") or next(iter(leaf.parts.values()))
        element = dtypes.from_numpy(leaf.about["dtype"]) if is_array else dtypes.NAMES[inner.dtype]
        dtype, shape = f"{leaf.about.get('type', leaf.kind)} {element}", leaf.about["shape"]
    codec = next(({"codec": part.codec} for part in tree.handles(leaf) if part.codec), {})
    return {"dtype": dtype, "shape": list(shape), "size": size(leaf), **codec}


def rows(node: Any, indent: str = "") -> Iterator[list[object]]:
    """The tree below `node` as a drawing, with a size and a description beside each name."""
    items = [(key, item) for key, item in tree.children(node) or () if item is not HOLE]
    for position, (key, item) in enumerate(items, 1):
        branch, below = ("└─ ", "   ") if position == len(items) else ("├─ ", "│  ")
        name = indent + branch + paths.escape(key)
        if tree.children(item) is not None and item:
            kind = item.name if type(item) is Typed else ""
            yield [name, log.size_text(total) if (total := size(item)) else "", kind]
            yield from rows(item, indent + below)
        elif "size" in (leaf := describe(item)):
            lossy = f"  lossy: {leaf['codec']}" if "codec" in leaf else ""
            yield [name, log.size_text(leaf["size"]), f"{leaf['dtype']} {leaf['shape']}{lossy}"]
        else:
            yield [name, "", leaf["value"]]
