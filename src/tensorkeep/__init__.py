"""Checkpoints for PyTorch training that cost almost nothing, are never half there, and resume bit for bit.

The names in `__all__` are public. Everything else in the package is internal, and may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptError,
    MismatchError,
    NotFoundError,
    Preempted,
    RankError,
    StorageError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tensorkeep.api.averaging import average
    from tensorkeep.api.checkpoint import Checkpoint, Restored
    from tensorkeep.api.checkpointer import Checkpointer
    from tensorkeep.api.converting import export
    from tensorkeep.api.following import follow
    from tensorkeep.api.functions import load, restore, save
    from tensorkeep.api.listing import checkpoints, open
    from tensorkeep.api.types import register_type
    from tensorkeep.data import resumable
    from tensorkeep.run.keep import Best, Last, MultipleOf
    from tensorkeep.state.kinds.config import Config
    from tensorkeep.state.kinds.trainable import Trainable
    from tensorkeep.state.sharded import Sharded
    from tensorkeep.state.wrappers import PerRank

__all__ = [
    "Best",
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "Config",
    "CorruptError",
    "Last",
    "MismatchError",
    "MultipleOf",
    "NotFoundError",
    "PerRank",
    "Preempted",
    "RankError",
    "Restored",
    "Sharded",
    "StorageError",
    "Trainable",
    "UnsupportedError",
    "average",
    "checkpoints",
    "export",
    "follow",
    "load",
    "open",
    "register_type",
    "restore",
    "resumable",
    "save",
]

# Imported at first use: most need torch, which takes seconds, and the command line must not wait for it.
_HOMES = {
    "api.functions": ("load", "restore", "save"),
    "api.averaging": ("average",),
    "api.checkpoint": ("Checkpoint", "Restored"),
    "api.checkpointer": ("Checkpointer",),
    "api.converting": ("export",),
    "api.following": ("follow",),
    "api.listing": ("checkpoints", "open"),
    "api.types": ("register_type",),
    "run.keep": ("Best", "Last", "MultipleOf"),
    "data": ("resumable",),
    "state.kinds.config": ("Config",),
    "state.kinds.trainable": ("Trainable",),
    "state.sharded": ("Sharded",),
    "state.wrappers": ("PerRank",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


# Set by `tensorkeep check` for the script that it runs.
if "TENSORKEEP_CHECK" in os.environ:
    importlib.import_module("tensorkeep.check.recorder").start()
