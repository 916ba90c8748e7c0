"""Restoring a tensor subclass: its inner tensors are filled like any others, once all else about it agrees.

A number in its context may be a scale, so it is restored. Any other difference in the context is a mismatch.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from tensorkeep.compat import sharding
from tensorkeep.format import paths, subclass
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.state import inner
from tensorkeep.state.allocate import with_huge_pages

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


def is_stored(stored: Any) -> TypeGuard[Composite]:
    return isinstance(stored, Composite) and stored.kind == "subclass"


def restore(live: torch.Tensor, stored: Any, keys: Keys, matching: Matching) -> None:
    wanted = inner.take_apart(live, paths.join(keys))
    if not _fits(wanted, stored, keys, matching):
        return
    is_same = subclass.form(wanted.about) == subclass.form(stored.about) and wanted.parts.keys() == stored.parts.keys()
    if id(live) in matching.materialised:
        _fill(inner.take_apart(matching.materialised[id(live)], paths.join(keys)), stored, keys, matching)
    elif is_same and not live.is_meta:
        # Tensors that are tied to it must not give it another context.
        matching.materialised[id(live)] = live
        _fill(wanted, stored, keys, matching)
    else:
        kept = {} if live.is_meta else subclass.flatten(sharding.local(live), paths.join(keys))[1]
        device = matching.place(live) if live.is_meta else live.device
        if (made := create(stored, live, device, keys, matching, kept)) is not None:
            matching.materialised[id(live)] = made
            matching.early.append(partial(sharding.swap if live.is_meta else sharding.adopt, live, made))


def create(
    stored: Composite,
    like: torch.Tensor,
    device: torch.device,
    keys: Keys,
    matching: Matching,
    kept: subclass.Parts | None = None,
) -> torch.Tensor | None:
    """A new tensor that the reads will fill, sharded as `like` is. It has the `kept` parts, and new ones besides."""
    path, parts = paths.join(keys), {}
    is_sharded = sharding.is_dtensor(like)
    if is_sharded and stored.about["shape"] != like.shape:
        matching.refuse(keys, stored, str(list(like.shape)))
        return None
    for name, part in stored.parts.items():
        matching.allocator.check(part)
        shape = inner.local_shape(name, part.shape, like, path)
        if kept and name in kept:
            parts[name] = kept[name]
        elif shape == part.shape:
            parts[name] = matching.allocator.empty(part, device)
        else:
            parts[name] = with_huge_pages(torch.empty(shape, dtype=part.dtype, device=device))
    part = sharding.local(like)
    try:
        made = subclass.unflatten(stored.about, parts, tuple(part.shape) if is_sharded else stored.about["shape"], part)
    except ValueError as error:
        matching.report.problems[path] = f"stored a {stored.about['type']} that cannot be made here: {error}"
        return None
    made = sharding.as_shard_of(like, made) if is_sharded else made
    if _fits(wanted := inner.take_apart(made, path), stored, keys, matching):
        _fill(wanted, stored, keys, matching)
    return made


def _fits(wanted: Composite, stored: Any, keys: Keys, matching: Matching) -> bool:
    ours = wanted.about
    if not is_stored(stored) or any(ours[key] != stored.about[key] for key in ("type", "shape")):
        matching.refuse(keys, stored, f"{ours['type']} {list(ours['shape'])}")
        return False
    theirs, problem = stored.about, None
    is_moved = ours["mesh"] != theirs["mesh"] or (ours["mesh"] and matching.resized)
    of_one_rank = [name for name, part in stored.parts.items() if theirs["mesh"] and part.rank is not None]
    if ours["dtype"] != theirs["dtype"]:
        problem = f"stored {theirs['dtype']}, wanted {ours['dtype']}"
    elif is_moved and (bound := [*theirs["bound"], *ours["bound"], *of_one_rank]):
        problem = f"was sharded otherwise, and the {bound[0]} of a {ours['type']} cannot be resharded so"
    elif subclass.form(ours, bool(is_moved)) != subclass.form(theirs, bool(is_moved)):
        problem = f"stored a {ours['type']} with other settings"
    if problem:
        matching.report.problems[paths.join(keys)] = problem
    return not problem


def _fill(wanted: Composite, stored: Composite, keys: Keys, matching: Matching) -> None:
    path, problems = paths.join(keys), matching.report.problems
    if subclass.form(wanted.about) != subclass.form(stored.about) or wanted.parts.keys() != stored.parts.keys():
        problems[path] = "is tied to a tensor that is stored with other values"
        return
    for name, part in wanted.parts.items():
        theirs = stored.parts[name]
        if (theirs.shape, theirs.dtype) != (part.shape, part.dtype):
            was, now = (f"{side.dtype} {list(side.shape)}" for side in (theirs, part))
            problems[path] = f"stored its {name} as {was}, wanted {now}"
        else:
            matching.restore(part, theirs, (*keys, name))
