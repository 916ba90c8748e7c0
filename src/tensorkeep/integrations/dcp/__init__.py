"""A stand-in for `torch.distributed.checkpoint`: `from tensorkeep.integrations import dcp`.

The five functions have DCP's signatures. Other names, such as `dcp.FileSystemWriter`, are DCP's own. The errors are
tensorkeep's: `dcp.CheckpointException` is `tk.CheckpointError`, and has no `failures`.
"""

from typing import Any

import torch.distributed.checkpoint as _torchs

from tensorkeep.errors import CheckpointError
from tensorkeep.integrations.dcp._calls import async_save, load, load_state_dict, save, save_state_dict

CheckpointException = CheckpointError
"""`tk.CheckpointError`, so that `except dcp.CheckpointException` goes on catching what these calls raise."""

__all__ = ["CheckpointException", "async_save", "load", "load_state_dict", "save", "save_state_dict"]

# They have a `save` or `load` that would go around tensorkeep.
_NOT_HANDED_ON = ("state_dict_saver", "state_dict_loader")


def __getattr__(name: str) -> Any:
    """DCP's other names, such as `FileSystemWriter`, are DCP's own."""
    if name.startswith("_") or name in _NOT_HANDED_ON or not hasattr(_torchs, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_torchs, name)
