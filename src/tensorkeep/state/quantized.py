"""Which stored tensors are codes or scales of quantized values, so that neither means anything without the other.

Most libraries store them as plain tensors side by side, so names and dtypes are all there is to go by.
"""

import re
from collections import defaultdict

import torch

from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree

_SCALE = re.compile(r"scale|absmax|amax|zero|qmap|quant_map|codebook|centroid|offset|(?<![a-z])(scb|lut|mins?)$", re.I)
# Codes that are packed into wide integers, and the zero points of fake quantization.
_PACKED = re.compile(r"weight|packed|zero|code|qdata|_q$", re.I)


def places(stored: Tree) -> set[Keys]:
    """The places of the dense tensors that are such codes or scales."""
    tensors = {keys: leaf for keys, leaf in tree.leaves(stored) if isinstance(leaf, Stored)}
    parts = {keys: tuple(part for key in keys for part in paths.text(key).split(".")) for keys in tensors}
    by_parts = {found: keys for keys, found in parts.items()}
    by_layer, by_key = defaultdict[Keys, list[Keys]](list), defaultdict[object, list[Keys]](list)
    found: set[Keys] = set()
    for keys, tensor in tensors.items():
        if _may_be_codes(tensor, parts[keys][-1]):
            by_layer[parts[keys][:-1]].append(keys)
            by_key[keys[-1]].append(keys)
            if not tensor.dtype.is_floating_point and len(tensor.shape) > 1:
                found.add(keys)
    for keys, (*layer, name) in parts.items():
        if _SCALE.search(name):
            # As `fc.weight_scale` lies beside `fc.weight`, and `fc.weight.absmax` below it, whatever its dtype.
            above = by_parts.get(tuple(layer))
            codes = by_layer[tuple(layer)] + ([above] if above else [])
        else:
            # As in {"codes": {"fc": ...}, "scales": {"fc": ...}}.
            codes = by_key[keys[-1]] if len(keys) > 1 and _SCALE.search(paths.text(keys[-2])) else []
        found.update([keys, *codes] if codes else [])
    return found


def _may_be_codes(tensor: Stored, name: str) -> bool:
    dtype = tensor.dtype
    if dtype.itemsize == 1 and tensor.shape:
        return dtype != torch.bool
    return not (dtype.is_floating_point or dtype.is_complex) and bool(_PACKED.search(name))
