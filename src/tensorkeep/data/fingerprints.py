"""A quick digest of samples, which tells whether reading a pass again has given the same ones."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from tensorkeep.format.tree import SCALARS

_LEAVES = 24
_ITEMS = 8
_ELEMENTS = 64
_DEPTH = 5
# webdataset names the file that a sample came from, which may lie elsewhere on another machine.
_PLACES = ("__url__", "__local_path__")


def fingerprint(samples: list[Any]) -> int:
    """Of the first values of the last samples. Objects of other classes are passed over."""
    return xxhash.xxh32_intdigest(b"|".join(islice(_leaves(samples[::-1], _DEPTH), _LEAVES)))


def _leaves(value: Any, depth: int) -> Iterator[bytes]:
    if type(value) in SCALARS:
        yield ascii(value[:_ELEMENTS] if isinstance(value, str | bytes) else value).encode()
    elif isinstance(value, np.ndarray | np.number):
        yield b"" if value.dtype.hasobject else value.flat[:_ELEMENTS].tobytes()
    elif type(value) is torch.Tensor:
        if value.is_cpu and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
            yield ascii(value.flatten()[:_ITEMS].tolist()).encode()
    elif depth and isinstance(value, Mapping | list | tuple):
        parts = (value[key] for key in value if key not in _PLACES) if isinstance(value, Mapping) else value
        for part in islice(parts, _ITEMS):
            yield from _leaves(part, depth - 1)
