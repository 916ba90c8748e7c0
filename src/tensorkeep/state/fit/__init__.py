"""Moved to `tensorkeep.state`."""
