"""Weights in 8-bit floats mean nothing without the scales beside them, which a plain model has no place for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorkeep.format import paths, tree
from tensorkeep.format.tree import Stored

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


def note_unscaled(matching: Matching) -> None:
    """Report the 8-bit floats that would be restored while their scales are not."""
    report = matching.report
    scales = {_owner(path): path for path in (*report.skipped, *report.unexpected) if _is_scale(path)}
    if not scales:
        return
    unexpected, read = set(report.unexpected), {read.stored for read in matching.allocator.reads}
    for keys, leaf in tree.leaves(matching.stored):
        if isinstance(leaf, Stored) and leaf.dtype.is_floating_point and leaf.dtype.itemsize == 1 and leaf in read:
            path = paths.join(keys)
            if _is_scale(path) or not (scale := scales.get(_owner(path))):
                continue
            remedy = "restore into layers that are quantised alike, or multiply the two and save the result"
            if matching.strict and scale in unexpected:
                report.problems[path] = f"stored as {leaf.dtype}, which is wrong without {scale}; {remedy}"
            else:
                report.inexact[path] = f"8-bit floats were restored without their scales, and so are wrong; {remedy}"


def _owner(path: str) -> str:
    return path[: max(path.rfind("."), path.rfind("/")) + 1]


def _is_scale(path: str) -> bool:
    """Those of a layer's input or cache leave its weights as they are."""
    name = path.removeprefix(_owner(path))
    return "scale" in name and not name.startswith(("input", "act", "k_", "v_", "kv_", "output"))
