"""How a tensor's elements lie in memory. Files have them row by row, but a kernel's rounding depends on the strides.

So a new tensor gets the saved order of dimensions, without gaps. A moment that was laid out like its parameter follows
the live parameter.
"""

from collections.abc import Sequence

import torch

from tensorkeep.format.boxes import Shape


def of(tensor: torch.Tensor) -> Shape | None:
    """The strides of a tensor without gaps that is laid out like this one. `None` for row by row."""
    shape, strides = tensor.shape, tensor.stride()
    if 0 in shape or 0 in strides:
        return None
    if not fit(strides, shape):
        strides = _packed(shape, sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)))
    return None if strides == row_by_row(shape) else strides


def row_by_row(shape: Sequence[int]) -> Shape:
    return _packed(shape, range(len(shape))[::-1])


def _packed(shape: Sequence[int], fastest_first: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def fit(strides: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether these strides give each element a place of its own, and leave no gap."""
    if len(strides) != len(shape) or not all(0 < step < 2**62 for step in strides):
        return False
    count = 1
    for step, length in sorted(zip(strides, shape, strict=True)):
        if length != 1 and step != count:
            return False
        count *= length
    return True
