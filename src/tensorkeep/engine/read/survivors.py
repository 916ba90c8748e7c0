"""A checkpoint that was rescued without some ranks, as if all had written it."""

from collections.abc import Sequence
from typing import Any

from tensorkeep.engine.read.source import Source
from tensorkeep.format.notes import Notes
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log
from tensorkeep.state import streams
from tensorkeep.state.report import Report


class Survivors:
    """A `Source` in which each survivor has its own values. A lost rank has the first one's, and new generators."""

    def __init__(self, source: Source, lost: Sequence[int]) -> None:
        self._source, self._lost = source, lost
        self.location, self.per_rank, self.ranks = source.location, source.per_rank, source.ranks + len(lost)
        self.check, self.read = source.check, source.read

    def _position(self, rank: int) -> int:
        return 0 if rank in self._lost else rank - sum(other < rank for other in self._lost)

    def tree(self, rank: int | None = None) -> Tree:
        return self._source.tree(None if rank is None else self._position(rank))

    def given(self, rank: int) -> Tree:
        return self._source.given(self._position(rank))

    def notes(self, rank: int) -> Notes:
        return self._source.notes(self._position(rank))

    def generators(self, rank: int) -> dict[str, Any] | None:
        states = self._source.generators(self._position(rank))
        return streams.derive(states, rank) if states and rank in self._lost else states

    def tell(self, report: Report, generators: str, loaders: Sequence[str]) -> None:
        """On every rank, since none goes on bit for bit."""
        lost = f"rescued without {log.ranks(self._lost)}"
        report.inexact[generators] = (
            f"{lost}, which gets new generators, and a survivor's version of whatever else was its own"
        )
        report.for_training.add(report.inexact[generators])
        for path in loaders:
            own = f"; {report.inexact[path]}" if path in report.inexact else ""
            report.inexact[path] = f"{lost}, whose position follows from a survivor's{own}"
