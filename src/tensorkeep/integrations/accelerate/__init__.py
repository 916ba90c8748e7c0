"""Hugging Face Accelerate's `Accelerator`, with tensorkeep behind `save_state` and `load_state`."""

from tensorkeep.errors import require_extra

require_extra("accelerate", __name__)

from tensorkeep.integrations.accelerate._accelerator import Accelerator  # noqa: E402

__all__ = ["Accelerator"]
