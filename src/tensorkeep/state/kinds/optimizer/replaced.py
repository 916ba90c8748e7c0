"""Which stored settings replace those that the script has just given, and are not merely what training made of them.

A checkpoint of `tk.save` or of the first release has no record of what the script gave. Then the stored `defaults`,
`initial_lr` and a number's count of digits must tell, which can miss an edit or take a rate set by hand for one.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import given, wrappers
from tensorkeep.state.given import UNKNOWN

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching

SET_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
# A script that has not asked for one of these has no opinion on it.
_KERNELS = {"foreach", "fused", "capturable", "differentiable"}
# In an optimizer that is not torch's, any other may be a running value.
_USUAL = {"lr", "weight_decay", "betas", "eps", "momentum"}


def stored_given(keys: Keys, matching: Matching, leaf: str = "param_groups") -> Tree:
    """What the script that saved had given the entry at `keys`. `leaf` is a key of it, to follow a `rename` by."""
    path = paths.join((*keys, leaf))
    return _dict(matching.given.get(matching.selection.renaming.origins.get(path, path).removesuffix(f"/{leaf}")))


def change(mine: Any, stored: Any) -> str:
    theirs = "the stored one" if stored is UNKNOWN else paths.text(stored, repr)
    return f"is now {theirs:.60}, not {mine!r:.60}"


def note_replaced(optimizer: Optimizer, taken: list[tuple[int, int, Tree]], keys: Keys, matching: Matching) -> None:
    """`taken` has the positions of a live group and of its stored one, and the settings that it gets."""
    given.remember([optimizer])
    now, then = given.of_optimizer(optimizer), stored_given(keys, matching)
    defaults, old_defaults = now["defaults"], _dict(then.get("defaults"))
    found: dict[str, dict[int, str]] = defaultdict(dict)
    guessed: dict[str, dict[int, str]] = defaultdict(dict)
    set_by_hand = set()
    for position, source, values in taken:
        live, first, old = optimizer.param_groups[position], _group(now, position), _group(then, source)
        for key, value in values.items():
            stored, current = given.plain(value), given.plain(live.get(key, UNKNOWN))
            default, old_default = defaults.get(key, UNKNOWN), old_defaults.get(key, UNKNOWN)
            # Of an optimizer that was first seen in training, only what nothing has moved counts as given.
            mine = first.get(key, current if key in SET_BY_SCHEDULERS or current == default else UNKNOWN)
            was = old.get(key, UNKNOWN)
            if mine is UNKNOWN or stored in (mine, current) or (key in _KERNELS and not mine):
                continue
            if _is_scheduled(key, mine, stored, live, values):
                continue
            if mine == default == old_default:
                set_by_hand.add(key)
            elif was is not UNKNOWN:
                if was != mine and not isinstance(mine, str):
                    found[key][source] = change(mine, stored)
            elif (old_default not in (UNKNOWN, default) and (mine == default or stored == old_default)) or (
                key in SET_BY_SCHEDULERS and stored is not UNKNOWN
            ):
                found[key][source] = change(mine, stored)
            elif _is_typed_in(stored) and (key in _USUAL or (key in defaults and wrappers.is_torchs(optimizer))):
                guessed[key][source] = change(mine, stored)
    if guessed and not _has_chosen(keys, matching):
        has_scheduler = id(wrappers.bare(optimizer)) in matching.survey.schedulers
        for key in guessed:
            if key not in set_by_hand and not (key == "lr" and has_scheduler):
                found[key] |= guessed[key]
    sources = {source for _, source, _ in taken}
    for key, changes in found.items():
        for place, what in ({"*": next(iter(changes.values()))} if len(changes) == len(sources) else changes).items():
            matching.report.replaced[paths.join((*keys, "param_groups", place, key))] = what


def _dict(node: Any) -> Tree:
    return node if isinstance(node, dict) else {}


def _group(record: Tree, position: int) -> Tree:
    """All that a group was given, or nothing if that is not known."""
    groups = record.get("groups")
    is_known = isinstance(groups, list) and position < len(groups)
    return _dict(record.get("defaults")) | _dict(record["groups"][position]) if is_known else {}


def _is_scheduled(key: str, mine: Any, stored: Any, live: Tree, values: Tree) -> bool:
    """Whether a scheduler moves this setting, and keeps what it was given under other keys."""
    is_cycled = "max_momentum" in values or "max_momentum" in live
    if key == "lr":
        # A cycle takes no notice of the rate that its optimizer was given.
        return is_cycled or "max_lr" in values or "initial_lr" in live or given.plain(values.get("initial_lr")) == mine
    if is_cycled and key == "betas" and isinstance(mine, list) and isinstance(stored, list):
        return mine[1:] == stored[1:]
    return is_cycled and key == "momentum"


def _is_typed_in(value: Any) -> bool:
    """All that is left to go by: people write few digits, and a formula gives many."""
    if isinstance(value, list):
        return all(map(_is_typed_in, value))
    return float(f"{value:.3g}") == value if isinstance(value, float) else value is not UNKNOWN


def _has_chosen(keys: Keys, matching: Matching) -> bool:
    """A caller who leaves out a part of this optimizer has looked at what it takes, and is spared guesses."""
    below = paths.join(keys) + "/"
    return any(path.startswith(below) for path in matching.selection.dropped)
