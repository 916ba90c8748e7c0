"""The insides of Transformers and PEFT that describe their files. Call these only with one of their models at hand."""

import copy
import importlib
import sys
import warnings
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

MODEL = "transformers.modeling_utils.PreTrainedModel"
TOKENIZERS = (
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase",
    "transformers.processing_utils.ProcessorMixin",
    "transformers.image_processing_base.ImageProcessingMixin",
    "transformers.feature_extraction_utils.FeatureExtractionMixin",
)
_LOADING = "transformers.core_model_loading"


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


def generation_text(config: Any) -> str:
    text: str = config.to_json_string(keys_to_pop=["compile_config"])
    return text


def has_tables() -> bool:
    """Before version 5, the files of Transformers had the layout of its modules."""
    return _LOADING in sys.modules


def conversions(model: Any, live: Collection[str], names: list[str]) -> Iterator[tuple[str, Any, dict[str, str]]]:
    """What `from_pretrained` makes of `names`: each first target, its converter if any, and its names' patterns."""
    loading, known = sys.modules[_LOADING], dict.fromkeys(live, True)
    table = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: dict[str, tuple[Any, dict[str, str]]] = {}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target not in known and name in known:
            target, pattern = name, None
        if pattern is None:
            yield target, None, {name: name}
        else:
            groups.setdefault(target, (by_pattern[pattern], {}))[1][name] = pattern
    for target, (converter, members) in groups.items():
        yield target, converter, members


def convert(model: Any, converter: Any, target: str, inputs: list[tuple[str, str, torch.Tensor]]) -> dict[str, Any]:
    """`inputs` are names, their patterns and their tensors."""
    converter = copy.deepcopy(converter)
    for name, pattern, tensor in inputs:
        converter.add_tensor(target, name, pattern, tensor)
    found = converter.convert(target, model=model, config=model.config)
    return {name: item[0] if isinstance(item, list) else item for name, item in found.items()}


def revert(model: Any, values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = sys.modules[_LOADING].revert_weight_conversion(model, values)
    return found


def stale(model: Any, names: set[str]) -> set[str]:
    """Those of `names` that the model knows to be left over from earlier versions of itself."""
    return names - _excuse(model, set(), names).unexpected_keys if names else set()


def needed(model: Any, names: set[str]) -> set[str]:
    """Those of `names` that `from_pretrained` would miss."""
    return set(_excuse(model, names, set()).missing_keys)


def _excuse(model: Any, missing: set[str], unexpected: set[str]) -> Any:
    found = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(found)
    return found


def optional(model: Any, names: set[str]) -> set[str]:
    """Those of `names` that the model's files may lack."""
    return names - needed(model, names - set(model._keys_to_ignore_on_save or ()))


def initial_values(model: Any, part: nn.Module, names: list[str]) -> dict[str, torch.Tensor]:
    """Those of a part's own tensors that the model's initialisation fills. It works on a copy without other data."""
    hollow = _hollow(part)
    blank = {name: torch.empty_like(getattr(hollow, name), device="cpu") for name in names}
    for name, tensor in blank.items():
        (hollow._buffers if name in hollow._buffers else hollow._parameters)[name] = tensor
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        model._init_weights(hollow)
    filled = {name: getattr(hollow, name) for name in names}
    return {name: tensor for name, tensor in filled.items() if tensor is not blank[name] or tensor._version}


def _hollow(part: Any) -> Any:
    made = object.__new__(type(part))
    vars(made).update(vars(part), _modules={name: child and _hollow(child) for name, child in part._modules.items()})
    for table in ("_parameters", "_buffers"):
        vars(made)[table] = {
            name: None if tensor is None else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for name, tensor in vars(part)[table].items()
        }
    return made
