"""Fuzzing of the parsers that tensorkeep has of its own. `python -m fuzz --help` says how to run it."""
