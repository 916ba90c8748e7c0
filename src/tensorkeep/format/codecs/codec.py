"""What a lossy codec consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from tensorkeep.format.boxes import Shape

Parts = dict[str, torch.Tensor]
# The shape and dtype of each part. Wider dtypes come first, so parts laid end to end stay aligned.
PartSpecs = dict[str, tuple[Shape, torch.dtype]]

# Elements worked on at a time, so that temporaries stay in the cache.
BATCH = 1 << 16


@dataclass(frozen=True)
class Codec:
    """It sees only contiguous floating tensors on the CPU whose parts are smaller than they are."""

    # Of the last part, which has the tensor's shape.
    dtype: torch.dtype
    parts: Callable[[Shape, torch.dtype], PartSpecs]
    # Is also given the tensor's least and greatest finite value.
    encode: Callable[[torch.Tensor, tuple[float, float]], Parts]
    decode: Callable[[Mapping[str, torch.Tensor], torch.dtype], torch.Tensor]
    # Larger values are refused. By default, those whose sums of squares overflow float64.
    largest: float = 1e140
    # Whether a chunk is cut where the tensor's rows end, or encoded as one row.
    by_rows: bool = False
    # For a codec that stores a table with each chunk.
    long_chunks: bool = False


def batches(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return torch.split(tensor.reshape(-1), BATCH)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.itemsize == 2 else tensor).numpy()
