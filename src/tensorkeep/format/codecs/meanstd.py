"""Each row as its mean, its standard deviation, and its normalised values in float16."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkeep.format.boxes import Shape
from tensorkeep.format.codecs.codec import BATCH, Codec, Parts, PartSpecs


def _parts(shape: Shape, dtype: torch.dtype) -> PartSpecs:
    rows = (shape[:-1], dtype)
    return {"mean": rows, "std": rows, "bounds": ((2,), dtype), "values": (shape, torch.float16)}


def _row_batches(rows: NDArray[Any]) -> Iterator[slice]:
    step = max(1, BATCH // rows.shape[1])
    return (slice(start, start + step) for start in range(0, len(rows), step))


def _normalise(tensor: torch.Tensor, bounds: tuple[float, float]) -> Parts:
    rows = tensor.numpy().reshape(-1, tensor.shape[-1])
    mean, std = np.empty((2, len(rows), 1), rows.dtype)
    values = torch.empty(rows.shape, dtype=torch.float16, device="cpu")
    for batch in _row_batches(rows):
        wide = rows[batch].astype(np.float64)
        finite = np.isfinite(wide)
        count = np.maximum(finite.sum(1, keepdims=True), 1)
        mean[batch] = np.where(finite, wide, 0).sum(1, keepdims=True) / count
        wide -= mean[batch]
        std[batch] = np.sqrt(np.square(np.where(finite, wide, 0)).sum(1, keepdims=True) / count)
        # Never zero: a constant row must divide, and an infinity in it must multiply back.
        std[batch] = np.maximum(std[batch], np.finfo(rows.dtype).smallest_normal)
        values[batch] = torch.from_numpy(wide / std[batch])
    return {
        "mean": torch.from_numpy(mean.reshape(tensor.shape[:-1])),
        "std": torch.from_numpy(std.reshape(tensor.shape[:-1])),
        "bounds": torch.tensor(bounds, dtype=tensor.dtype, device="cpu"),
        "values": values.reshape(tensor.shape),
    }


def _denormalise(parts: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    values = parts["values"].reshape(-1, parts["values"].shape[-1])
    mean, std = (parts[name].numpy().reshape(-1, 1) for name in ("mean", "std"))
    low, high = parts["bounds"].tolist()
    rows = np.empty(values.shape, mean.dtype)
    for batch in _row_batches(rows):
        wide = values[batch].double().numpy() * std[batch] + mean[batch]
        # Rounding must not carry a value to infinity, or a variance below zero.
        rows[batch] = np.where(np.isfinite(wide), wide.clip(low, high), wide)
    return torch.from_numpy(rows).reshape(parts["values"].shape)


CODEC = Codec(torch.float16, _parts, _normalise, _denormalise, by_rows=True)
