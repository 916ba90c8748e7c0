"""The model as it is stored, and the weight files that `save_pretrained` would have written."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from tensorkeep.compat import sharding, transformers
from tensorkeep.state import wrappers
from tensorkeep.state.kinds.trainable import Trainable
from tensorkeep.state.leaves import is_dense, tie_key
from tensorkeep.state.modules import ModuleView, with_state_dict

Tensors = dict[str, torch.Tensor]

# Those whose layout on the Hub is known to need copies of their tensors.
_kept_as_in_memory: WeakSet[nn.Module] = WeakSet()


class WeightFiles:
    """The tensors of the safetensors files that were about to be written below `folder`, for one save."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By the file's path within the folder.
        self.files: dict[str, Tensors] = {}
        # Under FSDP2, the whole weights. They are empty on all ranks but the first.
        self._gathered: Tensors | None = None

    def collecting(self) -> AbstractContextManager[None]:
        return transformers.intercepting(self._write, _convert)

    def _write(self, write: Callable[..., None], tensors: Tensors, filename: Any, metadata: Any = None) -> None:
        path = Path(os.path.abspath(filename))
        is_plain = all(type(tensor) in sharding.PLAIN and is_dense(tensor) for tensor in tensors.values())
        if tensors and is_plain and path.is_relative_to(self._folder) and metadata in (None, {"format": "pt"}):
            self.files[path.relative_to(self._folder).as_posix()] = dict(tensors)
        else:
            write(tensors, filename, metadata)

    def note_gathered(self, model: nn.Module, gathered: Tensors) -> None:
        """Gathering gives a tied weight once for each name. This ties them again, in place."""
        first: dict[int, torch.Tensor] = {}
        for key, live in ModuleView(model).values.items() if gathered else ():
            gathered[key] = first.setdefault(id(live), gathered[key])
        self._gathered = dict(gathered)

    def model_to_store(self, model: nn.Module) -> nn.Module | Trainable:
        """With the gathered weights in place of the shards, so that they are stored once."""
        entry = as_entry(model)
        if self._gathered is None or entry is not model:
            return entry
        values = ModuleView(model).values
        for key in [key for key, live in values.items() if sharding.is_dtensor(live)]:
            if self._gathered:
                values[key] = nn.Parameter(self._gathered[key], values[key].requires_grad)
            else:
                del values[key]
        return with_state_dict(model, values)


def as_entry(model: nn.Module) -> nn.Module | Trainable:
    """Adapters go without their base, as PEFT saves them."""
    return Trainable(model) if transformers.saves_only_adapters(wrappers.unwrap(model)) else model


def _convert(convert: Callable[[nn.Module, Tensors], Tensors], model: nn.Module, values: Tensors) -> Tensors:
    """The Hub's layout, unless it splits or joins tensors. `from_pretrained` also reads the layout of the memory."""
    if model in _kept_as_in_memory:
        return values
    converted, live = convert(model, dict(values)), set(map(tie_key, values.values()))
    copies = {key for key, tensor in converted.items() if tie_key(tensor) not in live}
    # Where a tensor changes under one name, a reader could not tell the two layouts apart.
    if copies and copies.isdisjoint(values):
        _kept_as_in_memory.add(model)
        return values
    return converted
