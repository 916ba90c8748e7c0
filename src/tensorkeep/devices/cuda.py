"""What CUDA and ROCm add to an accelerator: memory of our own can be pinned, and graphs can be captured."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import numpy as np
import torch

from tensorkeep.devices import memory
from tensorkeep.devices.device import Accelerator, Allocate, Marker, wait_for
from tensorkeep.runtime import forks, threads

_FOR_ALL_DEVICES = 1
_RELAXED = 2


@functools.cache
def _exchange_capture_mode() -> Callable[[object], object]:
    """Torch has no binding for this. Both libraries are loaded already where there is such a GPU."""
    with suppress(OSError, AttributeError):
        if torch.version.hip:
            return ctypes.PyDLL(f"libamdhip64.so.{torch.version.hip.split('.')[0]}").hipThreadExchangeStreamCaptureMode
        return ctypes.PyDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    return lambda mode: None


class Cuda(Accelerator):
    @contextmanager
    def selected(self) -> Iterator[None]:
        # While any thread captures a graph, pinning or asking an event breaks that capture, but for this mode.
        exchange, mode = _exchange_capture_mode(), ctypes.c_int(_RELAXED)
        with super().selected():
            exchange(ctypes.byref(mode))
            try:
                yield
            finally:
                exchange(ctypes.byref(mode))

    def hold_training(self) -> Marker:
        with self.selected():
            if not torch.cuda.is_current_stream_capturing():
                return super().hold_training()
        # A graph cannot wait for work outside it.
        wait_for([copied := self.record()])
        return copied

    def pinned(self, size: int, allocate: Allocate) -> memoryview:
        """Unlike torch's pinned memory, this is not rounded up, is left out of forks, and can be given back."""
        view, owner = allocate(size), forks.Owner()

        def pin(address: int) -> None:
            with self.selected():
                if code := int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_ALL_DEVICES)):
                    raise torch.cuda.CudaError(code)

        # This holds the memory, which must outlive its registration.
        def unpin() -> None:
            if owner.is_here:
                with suppress(RuntimeError), self.selected():
                    torch.cuda.cudart().cudaHostUnregister(memory.address(view))

        # A failure stays with its thread as the last error, which that thread's next kernel would raise.
        group = threads.ThreadGroup()
        group.start("pin", 1, [memory.address(view)], pin).join()
        if group.error:
            raise group.error
        array = np.frombuffer(view, np.uint8)
        weakref.finalize(array, unpin).atexit = False
        return array.data

    def _selected_for_rng(self) -> AbstractContextManager[None]:
        # Selecting an idle GPU would create its context, which its generator does without.
        return nullcontext()
