"""Copies from a CUDA GPU: into pinned memory, on a side stream, with the host waiting for none of them."""

from collections.abc import Callable
from functools import cached_property

import torch

from tensorkeep.devices import memory
from tensorkeep.devices.device import Accelerator
from tensorkeep.errors import CheckpointError

_FOR_ALL_DEVICES = 1


class Cuda(Accelerator):
    """A GPU and the side stream that all saves share. Any thread may call it.

    A new thread starts on GPU 0, where a call of the runtime would create a context: hundreds of megabytes on
    another rank's device. So every call that a background thread can make selects this device first.
    """

    can_defer = True

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def copy_out(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            # Torch would conjugate or negate the target on the host, before the bytes have arrived.
            memory.copy(target, source.resolve_conj().resolve_neg(), non_blocking=True)

    def follow_training(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def hold_training(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(self._stream)

    def record(self) -> Callable[[], None]:
        event = self._stream.record_event(torch.cuda.Event(blocking=True))

        def wait() -> None:
            with torch.cuda.device(self.device):
                event.synchronize()

        return wait

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def pin(self, view: memoryview) -> Callable[[], None]:
        with torch.cuda.device(self.device):
            code = int(torch.cuda.cudart().cudaHostRegister(memory.address(view), len(view), _FOR_ALL_DEVICES))
        if code:
            raise CheckpointError(
                f"Cannot pin host memory for the snapshot: {torch.cuda.CudaError(code)}. Pass a smaller staging_limit."
            )

        # This holds the memory, which must outlive its registration.
        def unpin() -> None:
            with torch.cuda.device(self.device):
                torch.cuda.cudart().cudaHostUnregister(memory.address(view))

        return unpin
