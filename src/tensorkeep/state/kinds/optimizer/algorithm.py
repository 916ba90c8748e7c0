"""Whether the stored optimizer is of the live one's algorithm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.optim import Optimizer

from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import fence, given, wrappers
from tensorkeep.state.kinds.optimizer.replaced import SET_BY_SCHEDULERS, stored_given

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching

# For torch's optimizers: a moment without which a parameter that has state cannot be stepped.
NEEDED = dict.fromkeys(["Adam", "AdamW", "RAdam", "SparseAdam"], "exp_avg_sq") | {
    "ASGD": "ax",
    "Adadelta": "acc_delta",
    "Adagrad": "sum",
    "Adamax": "exp_inf",
    "NAdam": "mu_product",
    "RMSprop": "square_avg",
    "Rprop": "prev",
}


def check_algorithm(optimizer: Optimizer, groups: list[Tree], state: Tree, keys: Keys, matching: Matching) -> None:
    """State that the optimizer cannot step with is a problem. Another algorithm's that it can step with is inexact."""
    inner, path = fence.stepper(optimizer), paths.join(keys)
    wanted, mine, theirs = type(inner).__name__, given.algorithm(optimizer), stored_given(keys, matching).get("class")
    # An embedding may be switched to or from `sparse=True`.
    if (mine and mine == theirs) or (mine, theirs) in (("Adam", "SparseAdam"), ("SparseAdam", "Adam")):
        return
    foreign, lacking = _other_settings(optimizer, groups, keys, matching)
    needed = NEEDED.get(wanted) if wrappers.is_torchs(inner) else None
    # Versions of torch differ by a setting or so. Several on each side mean another algorithm.
    told = f"an optimizer with {foreign[0]} and {foreign[1]}" if len(foreign) > 1 and lacking else None
    if told and len(lacking) > 1:
        matching.report.problems[path] = f"stored {told}, wanted {wanted}"
    elif needed and any(
        isinstance(own, dict) and own and needed not in own and not matching.is_excluded((*keys, "state", name, needed))
        for group in groups
        for name in group.get("params", ())
        for own in [state.get(name)]
    ):
        matching.report.problems[path] = f"stored an optimizer without {needed}, wanted {wanted}"
    elif told := theirs if mine and isinstance(theirs, str) else told:
        matching.note(keys, f'stored from {told}, and goes on as {wanted}. Pass skip="{path}" to start it afresh')


def _other_settings(optimizer: Optimizer, groups: list[Tree], keys: Keys, matching: Matching) -> tuple[list[str], ...]:
    """Those that only the stored groups have, and those that only the live optimizer declares."""
    stored = dict.fromkeys(key for group in groups for key in group)
    live = SET_BY_SCHEDULERS.union(wrappers.MEMBERS, *optimizer.param_groups)
    lacking = [
        key
        for key in getattr(optimizer, "defaults", ())
        if key not in stored and not matching.is_excluded((*keys, "param_groups", 0, key))
    ]
    return [paths.text(key) for key in stored if key not in live], lacking
