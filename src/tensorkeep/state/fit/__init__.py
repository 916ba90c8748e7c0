"""Matching a stored tree to a live state."""

from tensorkeep.state.fit.match import Match
from tensorkeep.state.fit.matching import Tie
from tensorkeep.state.fit.report import Report

__all__ = ["Match", "Report", "Tie"]
