"""A data loader with a position that can be saved and restored."""

from tensorkeep.data.loader import Resumable, cursor_of, resumable

__all__ = ["Resumable", "cursor_of", "resumable"]
