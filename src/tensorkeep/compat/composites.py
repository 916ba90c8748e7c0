"""The private ways to take sparse and quantized tensors apart and to put them together."""

from typing import Any

import torch

# As a subclass's `__torch_function__`, it makes operations return plain tensors.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def coo_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The indices and values of a sparse tensor as they are. The public methods need a coalesced one."""
    return {"indices": tensor._indices(), "values": tensor._values()}


def per_tensor_quantized(values: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)


def per_channel_quantized(values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, axis: int) -> torch.Tensor:
    return torch._make_per_channel_quantized_tensor(values, scales, zeros, axis)
