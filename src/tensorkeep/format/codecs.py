"""The lossy codecs: a tensor to a few smaller dense tensors, its parts, and back.

Equal tensors give equal parts, whatever the number of threads, and no generator is drawn from.
NaN and infinities come back where they were.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorkeep.errors import CorruptError, UnsupportedError

CODECS = ("float16", "meanstd_float16", "quantile_8bit")

Parts = dict[str, torch.Tensor]
# The shape and dtype of each part. Wider dtypes come first, so parts laid end to end stay aligned.
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]

_LOSSY_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BUCKETS = 256
_LLOYD_STEPS = 10
_CELLS = 1 << 14
# Elements worked on at a time, so that temporaries stay in the cache.
_BLOCK = 1 << 16
# Sums of squares of larger values overflow float64.
_LARGEST = 1e140


def check(codec: object) -> None:
    if codec not in CODECS:
        raise ValueError(f"There is no codec {codec!r}. Choose from: {', '.join(CODECS)}.")


def layout(codec: str, shape: Sequence[int], dtype: torch.dtype) -> Layout:
    """The parts that `encode` gives for any tensor of this shape and dtype."""
    check(codec)
    shape = tuple(shape)
    untouched: Layout = {"values": (shape, dtype)}
    if dtype not in _LOSSY_DTYPES:
        return untouched
    parts: Layout = {"values": (shape, torch.float16)}
    if codec == "meanstd_float16":
        rows = (shape[:-1], dtype)
        parts = {"mean": rows, "std": rows, "bounds": ((2,), dtype), **parts}
    elif codec == "quantile_8bit":
        parts = {"codebook": ((_BUCKETS,), dtype), "codes": (shape, torch.uint8)}
    return parts if nbytes(parts) < nbytes(untouched) else untouched


def nbytes(parts: Layout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts.values())


def payload_of(parts: Parts) -> list[memoryview]:
    """The bytes of contiguous CPU parts, to be laid end to end. They share the parts' memory."""
    # A single element counts as contiguous with any stride, but can be viewed as bytes only with stride 1.
    flat = (part.as_strided((part.numel(),), (1,)) for part in parts.values() if part.numel())
    return [part.view(torch.uint8).numpy().data.toreadonly() for part in flat]


def parts_of(payload: memoryview, wanted: Layout) -> Parts:
    """The parts that lie end to end at the start of `payload`, in memory of their own."""
    parts = {}
    for name, (shape, dtype) in wanted.items():
        part = parts[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if part.nbytes:
            part.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(payload, np.uint8, part.nbytes)
        payload = payload[part.nbytes :]
    return parts


def is_lossy(codec: str, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """False for what passes untouched: integers, bools, complex, and whatever would not get smaller."""
    return layout(codec, shape, dtype) != {"values": (tuple(shape), dtype)}


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with its elements in this process's memory, row by row, as they are stored."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def encode(tensor: torch.Tensor, codec: str, where: str = "The tensor") -> Parts:
    """The contiguous CPU parts of a dense tensor, in the order of `layout`.

    A tensor that passes untouched may share memory with its one part. Raises `UnsupportedError`, which
    starts with `where`, if a finite value would overflow or most of the nonzero values would be lost.
    """
    tensor = dense(tensor)
    parts = approximate(tensor, codec, where)
    if is_lossy(codec, tensor.shape, tensor.dtype):
        check_lost(*count_lost(tensor, decode(codec, parts, tensor.dtype)), codec, where)
    return parts


def approximate(tensor: torch.Tensor, codec: str, where: str) -> Parts:
    """`encode` for a contiguous CPU tensor that is a piece of a larger one, whose losses the caller adds up."""
    if not is_lossy(codec, tensor.shape, tensor.dtype):
        return {"values": tensor}
    low, high = _bounds(tensor)
    limit = torch.finfo(torch.float16).max if codec == "float16" else _LARGEST
    if (peak := max(-low, high)) > limit:
        raise _refusal(where, codec, f"it holds a value of size {peak:.6g}, and the limit is {limit:g}")
    if codec == "float16":
        return {"values": tensor.to(torch.float16)}
    return _normalise(tensor, low, high) if codec == "meanstd_float16" else _quantise(tensor)


def check_lost(lost: int, counted: int, codec: str, where: str) -> None:
    if 2 * lost > counted:
        reason = f"{lost / counted:.0%} of its nonzero values would be wiped out, being finer than the codec resolves"
        raise _refusal(where, codec, reason)


def decode(codec: str, parts: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """The tensor of `dtype` that the CPU `parts` stand for. Parts that do not fit are a `CorruptError`."""
    found = {name: (tuple(part.shape), part.dtype) for name, part in parts.items()}
    main = parts.get("codes", parts.get("values"))
    if main is None or found != layout(codec, main.shape, dtype):
        raise CorruptError(f"these are not the parts of a {dtype} tensor in {codec}: {found}")
    if "codebook" in parts:
        decoded = torch.empty(main.shape, dtype=dtype, device="cpu")
        for codes, block in zip(_blocks(main), _blocks(decoded), strict=True):
            torch.index_select(parts["codebook"], 0, codes.int(), out=block)
        return decoded
    return _denormalise(parts) if "mean" in parts else main.to(dtype)


def _refusal(where: str, codec: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{where} cannot be stored as {codec}: {reason}. Use another codec for it, or none.")


def _blocks(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return torch.split(tensor.reshape(-1), _BLOCK)


def _row_blocks(rows: NDArray[Any]) -> Iterator[slice]:
    step = max(1, _BLOCK // rows.shape[1])
    return (slice(start, start + step) for start in range(0, len(rows), step))


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.itemsize == 2 else tensor).numpy()


def _bounds(tensor: torch.Tensor) -> tuple[float, float]:
    """The least and the greatest finite value."""
    low, high = map(float, torch.aminmax(tensor))
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    finite = tensor[tensor.isfinite()]
    return _bounds(finite) if finite.numel() else (0.0, 0.0)


def count_lost(tensor: torch.Tensor, decoded: torch.Tensor) -> tuple[int, int]:
    """How many of the finite, nonzero values are off by more than half their size, and how many there are."""
    lost = counted = 0
    with np.errstate(all="ignore"):
        for old, new in zip(map(_array, _blocks(tensor)), map(_array, _blocks(decoded)), strict=True):
            counts = np.isfinite(old) & (old != 0)
            counted += int(np.count_nonzero(counts))
            lost += int(np.count_nonzero(counts & (np.abs(new - old) > np.abs(old) / 2)))
    return lost, counted


def _normalise(tensor: torch.Tensor, low: float, high: float) -> Parts:
    rows = tensor.numpy().reshape(-1, tensor.shape[-1])
    mean, std = np.empty((2, len(rows), 1), rows.dtype)
    values = torch.empty(rows.shape, dtype=torch.float16, device="cpu")
    for block in _row_blocks(rows):
        wide = rows[block].astype(np.float64)
        finite = np.isfinite(wide)
        count = np.maximum(finite.sum(1, keepdims=True), 1)
        mean[block] = np.where(finite, wide, 0).sum(1, keepdims=True) / count
        wide -= mean[block]
        std[block] = np.sqrt(np.square(np.where(finite, wide, 0)).sum(1, keepdims=True) / count)
        # Never zero: a constant row must divide, and an infinity in it must multiply back.
        std[block] = np.maximum(std[block], np.finfo(rows.dtype).smallest_normal)
        values[block] = torch.from_numpy(wide / std[block])
    return {
        "mean": torch.from_numpy(mean.reshape(tensor.shape[:-1])),
        "std": torch.from_numpy(std.reshape(tensor.shape[:-1])),
        "bounds": torch.tensor([low, high], dtype=tensor.dtype, device="cpu"),
        "values": values.reshape(tensor.shape),
    }


def _denormalise(parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    values = parts["values"].reshape(-1, parts["values"].shape[-1])
    mean, std = (parts[name].numpy().reshape(-1, 1) for name in ("mean", "std"))
    low, high = parts["bounds"].tolist()
    rows = np.empty(values.shape, mean.dtype)
    for block in _row_blocks(rows):
        wide = values[block].double().numpy() * std[block] + mean[block]
        # Rounding must not carry a value to infinity, or a variance below zero.
        rows[block] = np.where(np.isfinite(wide), wide.clip(low, high), wide)
    return torch.from_numpy(rows).reshape(parts["values"].shape)


def _quantise(tensor: torch.Tensor) -> Parts:
    flat = _array(tensor).reshape(-1)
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
    for start in range(0, flat.size, _BLOCK):
        flat_codes[start : start + _BLOCK] = search(flat[start : start + _BLOCK])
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
