"""A checkpoint as the trees that its ranks stored."""

from collections.abc import Sequence
from typing import Protocol

from tensorkeep.format import merge
from tensorkeep.format.notes import Notes
from tensorkeep.format.tree import Read, Stored, Tree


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
