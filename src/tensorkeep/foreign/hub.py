"""What a folder of Transformers or PEFT has beside its weights: configs, a tokenizer and further adapters."""

import re
from collections.abc import Iterable

from tensorkeep.errors import CorruptError
from tensorkeep.foreign import locate, regions
from tensorkeep.foreign.folder import ForeignFolder
from tensorkeep.format.notes import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Adapter, Note
from tensorkeep.format.tree import Tree
from tensorkeep.storage.store import Readable

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TOKENIZER = re.compile(
    r"(.*(tokenizer|vocab|processor_config).*|special_tokens_map|added_tokens|chat_template|tekken|normalizer)\.json"
    r"|(byte_maps|emoji|word_shape|word_pronunciation)\.json|(vocab|merges|dict)\.txt|bpe\.codes|chat_template\.jinja"
    r"|(tokenizer|tiktoken|spiece|spm|sentencepiece).*\.model|.*\.(spm|tiktoken|tokenizer)"
)
_TEMPLATES = "additional_chat_templates"


def describe(folder: ForeignFolder, entries: Tree) -> Note | None:
    """The note on `model`. Adapters in folders within are added to that entry, each under its folder's name."""
    files = folder.listing.files
    kinds = {match["kind"] for match in locate.components(folder.listing) if match["kind"].endswith("model")}
    if kinds - {"adapter_model"}:
        found = _read(folder, (CONFIG, GENERATION_CONFIG))
        return Note(files=found, is_hub_layout=True) if CONFIG in found else None
    weights = entries.get("model", {})
    if not isinstance(weights, dict) or (kinds and ADAPTER_CONFIG not in files):
        return None
    inner = locate.adapters(folder.store, folder.listing)
    adapters = {}
    if kinds:
        # PEFT calls an adapter's folder by its name, unless that is "default".
        name = folder.store.location.rstrip("/").rpartition("/")[2]
        adapters["default" if name in inner else name] = _adapter(folder, weights, "")
    for name in inner:
        child = folder.child(name)
        file = next((file for file in _ADAPTER_FILES if file in child.listing.files), None)
        if file and name not in adapters and isinstance(values := child.values(file), dict):
            adapters[name] = _adapter(child, values, f"{name}.")
            entries["model"] = weights = weights | {f"{name}.{key}": item for key, item in values.items()}
    return Note(adapters=adapters, is_hub_layout=True) if adapters else None


def _adapter(folder: ForeignFolder, weights: Tree, prefix: str) -> Adapter:
    config = _read(folder, [ADAPTER_CONFIG]).get(ADAPTER_CONFIG, b"")
    return Adapter(config, {str(key): f"{prefix}{key}" for key in weights})


def tokenizer(folder: ForeignFolder) -> dict[str, bytes]:
    found = _read(folder, filter(_TOKENIZER.fullmatch, folder.listing.files))
    if _TEMPLATES in folder.listing.folders:
        inner = folder.child(_TEMPLATES)
        found |= {f"{_TEMPLATES}/{name}": data for name, data in _read(inner, inner.listing.files).items()}
    return found


def trainers_files(store: Readable, *, configs: bool) -> dict[str, bytes]:
    """What a `Trainer` has written beside the values of one of our checkpoints."""
    with regions.Cursor() as cursor:
        if locate.TRAINER_STATE not in (folder := ForeignFolder(store, cursor)).listing.files:
            return {}
        return tokenizer(folder) | _read(folder, (CONFIG, GENERATION_CONFIG) * configs)


def _read(folder: ForeignFolder, names: Iterable[str]) -> dict[str, bytes]:
    """The weights can be had without these, so one that is damaged counts as missing."""
    found = {}
    for name in filter(folder.listing.files.__contains__, names):
        try:
            file = folder.file(name)
            with regions.parsing(file.where):
                found[name] = regions.contents(file, file.where, folder.cursor)
        except CorruptError:
            continue
    return found
