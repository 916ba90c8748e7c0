"""A stored tree as other tools want it: in the dtype asked for, with only the types that torch loads safely."""

import datetime as dt
import re
from collections import Counter, OrderedDict
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorkeep.engine.read import restore
from tensorkeep.engine.read.source import Source
from tensorkeep.foreign.export.prefetch import OutputTensor
from tensorkeep.format import composite, dtypes, paths, tree, typed
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.state.allocate import CPU
from tensorkeep.state.renaming import parameters, rename_parameters
from tensorkeep.state.selection import HOLE

_SAFE = (type(None), bool, float, complex, str, torch.Size, torch.dtype, torch.device)
# The longest int that the safe unpickler has an opcode for.
_INT_BITS = 2032
_NARROW = {dtype for dtype in dtypes.NAMES if dtype.itemsize == 1} - {torch.bool}
_SCALE = re.compile(r"(^|_)(scales?|SCB)($|_)")


def with_tensors(stored: Tree, dtype: torch.dtype | None) -> Tree:
    """With an `OutputTensor` for each handle. An optimizer's state is not cast: counts and squares need their range."""
    # Tied tensors are one object, which a pickle keeps so.
    tensor = cache(OutputTensor)

    uncast: list[str] = []

    def convert(node: Any, keys: Keys, dtype: torch.dtype | None) -> Any:
        if isinstance(node, Stored):
            return tensor(node, dtype if dtype and node.dtype.is_floating_point else node.dtype)
        if (items := tree.children(node)) is None:
            return None if node is HOLE else node
        is_optimizer = isinstance(node, dict) and ("param_groups" in node or _has_only_state(node))
        dtype = None if is_optimizer else dtype
        kept = _quantized(node) if dtype and isinstance(node, dict) else {}
        uncast.extend(paths.join((*keys, key)) for key in kept if node[key].dtype.is_floating_point)
        return tree.like(node, [(k, convert(item, (*keys, k), None if k in kept else dtype)) for k, item in items])

    converted: Tree = convert(typed.plain(stored), (), dtype)
    if uncast:
        log.warn(f"Not cast, since they are quantized weights and their scales: {log.some(uncast, 5)}.")
    return converted


def _quantized(node: Tree) -> dict[str, None]:
    """The names of weights of one byte that have scales beside them, and of those scales."""
    names = [key for key, item in node.items() if type(key) is str and isinstance(item, Stored)]
    narrow = {key: key.rpartition(".")[0] for key in names if node[key].dtype in _NARROW}
    layers, scales = set(narrow.values()), {}
    for key in names:
        layer, _, last = key.rpartition(".")
        if layer in narrow or last.endswith("_scale_inv") or (layer in layers and _SCALE.search(last)):
            scales[key] = layer
    scaled = set(scales.values())
    return dict.fromkeys([*(key for key, layer in narrow.items() if layer in scaled), *scales])


def _has_only_state(node: Tree) -> bool:
    state = node.get("state")
    return len(node) == 1 and isinstance(state, dict) and all(isinstance(item, dict) for item in state.values())


def by_position(optimizer: Tree) -> Tree:
    members = dict.fromkeys(parameters(optimizer))
    return rename_parameters(optimizer, {name: position for position, name in enumerate(members)})


def simplified(values: Tree, source: Source) -> Tree:
    """With what `weights_only=True` refuses turned into the nearest thing that it takes, and a warning of that."""
    changed: dict[str, None] = {}

    def convert(node: Any, keys: Keys) -> Any:
        kind = type(node)
        if kind in _SAFE or kind is OutputTensor or (kind is int and node.bit_length() < _INT_BITS):
            return node
        if kind in (bytes, bytearray):
            # Empty bytes are pickled as a call that is not allowed.
            return node or bytearray()
        if kind in (dict, OrderedDict, Counter):
            return tree.like(node, [(convert(key, keys), convert(item, (*keys, key))) for key, item in node.items()])
        if kind in (list, tuple, set):
            return kind(convert(item, (*keys, at)) for at, item in enumerate(node))
        if isinstance(node, Composite):
            node = restore.load(source, node, CPU)
            if isinstance(node, torch.Tensor):
                return node
        changed[f"{paths.join(keys)} ({type(node).__name__})"] = None
        plainer = _plainer(node)
        return plainer if isinstance(plainer, torch.Tensor) else convert(plainer, keys)

    simple: Tree = convert(values, ())
    if changed:
        log.warn(f"Exported as plainer types, which torch.load takes safely: {log.some(list(changed))}.")
    return simple


def _plainer(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if isinstance(value, np.ndarray | np.generic):
        return str(value) if value.dtype.char in "gG" else value.tolist()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if taken := composite.take_apart(value):
        return taken.about["state"]
    if isinstance(value, frozenset):
        return tuple(value)
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if isinstance(value, int):
        return hex(value)
    if isinstance(value, range):
        return value.start, value.stop, value.step
    return list(value) if isinstance(value, tree.SEQUENCES) else str(value)
