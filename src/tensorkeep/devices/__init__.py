"""Where tensors live: the table of devices, staging memory, and checked access to a tensor's bytes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from tensorkeep.compat import accelerators
from tensorkeep.devices import memory
from tensorkeep.devices.cuda import Cuda
from tensorkeep.devices.device import Accelerator, Cpu, Device, Serial, wait_for

# By `torch.device.type`. Any other type is an `Accelerator` if torch says so, and else a plain `Device`.
DEVICES: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "mps": Serial}


@functools.cache
def of(device: torch.device) -> Device:
    accelerator = accelerators.built_for()
    default = Accelerator if accelerator and accelerator.type == device.type else Device
    return DEVICES.get(device.type, default)(device)


def holding(tensors: Iterable[torch.Tensor]) -> list[Device]:
    """The devices of `tensors`, other than the CPU, in order."""
    found = {tensor.device for tensor in tensors if not tensor.is_cpu}
    return [of(device) for device in sorted(found, key=lambda device: (device.type, device.index))]


def accelerator() -> Device | None:
    """The calling thread's current accelerator, if torch was built for one. Asking creates no context."""
    device = accelerators.built_for()
    return None if device is None else of(device)


def synchronize(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the devices of `tensors`: reader threads do not write on the training stream."""
    for device in holding(tensors):
        device.synchronize()


def fetch(tensors: Sequence[torch.Tensor]) -> Callable[[], list[memoryview]]:
    """Begin to bring small contiguous tensors to the host, as they are once the queued work is done.

    It takes one transfer for each device. Returns the call that waits for their bytes, which any thread may make.
    """
    groups: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    views, markers = [memoryview(b"")] * len(tensors), []
    for at, tensor in enumerate(tensors):
        if (data := memory.bytes_of(tensor)) is None:
            groups[tensor.device][at] = tensor.view(torch.uint8)
        else:
            views[at] = memoryview(bytes(data))
    for device, parts in groups.items():
        joined, has_arrived = of(device).fetch(torch.cat(list(parts.values())))
        markers.append(has_arrived)
        rest = joined.numpy().data
        for at, part in parts.items():
            views[at], rest = rest[: part.nbytes], rest[part.nbytes :]

    def arrived() -> list[memoryview]:
        wait_for(markers)
        return views

    return arrived
