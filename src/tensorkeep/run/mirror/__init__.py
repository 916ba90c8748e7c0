"""A second root, filled in the background."""
