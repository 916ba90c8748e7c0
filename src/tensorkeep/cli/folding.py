"""Names that differ only in a number, as one name: `h.0.bias` to `h.11.bias` become `h.{0..11}.bias`."""

import itertools
import re
from collections.abc import Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,9})(?![0-9])")
# Two of a kind are as easy to read in full.
_FEWEST = 3


def fold(items: Iterable[tuple[str, Hashable, Item]]) -> list[tuple[str, list[Item]]]:
    """Each item comes with its name and its form, and only those of one form are folded. The order is kept.

    A name with two sets of numbers, such as layers and experts, stands for every pair of them.
    """
    # The numbers are at the odd positions of a split name.
    rows = [(_NUMBER.split(name), form, [item]) for name, form, item in items]
    for at in range(max((len(parts) for parts, _, _ in rows), default=0) - 2, 0, -2):
        groups: dict[Hashable, list[int]] = {}
        for row, (parts, form, _) in enumerate(rows):
            groups.setdefault((*parts[:at], *parts[at + 1 :], form) if at < len(parts) else row, []).append(row)
        gone: set[int] = set()
        for first, *others in (group for group in groups.values() if len(group) >= _FEWEST):
            parts, _, members = rows[first]
            parts[at] = _numbers([rows[row][0][at] for row in (first, *others)])
            members += [item for row in others for item in rows[row][2]]
            gone.update(others)
        rows = [found for row, found in enumerate(rows) if row not in gone]
    return [("".join(parts), members) for parts, _, members in rows]


def _numbers(numbers: list[str]) -> str:
    """Such as `{0..3,5}`, or `{0,2,...,22}` for every second one."""
    numbers = sorted(numbers, key=int)
    steps = {int(later) - int(earlier) for earlier, later in itertools.pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    runs = (
        [n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
    )
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs) + "}"
