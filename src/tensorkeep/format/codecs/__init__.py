"""The lossy codecs: a tensor to a few smaller dense tensors, its parts, and back.

Equal tensors give equal parts, whatever the number of threads, and no generator is drawn from.
NaN and infinities come back where they were.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.format.codecs import meanstd, quantile
from tensorkeep.format.codecs.codec import Codec, Parts, PartSpecs, as_array, batches

# By the name that options and indexes have.
CODECS: dict[str, Codec] = {
    "float16": Codec(
        dtype=torch.float16,
        parts=lambda shape, dtype: {"values": (shape, torch.float16)},
        encode=lambda tensor, bounds: {"values": tensor.to(torch.float16)},
        decode=lambda parts, dtype: parts["values"].to(dtype),
        largest=torch.finfo(torch.float16).max,
    ),
    "meanstd_float16": meanstd.CODEC,
    "quantile_8bit": quantile.CODEC,
}

_LOSSY_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check(codec: object) -> None:
    if not isinstance(codec, str) or codec not in CODECS:
        raise ValueError(f"There is no codec {codec!r}. Choose from: {', '.join(CODECS)}.")


def part_specs(codec: str, shape: Sequence[int], dtype: torch.dtype) -> PartSpecs:
    """The parts that `encode` gives for any tensor of this shape and dtype."""
    check(codec)
    shape = tuple(shape)
    untouched: PartSpecs = {"values": (shape, dtype)}
    if dtype not in _LOSSY_DTYPES:
        return untouched
    parts = CODECS[codec].parts(shape, dtype)
    return parts if nbytes(parts) < nbytes(untouched) else untouched


def nbytes(parts: PartSpecs) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts.values())


def payload_of(parts: Parts) -> list[memoryview]:
    """The bytes of contiguous CPU parts, to be laid end to end. They share the parts' memory."""
    # A single element counts as contiguous with any stride, but can be viewed as bytes only with stride 1.
    flat = (part.as_strided((part.numel(),), (1,)) for part in parts.values() if part.numel())
    return [part.view(torch.uint8).numpy().data.toreadonly() for part in flat]


def parts_of(payload: memoryview, wanted: PartSpecs) -> Parts:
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
    return part_specs(codec, shape, dtype) != {"values": (tuple(shape), dtype)}


def applies(codec: str, shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether a checkpoint's tensor goes through the codec. Scalars do not: float16 stops Adam's `step` at 2048."""
    return bool(shape) and is_lossy(codec, shape, dtype)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with its elements in this process's memory, row by row, as they are stored."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def encode(tensor: torch.Tensor, codec: str, where: str = "The tensor") -> Parts:
    """The contiguous CPU parts of a dense tensor, in the order of `part_specs`.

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
    low, high = bounds = _bounds(tensor)
    if (peak := max(-low, high)) > (limit := CODECS[codec].largest):
        raise _refusal(where, codec, f"it holds a value of size {peak:.6g}, and the limit is {limit:g}")
    return CODECS[codec].encode(tensor, bounds)


def check_lost(lost: int, counted: int, codec: str, where: str) -> None:
    if 2 * lost > counted:
        reason = f"{lost / counted:.0%} of its nonzero values would be wiped out, being finer than the codec resolves"
        raise _refusal(where, codec, reason)


def decode(codec: str, parts: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """The tensor of `dtype` that the CPU `parts` stand for. Parts that do not fit are a `CorruptError`."""
    found = {name: (tuple(part.shape), part.dtype) for name, part in parts.items()}
    # One of the parts has the tensor's shape.
    shape = next((shape for shape, _ in reversed(found.values()) if found == part_specs(codec, shape, dtype)), None)
    if shape is None:
        raise CorruptError(f"these are not the parts of a {dtype} tensor in {codec}: {found}")
    return parts["values"] if found == {"values": (shape, dtype)} else CODECS[codec].decode(parts, dtype)


def _refusal(where: str, codec: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{where} cannot be stored as {codec}: {reason}. Use another codec for it, or none.")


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
        for old, new in zip(map(as_array, batches(tensor)), map(as_array, batches(decoded)), strict=True):
            counts = np.isfinite(old) & (old != 0)
            counted += int(np.count_nonzero(counts))
            lost += int(np.count_nonzero(counts & (np.abs(new - old) > np.abs(old) / 2)))
    return lost, counted
