"""Each value as one byte, which picks from a codebook that is fitted to the tensor's quantiles."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkeep.format.boxes import Shape
from tensorkeep.format.codecs.codec import BATCH, Codec, Parts, PartSpecs, as_array, batches

_BUCKETS = 256
_LLOYD_STEPS = 10
_CELLS = 1 << 14


def _parts(shape: Shape, dtype: torch.dtype) -> PartSpecs:
    return {"codebook": ((_BUCKETS,), dtype), "codes": (shape, torch.uint8)}


def _look_up(parts: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    decoded = torch.empty(parts["codes"].shape, dtype=dtype, device="cpu")
    for codes, batch in zip(batches(parts["codes"]), batches(decoded), strict=True):
        torch.index_select(parts["codebook"], 0, codes.int(), out=batch)
    return decoded


def _quantise(tensor: torch.Tensor, bounds: tuple[float, float]) -> Parts:
    flat = as_array(tensor).reshape(-1)
    # These get a code each where they occur: no mean can stand for them, and zeros should stay zeros.
    masks = {
        0.0: flat == 0,
        math.inf: flat == math.inf,
        -math.inf: flat == -math.inf,
        math.nan: np.isnan(flat),
    }
    exact = {value: mask for value, mask in masks.items() if mask.any()}
    ordered = flat[np.isfinite(flat) & ~masks[0.0]]
    ordered.sort()
    firsts, means = _buckets(ordered.astype(np.float64, copy=False), _BUCKETS - len(exact))
    search = _searcher(firsts[1:].astype(flat.dtype))
    codes = torch.empty(tensor.shape, dtype=torch.uint8, device="cpu")
    flat_codes = codes.numpy().reshape(-1)
    for start in range(0, flat.size, BATCH):
        flat_codes[start : start + BATCH] = search(flat[start : start + BATCH])
    codebook = np.zeros(_BUCKETS)
    codebook[: len(means)] = means
    for code, (value, mask) in enumerate(exact.items(), len(means)):
        codebook[code] = value
        flat_codes[mask] = code
    return {"codebook": torch.from_numpy(codebook).to(tensor.dtype), "codes": codes}


def _searcher(edges: NDArray[Any]) -> Callable[[NDArray[Any]], NDArray[np.uint8]]:
    """`edges.searchsorted(values, "right")` by a table of equal cells. Only a cell with an edge needs a search."""
    low, high = edges[[0, -1]] if len(edges) else (0, 0)

    def cells(values: NDArray[Any]) -> NDArray[np.intp]:
        # Whatever rounds or overflows, a greater value never gets a lesser cell.
        with np.errstate(all="ignore"):
            scaled = (values - low) * np.divide(_CELLS, high - low, dtype=values.dtype)
        cell: NDArray[np.intp] = np.fmin(np.fmax(scaled, -1), _CELLS + 1).astype(np.intp) + 1
        return cell

    counts = np.bincount(cells(edges), minlength=_CELLS + 3)
    table = np.where(counts, -1, counts.cumsum()).astype(np.int16)

    def search(values: NDArray[Any]) -> NDArray[np.uint8]:
        found = table.take(cells(values))
        unsure = np.flatnonzero(found < 0)
        found[unsure] = edges.searchsorted(values[unsure], "right")
        return found.astype(np.uint8)

    return search


def _buckets(ordered: NDArray[Any], most: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The least value and the mean of each of at most `most` buckets of sorted values."""
    if np.count_nonzero(ordered[1:] != ordered[:-1]) < most:
        distinct = np.unique(ordered)
        return distinct, distinct
    # Each bucket starts at the first of its equal values, so that equal values share a code.
    starts = np.unique(ordered.searchsorted(ordered[np.arange(most) * len(ordered) // most]))
    for _ in range(_LLOYD_STEPS):
        means = _means(ordered, starts)
        starts = np.unique(np.append(0, ordered.searchsorted((means[:-1] + means[1:]) / 2)))
    return ordered[starts], _means(ordered, starts)


def _means(ordered: NDArray[Any], starts: NDArray[Any]) -> NDArray[Any]:
    stops = np.append(starts[1:], len(ordered))
    means: NDArray[Any] = np.add.reduceat(ordered, starts) / (stops - starts)
    return means.clip(ordered[starts], ordered[stops - 1])


CODEC = Codec(torch.uint8, _parts, _quantise, _look_up, long_chunks=True)
