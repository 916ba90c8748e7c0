"""A checkpoint plug-in for Lightning's `Trainer` and `Fabric`, and a way to build a module from what it saved."""

from tensorkeep.errors import require_extra

require_extra("lightning", __name__)

from tensorkeep.integrations.lightning._module import load_from_checkpoint  # noqa: E402
from tensorkeep.integrations.lightning._plugin import CheckpointIO  # noqa: E402

__all__ = ["CheckpointIO", "load_from_checkpoint"]
