"""Matching a stored tree to a live state."""
