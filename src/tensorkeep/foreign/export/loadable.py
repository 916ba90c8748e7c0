"""A model's weights as `from_pretrained` wants them, held against the model that their config describes."""

import importlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tensorkeep.compat import hub
from tensorkeep.errors import MismatchError, UnsupportedError
from tensorkeep.foreign.export.prefetch import OutputTensor
from tensorkeep.foreign.export.weights import Named
from tensorkeep.format.notes import CONFIG
from tensorkeep.runtime import log
from tensorkeep.state.hub import layout
from tensorkeep.state.hub.derived import Derived

# What a config that names no class is tried as.
_GUESSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModel")


def arrange(named: Named, config: dict[str, Any] | None, is_hub_layout: bool, derived: Derived) -> Named:
    """Raises or warns if the model would not get just these weights."""
    model = None
    if config is not None:
        try:
            model = _model(config, named)
        except Exception as error:
            log.warn(
                "The weights are written as they are, and may not load: Transformers could not build the config's "
                f"model here to check them ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})."
            )
    if model is None:
        first = {item: name for name, item in reversed(named.items())}
        ties = (config or {}).get("tie_word_embeddings") is not False
        return {name: item for name, item in named.items() if first[item] == name or not ties}
    live = model.state_dict(keep_vars=True)
    # A name goes only where the model ties it, as `save_pretrained` has it.
    tied = model.all_tied_weights_keys
    named = {name: item for name, item in named.items() if named.get(tied.get(name)) != item}
    is_quantized = bool(config and config.get("quantization_config"))
    if not is_hub_layout and not is_quantized and not live.keys().isdisjoint(named):
        named = _converted(model, named, live, derived)
    _check(model, named, live, is_quantized, derived)
    return named


def _converted(model: Any, named: Named, live: dict[str, Any], derived: Derived) -> Named:
    if not named.keys() <= live.keys() and not live.keys() - model.all_tied_weights_keys.keys() <= named.keys():
        # They may have the files' layout already.
        return named
    try:
        converted = layout.to_files(model, {name: item.stored for name, item in named.items()}, derived)
    except Exception as error:
        raise UnsupportedError(
            f"The weights cannot be given the layout of a {type(model).__name__}'s files: {error}. Restore them into "
            "the model, and call save_pretrained()."
        ) from error
    own = {item.stored: item for item in named.values()}
    casts = {item.stored.dtype: item.dtype for item in named.values()}
    return {name: own.get(new) or OutputTensor(new, casts.get(new.dtype, new.dtype)) for name, new in converted.items()}


def _check(model: Any, named: Named, live: dict[str, Any], is_quantized: bool, derived: Derived) -> None:
    kind = type(model).__name__
    loaded, _ = layout.from_files(model, live, {name: item.stored for name, item in named.items()}, derived)
    filled = {id(live[name]) for name in loaded if name in live}
    if not filled:
        raise MismatchError(f"A {kind}, which the config describes, has none of {log.some(list(named), 3)}.")
    other = [name for name, item in loaded.items() if name in live and item.shape != live[name].shape]
    if other and not is_quantized:
        raise MismatchError(
            f"The config gives {other[0]} the shape {list(live[other[0]].shape)}, and the weights have "
            f"{list(loaded[other[0]].shape)}, so from_pretrained would fail. Pass the right --config (config=)."
        )
    if missing := hub.needed(model, {name for name, tensor in live.items() if id(tensor) not in filled}):
        log.warn(f"A {kind} has weights that the export lacks, and that it would fill at random: {_some(missing)}.")
    if (unused := loaded.keys() - live.keys()) and not is_quantized and model.config.architectures:
        log.warn(f"A {kind} has no place for these, so from_pretrained would leave them out: {_some(unused)}.")


def _some(names: set[str]) -> str:
    return log.some(sorted(names), 5)


def _model(config: dict[str, Any], named: Named) -> Any:
    """One of Transformers' own, without data. No other code is run, whatever the config names."""
    transformers = importlib.import_module("transformers")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(_harmless(config)))
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        models = _candidates(transformers, settings)
        model = max(models, key=lambda model: -len(named.keys() ^ model.state_dict().keys()))
    if not hub.has_tables():
        raise ImportError("that takes version 5")
    return model


def _candidates(transformers: Any, settings: Any) -> Iterator[Any]:
    if settings.architectures:
        kind = getattr(transformers, settings.architectures[0], None)
        if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
            raise LookupError(f"{settings.architectures[0]} is no model of its own")
        yield kind(settings)
        return
    for name in _GUESSES:
        with suppress(ValueError):
            yield getattr(transformers, name).from_config(settings, trust_remote_code=False)


def _harmless(node: Any) -> Any:
    """Without the settings that make Transformers fetch kernels, code or a backbone."""
    if not isinstance(node, dict):
        return node
    fetching = ("implementation", "kernel", "auto_map", "pretrained")
    return {
        key: _harmless(item)
        for key, item in node.items()
        if not any(word in key for word in fetching) or (type(item) is not bool and isinstance(item, int | list))
    }
