"""Works around a race in the MKL that torch's wheels bundle: https://github.com/pytorch/pytorch/issues/188792."""

import functools

import torch

_FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


@functools.cache
def choose_kernels() -> None:
    """Makes the first call of each of MKL's vector functions, on one thread.

    If several threads make it at once, one may get a less accurate kernel. Adam's first step in a resumed process would
    then differ from that step of a run that never stopped.
    """
    for dtype in (torch.float32, torch.float64):
        half = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _FUNCTIONS.split():
            getattr(half, name)()
