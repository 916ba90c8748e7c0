"""Private names of torch's tensors."""

import torch


def version(tensor: torch.Tensor) -> int:
    """A count of the writes in place that torch knows of. Inference tensors have none."""
    return tensor._version
