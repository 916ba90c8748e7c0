"""`tensorkeep demo`: kill a training run in the middle of a save, crash it, and resume it bit for bit."""

from tensorkeep.cli.demo.story import run

__all__ = ["run"]
