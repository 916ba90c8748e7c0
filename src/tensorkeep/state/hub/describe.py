"""The configs that travel with a model of Transformers or PEFT, as the files that `save_pretrained` would write."""

import copy
import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.compat import hub
from tensorkeep.format.notes import CONFIG, GENERATION_CONFIG, Adapter
from tensorkeep.state import wrappers
from tensorkeep.state.hub import adapters
from tensorkeep.state.modules import ModuleView

# By config: its attributes, and its text. Making that takes milliseconds.
_known = WeakIdKeyDictionary()


def fields(view: ModuleView) -> dict[str, Any]:
    """Those of the module's `Note`."""
    model: Any = view.module
    # A config that cannot be written must not cost the checkpoint. An export says that it is missing.
    with suppress(Exception):
        names = {name: found for name, found in adapters.names(view).items() if found.in_file}
        if names:
            texts = {name: adapter_config(model, adapters.configs(view)[name]) for name in names}
            return {"adapters": {name: Adapter(texts[name], *found) for name, found in names.items()}}
        if wrappers.is_a(model, hub.MODEL):
            files = {CONFIG: _text(model.config, lambda: _config(model), model.dtype, type(model).__name__)}
            if settings := getattr(model, "generation_config", None):
                files[GENERATION_CONFIG] = _text(settings, lambda: hub.generation_text(settings))
            return {"files": files}
    return {}


def _text(config: Any, make: Callable[[], str], *more: Any) -> bytes:
    stamp = pickle.dumps((vars(config), more))
    if _known.get(config, (None,))[0] != stamp:
        _known[config] = stamp, make().encode()
    text: bytes = _known[config][1]
    return text


def _config(model: Any) -> str:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    # FSDP2 gives the model a class of its own.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    text: str = config.to_json_string()
    return text


def adapter_config(model: Any, config: Any) -> bytes:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    settings = config.to_dict() | {"inference_mode": True}
    settings["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
    if config.task_type is None:
        # Without a task, `AutoPeftModel` finds the base's class by this.
        kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
        settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted).encode()
