"""Transformers' `Trainer`, with tensorkeep behind its checkpoints."""

from tensorkeep.errors import require_extra

require_extra("transformers", __name__)

from tensorkeep.integrations.transformers._trainer import CheckpointMixin, Trainer  # noqa: E402

__all__ = ["CheckpointMixin", "Trainer"]
