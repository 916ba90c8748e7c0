"""The save and restore pipelines."""
