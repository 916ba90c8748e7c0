"""What matching a checkpoint to a live state has found, and the error that lists all that does not fit."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorkeep.errors import MismatchError
from tensorkeep.state import advice
from tensorkeep.state.advice import Inventory

_MOST_LINES = 40
# More tensors than these with another number of rows are another model, not another vocabulary.
_MOST_RESIZED = 4


@dataclass
class Report:
    """Filled in while a state is matched, by the thread that restores."""

    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    # By path: why the run cannot go on bit for bit, and what cannot be restored at all.
    inexact: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    # Those reasons in `inexact` that matter only if training goes on.
    for_training: set[str] = field(default_factory=set)
    # The problems that are just another number of rows.
    other_rows: list[str] = field(default_factory=list)
    # By the pattern that would keep it: a setting that the script has given, and the stored one that replaces it.
    replaced: dict[str, str] = field(default_factory=dict)
    # By a path within a `Config`: the stored value and the live one, which differ.
    changed: dict[str, str] = field(default_factory=dict)
    # How many values will be restored.
    matched: int = 0

    def check(self, name: str, strict: bool, unused_patterns: list[str], inventory: Callable[[], Inventory]) -> None:
        """Raise if the restore must not go ahead. `inventory` is called only when something does not fit."""
        lines = dict(self.problems)
        is_void = not self.matched or (not strict and self.missing and self._misses_a_module(inventory()))
        if strict or is_void:
            lines |= dict.fromkeys(self.missing, "not stored") | dict.fromkeys(self.unexpected, "stored, not wanted")
        if not lines and not unused_patterns and self.matched:
            return
        width = min(max(map(len, lines), default=0), 60)
        listed = [f"{path:<{width}}   {what}" for path, what in lines.items()] + unused_patterns
        if not listed:
            raise MismatchError(f"Nothing in {name} is selected for this state, so nothing would be restored.")
        count = f"{len(listed)} problem{'s' * (len(listed) > 1)}"
        if len(listed) > _MOST_LINES:
            listed[_MOST_LINES:] = [f"and {len(listed) - _MOST_LINES} more"]
        verdict = "does not fit" if self.matched or self.problems else "matches nothing in"
        raise MismatchError(
            "\n".join(
                [
                    f"{name} {verdict} this state ({count}):",
                    *(f"  {line}" for line in listed),
                    *self._advice(inventory(), lines, strict),
                ]
            )
        )

    def _misses_a_module(self, inventory: Inventory) -> bool:
        """Whether a module would get nothing at all, though its values are stored under another prefix."""
        missing = set(advice.below(inventory.live, self.missing))
        empty = [module for module in inventory.modules if inventory.stored.keys().isdisjoint(module)]
        return bool(self._renames(inventory, [path for module in empty for path in module if path in missing]))

    def _renames(self, inventory: Inventory, wanted: list[str]) -> dict[str, str]:
        return advice.renames(inventory, wanted, advice.below(inventory.stored, self.unexpected + self.skipped))

    def _only_rows_differ(self, inventory: Inventory) -> bool:
        """Optimizer state is resized along with its parameter, and is no leaf of the inventory."""
        return inventory.live.keys().isdisjoint(self.problems.keys() - set(self.other_rows))

    def _advice(self, inventory: Inventory, lines: dict[str, str], strict: bool) -> list[str]:
        told = []
        if renames := self._renames(inventory, advice.below(inventory.live, self.missing)):
            told.append(f"Pass rename={json.dumps(renames, ensure_ascii=False)} if these are the same values.")
        if 0 < len(self.other_rows) <= _MOST_RESIZED and self._only_rows_differ(inventory):
            told.append(f"Pass resize={advice.argument(self.other_rows)} to restore only the rows that both have.")
        if lines and (self.matched or self.problems):
            patterns = advice.skips(inventory, lines)
            rest = " The next error gives the rest, to be added." * (len(patterns) > _MOST_LINES)
            told.append(f"Pass skip={advice.argument(patterns[:_MOST_LINES])} to leave these as they are.{rest}")
            if strict and not self.problems and not self._misses_a_module(inventory):
                told.append("With strict=False, what fits is restored and the rest is listed.")
        return told
