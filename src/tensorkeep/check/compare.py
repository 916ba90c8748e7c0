"""Where two runs part.

Positions in the data are not compared, since one position can be stored in several ways. The steps that follow show
whether they were right.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tensorkeep.check.protocol import OPTIMIZER, Measured, Saved
from tensorkeep.check.trace import Trace

# Paths for what is in no state: the number that is passed to a save, and a run that ends where the other goes on.
STEP, END = "(step)", "(end of the run)"


@dataclass(frozen=True)
class Difference:
    count: int
    ranks: list[int]
    paths: list[str]


def pairs(one: Trace, other: Trace) -> Iterator[tuple[Measured, Measured]]:
    """What both runs have measured, step by step."""
    others = other.measurements()
    return ((measured, others[key]) for key, measured in one.measurements().items() if key in others)


def last_compared(one: Trace, other: Trace) -> int:
    return max((a.count for a, b in pairs(one, other) if a.checksums and b.checksums), default=0)


def unsteady_values(one: Trace, other: Trace) -> list[str]:
    """The plain values, such as times, in which two runs differ."""
    return sorted({path for a, b in pairs(one, other) for path in set(_differing(a, b)) - {*a.tensors, *b.tensors}})


def first_difference(one: Trace, other: Trace, ignored: Collection[str]) -> Difference | None:
    found: list[tuple[Measured, list[str]]] = []
    for a, b in pairs(one, other):
        if found and a.count > found[0][0].count:
            break
        if paths := [path for path in _differing(a, b) if path not in ignored]:
            found.append((a, paths))
    if not found:
        return _in_length(one, other)
    paths = list(dict.fromkeys(path for _, paths in found for path in paths))
    # The state has better names for the same tensors.
    named = [path for path in paths if not path.startswith(OPTIMIZER)]
    return Difference(found[0][0].count, sorted({a.rank for a, _ in found}), named if set(named) - {STEP} else paths)


def _differing(a: Measured, b: Measured) -> Iterator[str]:
    if isinstance(a, Saved) and isinstance(b, Saved) and a.point.label != b.point.label:
        yield STEP
    if a.checksums and b.checksums:
        yield from (path for path in a.checksums | b.checksums if a.checksums.get(path) != b.checksums.get(path))


def _in_length(one: Trace, other: Trace) -> Difference | None:
    for ended, longer in ((one, other), (other, one)):
        # The check ends a run as it begins another step.
        if ended.code == 0 and longer.count + (longer.code is None) > ended.count:
            return Difference(ended.count + 1, [], [END])
    return None
