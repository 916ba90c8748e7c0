"""Moving bytes between tensors and plain memory, and looking at them on the way.

This is the only module that follows a raw pointer, and `bytes_of` is the only way to a tensor's own memory.
"""

import ctypes
import mmap
import sys
from collections.abc import Callable

import numpy as np
import torch
import xxhash

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import boxes, dtypes
from tensorkeep.format.tree import OnDemand

Copy = Callable[[torch.Tensor, torch.Tensor], object]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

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


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Torch cannot copy every dtype, but it can the integers of the same size."""
    if tensor.dtype.is_complex or tensor.is_neg():
        return tensor.detach()
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    # Inference mode may write to any tensor, and leaves autograd out of it.
    with torch.inference_mode():
        if target.dtype == source.dtype and not (target.is_neg() or source.is_neg()):
            target, source = bits(target), bits(source)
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


def has_diverged(data: memoryview, dtype: torch.dtype, allows_minus_infinity: bool) -> bool:
    """Whether there is a NaN or an infinity among 8-bit floats, which the kernel does not search."""
    if not dtypes.NAMES[dtype].startswith("float8"):
        return False
    numbers = as_tensor(data, dtype).float().numpy()
    # A NaN is the largest, and is less than nothing.
    return not (numbers.max() < np.inf and (allows_minus_infinity or numbers.min() > -np.inf))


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


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements side by side, where it lives: a view if it can be."""
    # Raises where reading would follow a pointer to memory that is not there.
    bytes_of(tensor)
    return bits(tensor).resolve_conj().resolve_neg().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
