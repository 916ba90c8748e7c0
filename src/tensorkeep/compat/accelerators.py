"""`torch.accelerator`, which torch 2.6 and 2.7 have only in part."""

import inspect
from contextlib import AbstractContextManager

import torch

_CAN_ANSWER_NONE = "check_available" in inspect.signature(torch.accelerator.current_accelerator).parameters


def built_for() -> torch.device | None:
    """The accelerator that torch was built for, which this machine may lack."""
    if _CAN_ANSWER_NONE:
        return torch.accelerator.current_accelerator()
    # Torch 2.6 would start CUDA's driver to answer, after which no forked child can use a GPU. It raises without one.
    if torch.backends.cuda.is_built():
        return torch.device("cuda")
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def available() -> torch.device | None:
    """The accelerator that this machine has."""
    return built_for() if torch.accelerator.is_available() else None


def selected(device: torch.device) -> AbstractContextManager[None]:
    """Within, `device` is the calling thread's current one. Leaving creates no context on the one before."""
    if hasattr(torch.accelerator, "device_index"):
        return torch.accelerator.device_index(device.index)
    selection: AbstractContextManager[None] = torch.get_device_module(device).device(device.index)
    return selection
