"""Transformers' tokenizers and processors. Each is stored as its files, for an export. A restore only compares it."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.compat import hub
from tensorkeep.format import paths
from tensorkeep.format.paths import Keys
from tensorkeep.state import wrappers
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.selection import HOLE

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching

_SETTINGS = (
    *("vocab_size", "added_tokens_decoder", "special_tokens_map", "chat_template", "model_max_length"),
    *("padding_side", "truncation_side", "add_bos_token", "add_eos_token", "init_kwargs"),
)


class _Saved(NamedTuple):
    stamp: str
    # Tensors of bytes, which one rank writes and the next checkpoint shares.
    files: dict[str, torch.Tensor]
    vocabulary: str


# By tokenizer. Writing one takes longer than all the rest of a save of adapters.
_known = WeakIdKeyDictionary()


class TokenizerKind(Kind):
    is_optional = True

    def matches(self, value: Any) -> bool:
        return wrappers.is_a(value, *hub.TOKENIZERS)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        stamp = _stamp(value)
        if value not in _known or _known[value].stamp != stamp:
            files = _files(value)
            # `save_pretrained` may add to the settings.
            _known[value] = _Saved(_stamp(value), files, _vocabulary(value))
        capture.note(keys, vocabulary=_known[value].vocabulary)
        return _known[value].files

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        matching.self_checked.append(path := paths.join(keys))
        if stored is HOLE:
            # A pattern that names it is no mistake.
            matching.is_excluded(keys)
            return lambda: live
        matching.report.matched += 1
        if (note := matching.notes.get(path)) and note.vocabulary not in (None, _vocabulary(live)):
            matching.report.changed[path] = "another vocabulary"
        return lambda: live


def _stamp(value: Any) -> str:
    settings = [
        [getattr(part, name, None) for name in _SETTINGS] for part in (value, getattr(value, "tokenizer", None))
    ]
    return repr([settings, None if wrappers.is_a(value, hub.TOKENIZERS[0]) else value])


def _vocabulary(value: Any) -> str:
    tokenizer = getattr(value, "tokenizer", value)
    tokens = sorted(tokenizer.get_vocab().items()) if hasattr(tokenizer, "get_vocab") else []
    return xxhash.xxh3_64_hexdigest(ascii(tokens).encode())


def _files(value: Any) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        value.save_pretrained(folder)
        found = {path.relative_to(folder).as_posix(): path for path in sorted(Path(folder).rglob("*"))}
        return {name: _tensor(path.read_bytes()) for name, path in found.items() if path.is_file()}


def _tensor(data: bytes) -> torch.Tensor:
    # In memory of torch's own. A mark for a rescue would copy any other at each step.
    return torch.tensor(np.frombuffer(data, np.uint8), device="cpu")
