"""`only`, `skip` and `rename`: the part of a stored tree that is wanted, under the wanted names."""

from collections.abc import Callable, Iterable
from typing import Any

from tensorkeep.errors import MismatchError
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys, Pattern
from tensorkeep.format.tree import Tree
from tensorkeep.state.renaming import HOLE as HOLE
from tensorkeep.state.renaming import Rename as Rename
from tensorkeep.state.renaming import Renaming

Patterns = str | Iterable[str] | None


def _compile(patterns: Patterns) -> list[Pattern]:
    if patterns is None:
        return []
    return [
        Pattern(text)
        for text in (patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns])
    ]


class Selection:
    """The patterns of one read, and which of them have matched, for the thread that reads.

    Patterns speak of wanted paths: renaming comes first.
    """

    def __init__(self, only: Patterns = None, skip: Patterns = None, rename: Rename = None) -> None:
        self.only, self._skip, self.renaming = _compile(only), _compile(skip), Renaming(rename)
        if only is not None and not self.only:
            raise MismatchError("only is empty, so nothing would be read. Pass None for everything.")
        self._unused = dict.fromkeys(self.only, "only") | dict.fromkeys(self._skip, "skip")
        self._seen: set[str] = set()
        self.is_everything = not self.only and not self._skip
        # The skipped tensors, by the names that optimizers know them by.
        self.skipped_parameters: set[str] = set()

    def unused(self) -> list[str]:
        """A line for each pattern that has matched no path so far."""
        return [f"{option}={p.text!r} matches nothing{self._hint(p.text)}" for p, option in self._unused.items()]

    def _hint(self, text: str) -> str:
        """People leave out the entry before a module's name, or the star after it."""
        spellings = map(Pattern, (f"{text.removesuffix('.')}.*", f"*/{text}", f"*/{text.removesuffix('.')}.*"))
        fitting = next((pattern for pattern in spellings if any(map(pattern.covers, self._seen))), None)
        return f", but {fitting.text!r} does" if fitting else ""

    def check_used(self, where: str, advice: str = "") -> None:
        """Raise if a pattern has matched nothing in `where`."""
        if unused := self.unused():
            raise MismatchError(f"In {where}, {' and '.join(unused)}.{advice}")

    def _matches(self, patterns: list[Pattern], path: str) -> bool:
        self._seen.add(path)
        found = [pattern for pattern in patterns if pattern.covers(path)]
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
        self.skipped_parameters |= {
            paths.dotted(keys)
            for keys, leaf in tree.leaves(stored)
            if self._skip and tree.handles(leaf) and self.skips(paths.join(keys))
        }
        chosen = self._choose(stored, (), left_out)
        return {} if chosen is HOLE else chosen, left_out

    def _choose(self, node: Any, keys: Keys, left_out: list[str]) -> Any:
        items = tree.children(node)
        if items is None or not node:
            if not self.excludes(paths.join(keys)):
                return node
            left_out.append(paths.join(keys))
            return HOLE
        if (skipped := self.skipped_parameters) and tree.is_optimizer(node):
            left_out += [paths.join((*keys, "state", name)) for name in node["state"] if name in skipped]
            kept = {name: moments for name, moments in node["state"].items() if name not in skipped}
            items = (node | {"state": kept}).items()
        before = len(left_out)
        chosen = [(key, self._choose(item, (*keys, key), left_out)) for key, item in items]
        if all(item is HOLE for _, item in chosen) and self.excludes(paths.join(keys)):
            left_out[before:] = [paths.join(keys)]
            return HOLE
        return tree.like(node, [(k, i) for k, i in chosen if i is not HOLE or not isinstance(node, dict)])
