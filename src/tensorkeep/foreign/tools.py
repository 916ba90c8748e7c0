"""Which tool wrote a checkpoint, and so what its entries and its step are."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tensorkeep.errors import CorruptError
from tensorkeep.foreign import dcp, deepspeed, hub, locate, megatron, names, tensors
from tensorkeep.foreign.folder import ForeignFolder
from tensorkeep.format import tree
from tensorkeep.format.manifest import Count
from tensorkeep.format.notes import Note
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log

_LIGHTNING = {"state_dict": "model", "optimizer_states": "optimizer", "lr_schedulers": "scheduler"}


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds, and the name of the tool that wrote it."""

    tool: str
    entries: Tree
    step: int | None
    # On the entry `model`.
    note: Note | None = None
    # Of DCP's: the values as its caller had nested them.
    as_written: Tree | None = None


def read(folder: ForeignFolder, file: str | None) -> Contents:
    if file is None or file in (locate.LATEST, locate.DCP_INDEX):
        return _folder(folder)
    if file.endswith(".index.json"):
        return Contents("transformers", {"model": folder.sharded(file)}, None)
    return _from_values("safetensors" if file.endswith(".safetensors") else "torch", folder.values(file), folder)


def _from_values(tool: str, values: Any, folder: ForeignFolder) -> Contents:
    if not isinstance(values, dict):
        return Contents(tool, {"value": values}, None)
    if tree.is_optimizer(values):
        return Contents(tool, {"optimizer": values}, None)
    # To DCP, a few tensors with plain names are as likely to be entries.
    if names.is_state_dict(values) and (tool != "dcp" or any("." in key for key in values)):
        return Contents(tool, {"model": values}, None)
    steps = (tensors.number(values.get(key), folder.cursor) for key in ("global_step", "step"))
    step = next((step for step in steps if step is not None), None)
    if "pytorch-lightning_version" in values and "state_dict" in values:
        return Contents("lightning", _lightning(values), step)
    return Contents(tool, dict(values), step)


def _numbered(kind: str, number: int) -> str:
    return f"{kind}_{number}" if number else kind


def _lightning(values: Tree) -> Tree:
    entries: Tree = {}
    for key, kind in _LIGHTNING.items():
        found = values.get(key, [])
        entries |= {_numbered(kind, at): item for at, item in enumerate(found if isinstance(found, list) else [found])}
    rest = {key: value for key, value in values.items() if key not in _LIGHTNING and key not in entries}
    # Sharded checkpoints have their optimizers as optimizer_0 and so on.
    return entries | {"optimizer" if key == "optimizer_0" else key: value for key, value in rest.items()}


def _folder(folder: ForeignFolder) -> Contents:
    if locate.is_dcp(folder.listing):
        written = dcp.read(folder)
        if not megatron.is_megatron(folder.listing):
            return replace(_from_values("dcp", written, folder), as_written=written)
        values = megatron.read(folder, written)
        return Contents("megatron", values, tensors.number(values.get("iteration"), folder.cursor), as_written=written)
    entries, step = _deepspeed(folder)
    tool = "deepspeed" if entries else "accelerate" if "random_states_0.pkl" in folder.listing.files else "transformers"
    for entry, match in _components(folder).items():
        if entry not in entries:
            entries[entry] = _component(folder, match)
    if locate.TRAINER_STATE in folder.listing.files:
        with folder.text(locate.TRAINER_STATE) as text:
            # Its logs may hold NaN, which only Python's own parser takes.
            step = msgspec.convert(json.loads(text)["global_step"], Count, strict=False)
    note = hub.describe(folder, entries) if tool == "transformers" else None
    return Contents(tool, entries, tensors.number(step, folder.cursor), note)


def _deepspeed(folder: ForeignFolder) -> tuple[Tree, Any]:
    if locate.is_deepspeed(folder.listing):
        return deepspeed.read(folder)
    if locate.LATEST not in folder.listing.files:
        return {}, None
    with folder.text(locate.LATEST) as text:
        if not text.strip():
            raise ValueError("it is empty, and should name a folder beside it. Pass the path of that folder")
        tag = folder.child(text.strip())
    if any(tag.listing):
        return deepspeed.read(tag)
    missing = f"{tag.store.location}, which the file {locate.LATEST} names, is missing"
    if "model" not in _components(folder):
        raise CorruptError(missing)
    log.warn(f"{missing}. The weights beside that file are read, without an optimizer.")
    return {}, None


def _components(folder: ForeignFolder) -> dict[str, re.Match[str]]:
    """The file or folder for each entry. An index goes before its shards, and safetensors before pickles."""

    def order(match: re.Match[str]) -> tuple[bool, ...]:
        return bool(match["shard"]), match["kind"] == "adapter_model", match["suffix"] != "safetensors"

    found: dict[tuple[str, int], re.Match[str]] = {}
    for match in sorted(locate.components(folder.listing), key=lambda match: (order(match), match[0])):
        kind = "model" if match["kind"].endswith("model") else match["kind"]
        found.setdefault((kind, int(match["number"] or 0)), match)
    return {_numbered(*key): match for key, match in sorted(found.items())}


def _component(folder: ForeignFolder, match: re.Match[str]) -> Any:
    name = match[0]
    if match["shard"]:
        raise CorruptError(f"{folder.store.location}/{name.replace(match['shard'], '')}.index.json is missing")
    if match["index"]:
        return folder.sharded(name)
    if match["suffix"]:
        return folder.values(name)
    inner = folder.child(name)
    if locate.is_deepspeed(inner.listing):
        return deepspeed.read(inner)[0]["model"]
    values = dcp.read(inner)
    # Accelerate puts the one thing in such a folder under a key that says again what it is.
    return next(iter(values.values())) if len(values) == 1 else values
