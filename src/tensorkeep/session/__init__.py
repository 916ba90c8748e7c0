"""Saves and restores over time: where they go, when they are due, and what is in flight."""
