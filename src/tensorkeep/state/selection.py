"""`only`, `skip` and `rename`: the part of a stored tree that is wanted, under the wanted names."""

from collections.abc import Callable, Iterable
from typing import Any, cast

from tensorkeep.errors import MismatchError
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Pattern, PatternSet
from tensorkeep.format.tree import Tree
from tensorkeep.state.renaming import HOLE as HOLE
from tensorkeep.state.renaming import Rename as Rename
from tensorkeep.state.renaming import Renaming, has_optimizer

Patterns = str | Iterable[str] | None


# Each hint takes a look at all paths.
_MOST_HINTS = 8


def _compile(patterns: Patterns) -> PatternSet:
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    return PatternSet(
        map(Pattern, cast(Iterable[str], patterns if is_many else [] if patterns is None else [patterns]))
    )


class Selection:
    """The patterns of one read, and which of them have matched, for the thread that reads.

    Patterns speak of wanted paths: renaming comes first.
    """

    def __init__(self, only: Patterns = None, skip: Patterns = None, rename: Rename = None) -> None:
        self.only, self._skip, self.renaming = _compile(only), _compile(skip), Renaming(rename)
        if only is not None and not self.only:
            raise MismatchError("only is empty, so nothing would be read. Pass None for everything.")
        self._unused = dict.fromkeys(self.only.patterns, "only") | dict.fromkeys(self._skip.patterns, "skip")
        self._seen: set[str] = set()
        self.is_everything = not self.only and not self._skip
        # The skipped tensors, by the names that optimizers know them by.
        self.skipped_parameters: set[str] = set()
        # The stored leaves that were left out, by path.
        self.dropped: dict[str, Any] = {}

    def unused(self) -> list[str]:
        """A line for each pattern that has matched no path so far."""
        return [
            f"{option}={pattern.text!r} matches nothing{self._hint(pattern.text) if at < _MOST_HINTS else ''}"
            for at, (pattern, option) in enumerate(self._unused.items())
        ]

    def _hint(self, text: str) -> str:
        """People leave out the entry before a module's name, or the star after it."""
        spellings = map(Pattern, (f"{text.removesuffix('.')}.*", f"*/{text}", f"*/{text.removesuffix('.')}.*"))
        fitting = next((pattern for pattern in spellings if any(map(pattern.covers, self._seen))), None)
        return f", but {fitting.text!r} does" if fitting else ""

    def check_used(self, where: str, advice: str = "") -> None:
        """Raise if a pattern has matched nothing in `where`."""
        if unused := self.unused():
            raise MismatchError(f"In {where}, {' and '.join(unused)}.{advice}")

    def _matches(self, patterns: PatternSet, path: str) -> bool:
        self._seen.add(path)
        found = patterns.covering(path)
        for pattern in found:
            self._unused.pop(pattern, None)
        return bool(found)

    def skips(self, path: str) -> bool:
        return self._matches(self._skip, path)

    def excludes(self, path: str) -> bool:
        outside = bool(self.only) and not self._matches(self.only, path)
        return self.skips(path) or outside

    def apply(self, stored: Tree, adapt: Callable[[Tree], Tree] | None = None) -> tuple[Tree, list[str]]:
        """The wanted part of `stored`, and the paths of what was left out."""
        stored = self.renaming.apply(stored)
        stored = adapt(stored) if adapt else stored
        if self.is_everything:
            return stored, []
        left_out: list[str] = []
        if self._skip and has_optimizer(stored):
            tensors = [keys for keys, leaf in tree.leaves(stored) if tree.handles(leaf)]
            skipped = {keys for keys in tensors if self.skips(paths.join(keys))}
            kept = {paths.dotted(keys) for keys in tensors if keys not in skipped}
            self.skipped_parameters |= {name for keys in skipped for name in paths.spellings(keys)} - kept
        chosen = self._choose(stored, "", left_out)
        return {} if chosen is HOLE else chosen, left_out

    def _choose(self, node: Any, below: str, left_out: list[str]) -> Any:
        """`below` is the path of `node` and a slash, or empty at the top."""
        items, path = tree.children(node), below[:-1]
        if items is None or not node:
            if not self.excludes(path):
                return node
            left_out.append(path)
            self.dropped[path] = node
            return HOLE
        if (skipped := self.skipped_parameters) and tree.is_optimizer(node):
            left_out += [f"{below}state/{paths.escape(name)}" for name in node["state"] if name in skipped]
            kept = {name: moments for name, moments in node["state"].items() if name not in skipped}
            items = (node | {"state": kept}).items()
        before = len(left_out)
        chosen = [(key, self._choose(item, f"{below}{paths.escape(key)}/", left_out)) for key, item in items]
        if all(item is HOLE for _, item in chosen) and self.excludes(path):
            left_out[before:] = [path]
            return HOLE
        return tree.like(node, [(k, i) for k, i in chosen if i is not HOLE or not isinstance(node, dict)])
