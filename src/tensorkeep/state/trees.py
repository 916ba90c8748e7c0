"""A checkpoint as the trees that its ranks stored."""

from collections.abc import Sequence
from typing import Protocol

from tensorkeep.format import merge, paths, tree
from tensorkeep.format.notes import Notes
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.state.matching import may_be_a_shard


class Trees(Protocol):
    """A checkpoint, as matching needs it. That reads no tensor."""

    @property
    def ranks(self) -> int:
        """How many ranks have values of their own here."""

    @property
    def per_rank(self) -> Sequence[str]:
        """The paths of the plain values that differed between them."""

    def tree(self, rank: int | None = None) -> Tree:
        """All ranks' values as one tree, or one rank's own. The caller may keep it, and must not change it."""

    def given(self, rank: int) -> Tree:
        """What the script had given its optimizers and schedulers, as far as that was stored."""

    def notes(self, rank: int) -> Notes:
        """What is said about its modules and tokenizers."""

    def check(self, stored: Stored) -> None:
        """Make sure that the files really have that many bytes, before memory is allocated for them."""

    def read(self, reads: Sequence[Read]) -> None: ...


def all_values(trees: Trees) -> Tree:
    """One tree with every key that any rank has. Where several have a value, it is the first's."""
    return merge.union(trees.tree(), trees.per_rank, lambda: map(trees.tree, range(1, trees.ranks)))


def warn_of_shards(stored: Tree, location: str) -> None:
    """For a caller that gives `stored` out as if it were whole."""
    if own := [paths.join(keys) for keys, leaf in tree.leaves(stored) if may_be_a_shard(leaf, keys)]:
        log.warn(
            f"These differed between the ranks that saved {location}, and only the first rank's are loaded: "
            f"{log.some(own)}. If each rank has a part of one tensor, save it as tk.Sharded to get the whole."
        )


def warn_of_first_values(stored: Tree, per_rank: Sequence[str], *others: Tree) -> None:
    """For a caller that makes new values of `stored` and the tensors of `others`, without the other ranks' values."""
    leaves = (found for one in (stored, *others) for found in tree.leaves(one))
    own = {paths.join(keys): None for keys, leaf in leaves if any(s.rank is not None for s in tree.handles(leaf))}
    if found := [*own, *(path for path in per_rank if tree.find(stored, paths.split(path)))]:
        log.warn(f"These differed between the ranks, and each key has the first one's value: {log.some(found, 5)}.")
