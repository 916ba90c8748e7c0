"""Marks: the state after a step, as copies of what is small and references to the rest."""

from tensorkeep.state.marks.mark import Mark, Marking

__all__ = ["Mark", "Marking"]
