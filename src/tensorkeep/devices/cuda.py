"""Copies from a GPU: into pinned memory, on a side stream, with the host waiting for none of them."""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from tensorkeep.devices import memory
from tensorkeep.errors import CheckpointError

# A new thread starts on GPU 0, where a call of the runtime would create a context: hundreds of megabytes
# on another rank's device. So every call that a background thread can make names a device that is in use.


def pin(owner: Any, address: int, size: int) -> None:
    """Page-lock `owner`'s memory for as long as it lives."""
    is_in_use = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    device = next(filter(is_in_use, range(torch.cuda.device_count())))
    for_all_devices = 1
    with torch.cuda.device(device):
        code = int(torch.cuda.cudart().cudaHostRegister(address, size, for_all_devices))
    if code:
        raise CheckpointError(
            f"Cannot pin host memory for the snapshot: {torch.cuda.CudaError(code)}. Pass a smaller staging_limit."
        )
    # The finalizer holds the memory, which must outlive its registration.
    weakref.finalize(owner, _unpin, address, device, os.getpid(), owner.view).atexit = False


def _unpin(address: int, device: int, process: int, _: memoryview) -> None:
    if process == os.getpid():
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


class _Event(torch.cuda.Event):
    def synchronize(self) -> None:
        with torch.cuda.device(self.device):
            super().synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Streams:
    """The side streams of one save. With no device there are none, and every method does nothing."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = {device: _side_stream(device) for device in devices}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.cuda.device(source.device), torch.cuda.stream(self._streams[source.device]):
            # Torch would conjugate or negate the target on the host, before the bytes have arrived.
            memory.copy(target, source.resolve_conj().resolve_neg(), non_blocking=True)

    def mark(self) -> list[torch.cuda.Event]:
        """Events for the copies so far. A thread that waits for one sleeps."""
        return [s.record_event(_Event(blocking=True)) for s in self._streams.values()]  # type: ignore[no-untyped-call]

    def hold_training(self) -> None:
        """Order what the calling thread launches from now on after the copies so far."""
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)


def settle(tensors: Iterable[torch.Tensor]) -> None:
    """Wait for the devices of `tensors`: reader threads do not write on the training stream."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
