"""Moving bytes between tensors and plain memory, and looking at them on the way.

This is the only module that follows a raw pointer, and `bytes_of` is the only way to a tensor's own memory.
"""

import ctypes
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import xxhash

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import boxes, dtypes
from tensorkeep.format.tree import OnDemand

Copy = Callable[[torch.Tensor, torch.Tensor], object]

_SAMPLE = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The bits of infinity in the 16-bit floats. Anything above, with either sign, is a NaN.
_INFINITY = {torch.float16: 0x7C00, torch.complex32: 0x7C00, torch.bfloat16: 0x7F80}
_NUMPY = {torch.float32: "f4", torch.complex64: "f4", torch.float64: "f8", torch.complex128: "f8"}

# Letting go of the GIL for fewer bytes costs more than the copy, and makes threads queue for it.
_RELEASE_GIL_FROM = 1 << 16
# Part of Python's stable C interface. Torch's own way, through `numpy()`, gives up the GIL several times.
_view_at: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200
HUGE_PAGE = 1 << 21
# Linux's number. A Python that was built against old headers, as conda's is, lacks the name in `mmap`.
MADV_HUGEPAGE = 14
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise


def bytes_of(tensor: torch.Tensor, name: str = "A tensor") -> memoryview | None:
    """The tensor's own memory, to read or write for as long as the caller holds the tensor.

    `None` unless its elements lie in this process's memory as they do in a file: `copy` and `gather` serve for
    those. Raises `UnsupportedError` for a tensor whose elements neither way can reach.
    """
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or tensor.layout is not torch.strided:
        raise UnsupportedError(f"{name} keeps its data in a form of its own. Convert it to a plain dense tensor.")
    if not (size := tensor.nbytes):
        return memoryview(bytearray())
    is_contiguous, itemsize = tensor.is_contiguous(), tensor.itemsize
    reach = size
    if not is_contiguous:
        reach = (1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))) * itemsize
    start = tensor.data_ptr()
    if not start or tensor.untyped_storage().nbytes() < tensor.storage_offset() * itemsize + reach:
        # These have no addresses, and torch follows none.
        if tensor.device.type in ("meta", "xla"):
            return None
        raise UnsupportedError(f"{name} has no data: its memory was freed.")
    if is_contiguous and tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        return _view_at(start, size, _WRITABLE)
    return None


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Both have the same length. Other threads run during a long copy, unlike during an assignment."""
    if len(source) <= _RELEASE_GIL_FROM:
        target[:] = source
    else:
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)


def address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])


def as_tensor(view: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """For reading only, and only while `view` lasts."""
    start = address(view)
    # Torch warns of memory that is read-only, and needs its elements aligned.
    data = bytearray(view) if start % dtype.itemsize else _view_at(start, len(view), _WRITABLE)
    return torch.frombuffer(data, dtype=dtype)


def advise_huge_pages(tensor: torch.Tensor) -> None:
    """For a tensor fresh from the allocator. Faulting it in by small pages would take longer than reading it."""
    if sys.platform == "linux" and tensor.nbytes >= HUGE_PAGE and (data := bytes_of(tensor)):
        start = address(data) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(len(data)), MADV_HUGEPAGE)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Torch cannot copy every dtype, but it can the integers of the same size."""
    if tensor.dtype.is_complex or tensor.is_neg():
        return tensor.detach()
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    # Inference mode may write to any tensor, and leaves autograd out of it.
    with torch.inference_mode():
        if target.dtype == source.dtype and not (target.is_neg() or source.is_neg()):
            target, source = _bits(target), _bits(source)
        target.detach().copy_(source.detach(), non_blocking=non_blocking)


def gather(tensor: torch.Tensor, start: int, into: memoryview, copy: Copy = copy) -> None:
    """Fill `into` with the bytes of `tensor` from byte `start` on, row by row, whatever its strides."""
    if isinstance(tensor, OnDemand):
        tensor.fetch(start, into)
        return
    flat, whole = torch.frombuffer(into, dtype=tensor.dtype), boxes.whole(tuple(tensor.shape))
    first, tensor = start // tensor.itemsize, tensor.detach()
    if tensor.is_contiguous():
        copy(flat, tensor.view(-1)[first : first + len(flat)])
        return
    at = 0
    for run in whole.runs(first, first + len(flat)):
        copy(flat[at : at + run.volume].view(run.size), tensor[run.within(whole)])
        at += run.volume


def has_nan(data: memoryview, dtype: torch.dtype) -> bool:
    if dtype in _NUMPY:
        return bool(np.isnan(np.frombuffer(data, _NUMPY[dtype]).max()))
    if infinity := _INFINITY.get(dtype):
        return bool(np.frombuffer(data, "i2").max() > infinity or np.frombuffer(data, "u2").max() > 0x8000 + infinity)
    is_float8 = dtypes.NAMES[dtype].startswith("float8")
    return is_float8 and bool(as_tensor(data, dtype).float().isnan().any())


def fingerprint(tensor: torch.Tensor) -> int:
    """A checksum of all of the tensor's bytes. Never zero."""
    if (data := bytes_of(tensor)) is not None:
        return xxhash.xxh3_64_intdigest(data) | 1
    checksum, step = xxhash.xxh3_64(), 1 << 24
    scratch = memoryview(bytearray(min(tensor.nbytes, step)))
    for start in range(0, tensor.nbytes, step):
        part = scratch[: tensor.nbytes - start]
        gather(tensor, start, part)
        checksum.update(part)
    return checksum.intdigest() | 1


def sample(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A checksum of a few elements from all over each tensor, with one transfer for each device."""
    numbers = [0] * len(tensors)
    elsewhere: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for at, tensor in enumerate(tensors):
        count = tensor.numel()
        if count <= _SAMPLE and tensor.is_cpu:
            numbers[at] = fingerprint(tensor)
            continue
        # Raises where indexing would read memory that is not there.
        bytes_of(tensor)
        # An odd step does not stay in one column of the usual shapes.
        step, bits = count // _SAMPLE | 1, _bits(tensor)
        if tensor.is_contiguous():
            few = bits.view(-1)[::step]
        else:
            few = bits[torch.unravel_index(torch.arange(0, count, step, device=tensor.device), tensor.shape)]
        few = few.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        if few.is_cpu:
            numbers[at] = fingerprint(few)
        else:
            elsewhere[few.device][at] = few.view(torch.uint8)
    for samples in elsewhere.values():
        parts = torch.cat(list(samples.values())).cpu().split([len(part) for part in samples.values()])
        for at, part in zip(samples, parts, strict=True):
            numbers[at] = fingerprint(part)
    return numbers
