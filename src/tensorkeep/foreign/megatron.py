"""Megatron-Core's `torch_dist`: a DCP checkpoint with flat keys, and a pickle with all that is not sharded."""

import re

from tensorkeep.foreign.folder import ForeignFolder
from tensorkeep.format.tree import Tree
from tensorkeep.state.megatron import OBJECT_KEY
from tensorkeep.storage.store import Listing

_COMMON = "common.pt"
_OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.")


def is_megatron(listing: Listing) -> bool:
    """For a folder of DCP's."""
    return _COMMON in listing.files and "metadata.json" in listing.files


def read(folder: ForeignFolder, written: Tree) -> Tree:
    """The files do not say which entry a key came from, so its beginning must."""
    common = folder.values(_COMMON)
    entries = dict(common) if isinstance(common, dict) else {}
    for key, value in written.items():
        name = "optimizer" if _OPTIMIZER.match(key) else "model"
        if found := OBJECT_KEY.fullmatch(key):
            # Each is in a list with its replicas on the same rank.
            value = value[0] if isinstance(value, list) and value else value
            name = name if "." in found[1] else found[1]
        if not isinstance(entries.get(name), dict):
            entries[name] = {}
        entries[name][key] = value
    return entries
