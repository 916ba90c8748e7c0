"""A PEFT model's adapters: which tensors are theirs, and what PEFT's files call them."""

import sys
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.compat import hub
from tensorkeep.state.modules import ModuleView

# PEFT's files have the names of a `PeftModel`, also for adapters that were put straight into a model.
PREFIX = "base_model.model."
# In the names of a module that an adapter has its own copy of. A new head's is random, and is never used.
REPLACED = ".original_module."


class Names(NamedTuple):
    # By a tensor's name in the adapter's file: its name in the module.
    in_file: dict[str, str]
    # The file also holds values that PEFT computes.
    is_computed: bool


# By module: all that its names depend on, and those of each adapter. PEFT takes long to work them out.
_known = WeakIdKeyDictionary()


def configs(view: ModuleView) -> dict[str, Any]:
    """By the adapter's name. Empty for a module without adapters."""
    found = getattr(view.module, "peft_config", None) if "peft" in sys.modules else None
    return found if isinstance(found, dict) else {}


def names(view: ModuleView) -> dict[str, Names]:
    """By the adapter's name."""
    if not (found := configs(view)):
        return {}
    stamp = list(found), list(view.values), getattr(getattr(view.module, "config", None), "vocab_size", None)
    if _known.get(view.module, (None,))[0] != stamp:
        _known[view.module] = stamp, {name: _names(view, name, config) for name, config in found.items()}
    known: dict[str, Names] = _known[view.module][1]
    return known


def own_names(view: ModuleView) -> set[str]:
    """The module's names for all that is more than its base model."""
    return {name for found in names(view).values() for name in found.in_file.values()}


def _names(view: ModuleView, adapter: str, config: Any) -> Names:
    # PEFT is shown tensors without data, so it gathers nothing from other ranks.
    hollow = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for name, value in view.values.items()
        if hasattr(value, "dtype") and not torch.nn.parameter.is_lazy(value)
    }
    if config.is_prompt_learning:
        encoder = [name for name in hollow if name.startswith(f"prompt_encoder.{adapter}.")]
        is_plain = encoder == [f"prompt_encoder.{adapter}.embedding.weight"]
        found = {"prompt_embeddings" if is_plain else name: name for name in encoder}
        marker = f".modules_to_save.{adapter}."
        return Names(found | {name.replace(marker, "."): name for name in hollow if marker in name}, not is_plain)
    by_id = {id(tensor): name for name, tensor in hollow.items()}
    try:
        chosen = hub.adapter_state(view.module, hollow, adapter)
    except Exception:
        # Some methods look at the values. That must not fail a save, which needs only the module's names.
        return Names({name: name for name in hollow if adapter in name.split(".")}, True)
    prefix = "" if any(name.startswith(PREFIX) for name in hollow) else PREFIX
    found = {prefix + name: by_id[id(tensor)] for name, tensor in chosen.items() if id(tensor) in by_id}
    return Names(found, len(found) < len(chosen))
