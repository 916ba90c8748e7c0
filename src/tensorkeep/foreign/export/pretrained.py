"""The folders that `from_pretrained` reads: a model's for Transformers, and its adapters' for PEFT."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.read.source import Source
from tensorkeep.errors import CorruptError, MismatchError, UnsupportedError
from tensorkeep.foreign import hub
from tensorkeep.foreign.export import loadable, weights
from tensorkeep.foreign.export.weights import Named
from tensorkeep.foreign.source import Foreign
from tensorkeep.format import dtypes, paths, tree
from tensorkeep.format.notes import ADAPTER_CONFIG, CONFIG, Note
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.state.hub.adapters import PREFIX
from tensorkeep.state.hub.derived import Derived
from tensorkeep.state.selection import Selection

# The files of weights and the other files, by their paths within the folder.
Files = tuple[dict[str, Named], dict[str, bytes]]

# What `from_pretrained` could take for the weights.
HF_FILES = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
PEFT_FILES = re.compile(r"adapter_model\.(safetensors|bin)|adapter_config\.json")
# No name from a checkpoint may lead out of the folder.
_NAME = r"(?!\.)[^/\\\x00-\x1f]{1,200}"
_FILE = re.compile(f"({_NAME}/)?{_NAME}")
_STATISTICS = (".running_mean", ".running_var")


def read_config(path: Path) -> bytes:
    path = path / CONFIG if path.is_dir() else path
    try:
        _parse(text := path.read_text("utf-8-sig").encode())
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot use {path} as the model's config: {error}") from None
    return text


def _parse(text: bytes) -> dict[str, Any]:
    if not isinstance(config := json.loads(text), dict):
        raise ValueError("it is no JSON object")
    return config


class Model:
    """The one model among the values that are exported, and what travels with it. For the thread that exports."""

    def __init__(self, source: Source, tensors: Derived, chosen: Tree, to: str, selection: Selection) -> None:
        self._source, self._tensors = source, tensors
        notes = source.notes_with_tokenizer() if isinstance(source, Foreign) else source.notes(0)
        tokenizers = [path for path, note in notes.items() if note.vocabulary is not None]
        rest, _ = Selection(skip=[f"{path}/*" for path in tokenizers] or None).apply(chosen)
        keys, self._named = weights.one_model(rest, to)
        self._path = paths.join(keys)
        self._note = notes.get(self._path, Note())
        # `only` picks among tokenizers. It takes `skip` to leave out the only one.
        picked = [path for path in tokenizers if tree.find(chosen, paths.split(path))]
        self._tokenizers = picked or [path for path in tokenizers if not selection.skips(f"{path}/")]

    def for_transformers(self, config: bytes | None, folder: Path, dtype: torch.dtype | None, limit: int) -> Files:
        if self._note.adapters or any(name.startswith(PREFIX) or ".lora_A." in name for name in self._named):
            raise UnsupportedError(
                f"{self._path} is a PEFT model, which Transformers would load with random weights. Export it to peft. "
                "For one merged model, load that, and call merge_and_unload() and save_pretrained()."
            )
        if self._note.frozen:
            raise UnsupportedError(
                f"{self._path} was saved as a Trainable, so Transformers would fill its frozen parameters at random. "
                "Restore it into the whole model, save that, and export the result."
            )
        if (folder / ADAPTER_CONFIG).exists():
            log.warn(f"{folder} also has an adapter, which from_pretrained would put on these weights. Move it away.")
        others = self._files()
        config = config or others.get(CONFIG)
        if config is None:
            # An export with `force` keeps it.
            with suppress(ValueError):
                config = read_config(folder / CONFIG)
        settings: dict[str, Any] = {}
        if config is None:
            log.warn(f"{self._path} was saved without a config, which from_pretrained needs. Pass --config (config=).")
        else:
            settings = self._settings(config)
            # `from_pretrained` makes the model in the dtype that the config names.
            name = None if dtype is None else dtypes.NAMES[dtype]
            stale = [key for key in ("dtype", "torch_dtype") if name and settings.get(key, name) != name]
            changed = json.dumps(settings | dict.fromkeys(stale, name), indent=2) + "\n"
            others[CONFIG] = changed.encode() if stale else config
        named = loadable.arrange(self._named, settings if config else None, self._note.is_hub_layout, self._tensors)
        files = weights.shards(named, limit)
        return files, {name: data for name, data in others.items() if name not in files} | weights.index(files)

    def _settings(self, config: bytes) -> dict[str, Any]:
        try:
            return _parse(config)
        except (ValueError, RecursionError) as error:
            raise CorruptError(f"The config in {self._source.location} is damaged: {error}. Pass --config.") from None

    def for_peft(self) -> Files:
        named, adapters = self._named, self._note.adapters
        if not adapters:
            raise UnsupportedError(
                f"{self._path} was saved without an adapter's config. Export a whole model to hf. If it has adapters, "
                "restore it into the PeftModel, save that, and export the result."
            )
        # PEFT loads whatever its file has under the module's own names, though it would not have saved it.
        owned = {name for adapter in adapters.values() for name in adapter.names.values()}
        prefix = "" if any(name.startswith("base_model.") for name in owned | named.keys()) else PREFIX
        # A `Trainable` has a frozen parameter only if that has been trained.
        trained = (True,) if self._note.frozen is None else (True, False)
        beside = {
            prefix + name: item
            for name, item in named.items()
            if name not in owned and (item.stored.requires_grad in trained or name.endswith(_STATISTICS))
            if not any(item.stored == named[other].stored for other in owned & named.keys())
        }
        files: dict[str, Named] = {}
        others = self._files()
        present = {name: found for name, found in adapters.items() if not named.keys().isdisjoint(found.names.values())}
        for name, adapter in present.items():
            if adapter.is_computed or not adapter.config:
                raise UnsupportedError(
                    f"Only PEFT can write the file of the adapter {name}. Restore it, and call save_pretrained()."
                )
            if missing := [key for key in adapter.names.values() if key not in named]:
                raise MismatchError(f"The selection leaves out a part of the adapter {name}: {log.some(missing, 3)}.")
            is_main = len(present) == 1 or name == "default" or adapter.is_at_top
            below = "" if is_main else f"{name}/"
            tensors = beside | {theirs: named[ours] for theirs, ours in adapter.names.items()}
            files[self._checked(f"{below}adapter_model.safetensors")] = weights.ordered(tensors)
            others[below + ADAPTER_CONFIG] = adapter.config
        if not files:
            raise MismatchError(f"The selection has no tensor of the adapters of {self._path}.")
        return files, others

    def _files(self) -> dict[str, bytes]:
        """The configs, and the tokenizer's files."""
        found: dict[str, bytes] = {}
        for path in self._tokenizers:
            node = next(iter(tree.find(self._source.tree(), paths.split(path))), None)
            stored = {name: item for name, item in tree.children(node) or () if isinstance(item, Stored)}
            files = {str(name): self._tensors.load(item).numpy().tobytes() for name, item in stored.items()}
            if any(found.get(name, data) != data for name, data in files.items()):
                raise MismatchError(f"A folder holds one tokenizer. Skip all but one of {log.some(self._tokenizers)}.")
            found |= files
        if isinstance(self._source, NativeSource):
            found |= hub.trainers_files(self._source.store, configs=not self._note.adapters)
        return {self._checked(name): data for name, data in (found | self._note.files).items()}

    def _checked(self, name: str) -> str:
        if not _FILE.fullmatch(name):
            raise UnsupportedError(f"{self._source.location} names the file {name[:200]!r}, which no export may have.")
        return name
