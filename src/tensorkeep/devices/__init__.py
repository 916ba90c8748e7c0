"""Where tensors live: the table of devices, staging memory, and checked access to a tensor's bytes."""

import functools
from collections.abc import Iterable

import torch

from tensorkeep.devices.cuda import Cuda
from tensorkeep.devices.device import Accelerator, Cpu, Device

# By `torch.device.type`. Any other type is an `Accelerator` if torch says so, and else a plain `Device`.
DEVICES: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda}


@functools.cache
def of(device: torch.device) -> Device:
    accelerator = torch.accelerator.current_accelerator()
    default = Accelerator if accelerator and accelerator.type == device.type else Device
    return DEVICES.get(device.type, default)(device)


def holding(tensors: Iterable[torch.Tensor]) -> list[Device]:
    """The devices of `tensors`, other than the CPU."""
    return [of(device) for device in {tensor.device for tensor in tensors if not tensor.is_cpu}]


def accelerator() -> Device | None:
    """The calling thread's current accelerator, if torch was built for one. Asking creates no context."""
    device = torch.accelerator.current_accelerator()
    return None if device is None else of(device)


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the devices of `tensors`: reader threads do not write on the training stream."""
    for device in holding(tensors):
        device.synchronize()
