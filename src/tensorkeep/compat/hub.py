"""The insides of Transformers and PEFT that describe their files. Call these only with one of their models at hand."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

MODEL = "transformers.modeling_utils.PreTrainedModel"


def adapter_state(model: nn.Module, values: dict[str, torch.Tensor], adapter: str) -> dict[str, Any]:
    """What `save_pretrained` would write of `values`. Left to itself, PEFT would ask the hub about the vocabulary."""
    with warnings.catch_warnings(action="ignore"):
        found: dict[str, Any] = sys.modules["peft"].get_peft_model_state_dict(
            model, dict(values), adapter, save_embedding_layers=_has_grown(model)
        )
    return found


def _has_grown(model: Any) -> bool:
    """Whether the vocabulary has another size than in the files that the model came from."""
    try:
        first = type(model.config).from_pretrained(model.config.name_or_path, local_files_only=True)
        return bool(first.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    except (AttributeError, OSError, ValueError):
        return False
