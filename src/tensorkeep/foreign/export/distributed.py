"""A folder that `torch.distributed.checkpoint` loads, on any number of ranks."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensorkeep.errors import UnsupportedError
from tensorkeep.foreign import locate, names
from tensorkeep.foreign.export.archive import Archive, Tensor
from tensorkeep.foreign.export.feed import Feed
from tensorkeep.foreign.export.output import new_file
from tensorkeep.format import paths, tree
from tensorkeep.format.tree import Tree
from tensorkeep.state.renaming import parameters, rename_parameters

FILES = re.compile(r".*\.distcp|.*\.metadata")
_DATA = "__0_0.distcp"

Place = tuple[str | int, ...]


def without_entries(values: Tree, stored: Tree) -> Tree:
    """`set_state_dict` knows a parameter by its name in its module. `stored` has the modules that were left out too."""
    prefixes = [f"{paths.dotted(keys)}." for keys, _ in names.state_dicts(stored)]

    def shorten(optimizer: Tree) -> Tree:
        members = parameters(optimizer)
        for prefix in sorted(prefixes, key=len, reverse=True):
            if all(type(name) is str and name.startswith(prefix) for name in members):
                return rename_parameters(optimizer, {name: name.removeprefix(prefix) for name in members})
        return optimizer

    shortened: Tree = names.each_optimizer(values, shorten)
    return shortened


def _is_opened(node: Any) -> bool:
    """DCP looks into every dict, and into lists that hold dicts or tensors. Anything else is one item."""
    if isinstance(node, list):
        return any(isinstance(item, Tensor | torch.Tensor) or _is_opened(item) for item in node)
    return isinstance(node, dict)


def _flatten(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if not _is_opened(node):
        yield place, node
        return
    for key, item in tree.children(node) or ():
        yield from _flatten(item, (*place, str(key) if isinstance(node, dict) else int(str(key))))


class Plan:
    def __init__(self, values: Tree) -> None:
        self._parts: dict[str, tuple[Place, Any, Archive]] = {}
        for place, value in _flatten(values):
            if (name := paths.dotted(place)) in self._parts:
                raise UnsupportedError(f"DCP joins keys with dots, and two values would be called {name}. Skip one.")
            self._parts[name] = place, value, Archive(value)
        self.items = [item for _, _, archive in self._parts.values() for item in archive.items]

    def write(self, folder: Path, feed: Feed) -> None:
        # The index is a pickle of these very classes. They take a second to import.
        from torch.distributed.checkpoint import metadata as dcp
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        described: dict[str, Any] = {}
        storage = {}
        with new_file(folder / _DATA) as file:
            for name, (_, value, archive) in self._parts.items():
                start, index = file.tell(), dcp.MetadataIndex(name)
                archive.write(file, feed)
                described[name] = dcp.BytesStorageMetadata()
                if isinstance(value, Tensor) or (isinstance(value, torch.Tensor) and value.layout == torch.strided):
                    like = value.item if isinstance(value, Tensor) else value
                    shape = torch.Size(value.item.stored.shape) if isinstance(value, Tensor) else value.shape
                    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
                    described[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(like.dtype), shape, [chunk])
                    index = dcp.MetadataIndex(name, chunk.offsets, 0)
                storage[index] = _StorageInfo(_DATA, start, file.tell() - start)
        places = {name: place for name, (place, _, _) in self._parts.items()}
        with new_file(folder / locate.DCP_INDEX) as file:
            pickle.dump(dcp.Metadata(described, places, storage, dcp.StorageMeta(), "1.0.0"), file, protocol=4)
