"""The `rename` and the `skip` that would get a restore past its mismatches."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tensorkeep.format import paths
from tensorkeep.format.boxes import Shape
from tensorkeep.runtime import log

_MOST_RENAMES = 4
_FEW_PATTERNS = 6
# Bounds on the search, for a checkpoint that has nothing to do with the state.
_MOST_TRIES = 24
_MOST_CANDIDATES = 8


@dataclass(frozen=True)
class Inventory:
    """The leaves of both sides by path, with the shapes that are known. An optimizer counts as one leaf."""

    stored: dict[str, Shape | None]
    live: dict[str, Shape | None]
    # The paths within each live module.
    modules: list[list[str]]
    # Where the leaves were before the `rename` in force.
    origins: dict[str, str]


def below(leaves: Collection[str], places: Collection[str]) -> list[str]:
    """The `leaves` that lie at or below one of `places`."""
    tops = {place + "/" for place in places}
    return [leaf for leaf in leaves if not tops.isdisjoint(_heads(leaf + "/"))]


def renames(inventory: Inventory, wanted: list[str], spare: list[str]) -> dict[str, str]:
    """Changes of prefix that turn `spare` leaves into `wanted` ones, and move no leaf that has its place."""
    origin, shapes = inventory.origins, {path: inventory.live.get(path) for path in wanted}
    free = {origin.get(path, path): inventory.stored[path] for path in spare}
    placed = inventory.stored.keys() - set(spare)
    fixed = {head for path in placed if path not in origin for head in _heads(path)}
    by_name = defaultdict(list)
    for path in wanted:
        by_name[_name(path)].append(path)

    def explained(old: str, new: str) -> dict[str, str]:
        moved = {path: new + path[len(old) :] for path in free if path.startswith(old)}
        return {path: to for path, to in moved.items() if to in shapes and shapes[to] in (None, free[path])}

    found: dict[str, str] = {}
    untried = [path for path in reversed(free) if _name(path) in by_name]
    for _ in range(_MOST_TRIES):
        untried = [path for path in untried if path in free]
        if not untried or len(found) == _MOST_RENAMES:
            break
        path = untried.pop()
        alike = [to for to in by_name[_name(path)] if to in shapes and shapes[to] in (None, free[path])]
        alike.sort(key=lambda to: -len(_splits(path, to)))
        pairs = [p for to in alike[:_MOST_CANDIDATES] for p in _splits(path, to) if p[0] not in fixed]
        if pairs:
            old, new = max(pairs, key=lambda pair: (len(explained(*pair)), -len(pair[0])))
            found[old] = new
            fixed.add(old)
            for source, to in explained(old, new).items():
                del free[source], shapes[to]
    return found


def skips(inventory: Inventory, problems: Collection[str]) -> list[str]:
    """Few patterns that cover `problems` and no leaf that fits."""
    leaves = inventory.stored.keys() | inventory.live.keys()
    bad = set(below(leaves, problems))
    good = {head for path in leaves - bad for head in _heads(path)}
    parameters = {name for path in bad for name in paths.spellings(tuple(paths.split(path)))}
    by_head, by_optimizer = defaultdict(list), defaultdict(list)
    for path in problems:
        *entry, name = paths.split(path)
        if entry[-1:] != ["state"] or paths.join([*entry[:-1], "param_groups"]) not in leaves:
            by_head[next((head for head in _heads(path) if head and head not in good), path)].append(path)
        # Optimizer state is skipped along with its parameter.
        elif name not in parameters:
            by_optimizer[paths.join([*entry, ""])].append(paths.escape(name))
    # The inventory does not say what an optimizer holds, so any tensor may have state that must stay.
    every = {paths.escape(paths.dotted(paths.split(path))) for path in leaves} if by_optimizer else set()
    sizes = Counter(head for name in every for head in _heads(name))
    for above, names in by_optimizer.items():
        counts = Counter(head for name in names if name in every for head in _heads(name))
        for name in names:
            heads = (head for head in _heads(name) if head and name in every and counts[head] == sizes[head])
            by_head[above + next(heads, name)].append(above + name)
    patterns = [head + "*" if len(covered) > 1 else covered[0] for head, covered in by_head.items()]
    if len(patterns) <= _FEW_PATTERNS:
        return patterns
    moments = [above + name for above in by_optimizer for name in every.difference(by_optimizer[above])]
    return _across_layers(patterns, [*leaves - bad, *moments])


def _across_layers(patterns: list[str], good: list[str]) -> list[str]:
    """One pattern for those that differ only in their numbers, unless it would cover a path of `good`."""
    alike = defaultdict(list)
    for pattern in patterns:
        alike[re.sub(r"\d+", "*", pattern)].append(pattern)
    wide = paths.PatternSet(paths.Pattern(text) for text, found in alike.items() if len(found) > 1)
    usable = {p.text for p in wide.patterns} - {p.text for path in good for p in wide.covering(path)}
    return [pattern for text, found in alike.items() for pattern in ([text] if text in usable else found)]


def argument(patterns: list[str]) -> str:
    """`patterns` as they are written after `skip=`."""
    return json.dumps(patterns if len(patterns) > 1 else patterns[0], ensure_ascii=False)


def replaced(location: str, settings: dict[str, str]) -> str:
    """The warning for `settings`, which are what has happened by the pattern that prevents it."""
    told = log.some([f"{pattern} {what}" for pattern, what in settings.items()])
    return (
        f"Settings from {location} have replaced those that this script has given: {told}. "
        f"Pass skip={argument(list(settings))} to keep the script's."
    )


def _heads(path: str) -> Iterator[str]:
    """The beginnings of `path` after which a name starts, shortest first."""
    return (path[: match.end()] for match in re.finditer(r"^|[./]", path))


def _name(path: str) -> str:
    return re.split(r"[./]", path)[-1]


def _splits(old: str, new: str) -> list[tuple[str, str]]:
    """The heads that are left of two paths when an ending that they share is taken off."""
    theirs = {new[len(head) :]: head for head in _heads(new)}
    return [(head, theirs[old[len(head) :]]) for head in _heads(old) if old[len(head) :] in theirs]
