"""A stored tree in words and sizes, for `show` and `diff`. It needs torch, so they import it late."""

import reprlib
from typing import Any

from tensorkeep.cli.stats import Stats
from tensorkeep.format import composite, dtypes, tree
from tensorkeep.format.paths import Keys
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


def figures(leaf: Any, measured: dict[tree.Stored, Stats]) -> dict[str, Any]:
    """What `--stats` adds to `describe`. Of a sparse or quantized tensor, only the counts mean anything."""
    if not (parts := [measured[part] for part in tree.handles(leaf) if part in measured]):
        return {}
    stats = sum(parts, Stats())
    return {
        "stats": {**(stats if isinstance(leaf, tree.Stored) else Stats()).figures(), "nan": stats.nan, "inf": stats.inf}
    }
