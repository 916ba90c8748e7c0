"""Saving the last finished step after a failure."""

from tensorkeep.session.rescue.rescuer import NoRescue, Rescuer

__all__ = ["NoRescue", "Rescuer"]
