"""A data loader with a position that can be saved and restored."""

from tensorkeep.data.loader import Resumable, resumable

__all__ = ["Resumable", "resumable"]
