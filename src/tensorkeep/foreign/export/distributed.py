"""A folder that `torch.distributed.checkpoint` loads, on any number of ranks."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensorkeep.compat import serialization
from tensorkeep.errors import UnsupportedError
from tensorkeep.foreign import locate, names
from tensorkeep.foreign.export.archive import Archive
from tensorkeep.foreign.export.output import new_file
from tensorkeep.foreign.export.prefetch import Feed, OutputTensor
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state.renaming import parameters, rename_parameters

FILES = re.compile(r".*\.distcp|.*\.metadata")
_DATA = "__0_0.distcp"


def without_entries(values: Tree, stored: Tree) -> Tree:
    """`set_state_dict` knows a parameter by its name in its module. `stored` has the modules that were left out too."""
    modules = {f"{paths.dotted(keys)}.": module for keys, module in names.state_dicts(stored)}

    def shorten(optimizer: Tree) -> Tree:
        members = parameters(optimizer)
        for prefix in sorted(modules, key=len, reverse=True):
            # From `get_state_dict` they have no entry, and a module may have a child that is called like its entry.
            if all(type(name) is str and name.startswith(prefix) and name not in modules[prefix] for name in members):
                return rename_parameters(optimizer, {name: name.removeprefix(prefix) for name in members})
        return optimizer

    shortened: Tree = names.each_optimizer(values, shorten)
    return shortened


def _is_opened(node: Any) -> bool:
    """DCP looks into every dict, and into lists that hold dicts or tensors. Anything else is one item."""
    if isinstance(node, list):
        return any(isinstance(item, OutputTensor | torch.Tensor) or _is_opened(item) for item in node)
    return isinstance(node, dict)


def _flatten(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if not _is_opened(node):
        yield keys, node
        return
    for key, item in tree.children(node) or ():
        yield from _flatten(item, (*keys, str(key) if isinstance(node, dict) else int(str(key))))


class DcpFolder:
    """An archive for each of the flattened values, by its dotted name. One thread makes and writes it."""

    def __init__(self, values: Tree) -> None:
        self._archives: dict[str, tuple[Keys, Any, Archive]] = {}
        for keys, value in _flatten(values):
            if (name := paths.dotted(keys)) in self._archives:
                raise UnsupportedError(f"DCP joins keys with dots, and two values would be called {name}. Skip one.")
            self._archives[name] = keys, value, Archive(value)
        self.items = [item for _, _, archive in self._archives.values() for item in archive.items]

    def write(self, folder: Path, feed: Feed) -> None:
        # The index is a pickle of these very classes. They take a second to import.
        from torch.distributed.checkpoint import metadata as dcp

        described: dict[str, Any] = {}
        storage = {}
        with new_file(folder / _DATA) as file:
            for name, (_, value, archive) in self._archives.items():
                start, index = file.tell(), dcp.MetadataIndex(name)
                archive.write(file, feed)
                described[name] = dcp.BytesStorageMetadata()
                if isinstance(value, OutputTensor) or (
                    isinstance(value, torch.Tensor) and value.layout == torch.strided
                ):
                    shape = torch.Size(value.stored.shape) if isinstance(value, OutputTensor) else value.shape
                    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
                    described[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(value.dtype), shape, [chunk])
                    index = dcp.MetadataIndex(name, chunk.offsets, 0)
                storage[index] = serialization.dcp_location(_DATA, start, file.tell() - start)
        places = {name: keys for name, (keys, _, _) in self._archives.items()}
        metadata = dcp.Metadata(described, places, storage, dcp.StorageMeta())
        # Older versions of torch have no such argument.
        metadata.version = "1.0.0"
        with new_file(folder / locate.DCP_INDEX) as file:
            pickle.dump(metadata, file, protocol=4)
