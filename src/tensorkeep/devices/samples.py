"""A few elements of a tensor. They show a write through `.data`, which moves no version, or a replica that differs."""

import torch

from tensorkeep.devices import memory

_SPREAD = 64


def spread(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over the tensor, side by side where it lives. Equal tensors give equal ones in any layout."""
    data, count = memory.bytes_of(tensor), tensor.numel()
    if count <= _SPREAD:
        return memory.flat(tensor) if data is None else tensor
    # An odd step does not stay in one column of the usual shapes.
    step, bits = count // _SPREAD | 1, memory.bits(tensor)
    if tensor.is_contiguous():
        few = bits.view(-1)[::step]
    else:
        # `torch.unravel_index` would copy from the host, and wait for that.
        rest, index = torch.arange(0, count, step, device=tensor.device), []
        for size in reversed(tensor.shape):
            index.append(rest % size)
            rest = rest // size
        few = bits[tuple(reversed(index))]
    return few.resolve_conj().resolve_neg().contiguous()


def checksum(tensor: torch.Tensor) -> int:
    """Of bytes from all over the tensor, to compare with its own at a later time."""
    if (data := memory.bytes_of(tensor)) is None:
        return memory.fingerprint(spread(tensor))
    # Several times as quick, and training waits for this. An odd step comes to every byte of a float.
    return hash(bytes(data[:: len(data) // _SPREAD | 1]))


def middle(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Up to `size` bytes from the tensor's middle. It is a view, so it can be read again with no work by torch."""
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    while not tensor.is_contiguous() and tensor.dim() > 1:
        tensor = tensor[len(tensor) // 2]
    row, count = tensor.view(-1), size // tensor.itemsize
    return row[max(len(row) - count, 0) // 2 :][:count]
