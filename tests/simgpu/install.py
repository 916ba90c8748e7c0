"""Supplies the C functions below `torch.cuda`, or the module `torch.sim`. Torch's own Python runs on top as it is."""

import atexit
import importlib
import os
import types
from contextlib import contextmanager

import torch

from tests.simgpu.control import KIND, call, lag

DEVICE = "cuda" if KIND == "cuda" else "sim"


def install():
    if KIND != "cuda":
        torch.utils.rename_privateuse1_backend(DEVICE)
    call("install")
    _as_cuda() if KIND == "cuda" else _as_other()
    _patch_storage()
    # DDP has no timer for this device.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None
    # A forked child has the queues, but not their threads.
    process = os.getpid()
    atexit.register(lambda: process == os.getpid() and call("drain"))


def _patch_storage():
    """The CPU build can neither resize a device's storage, as FSDP does, nor construct one, as `deepcopy` does."""
    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_here(self, size):
        if self.device.type != DEVICE:
            return resize(self, size)
        call("resize", self._cdata, size)
        return self

    def clone_here(self):
        if self.device.type != DEVICE:
            return clone(self)
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self).clone().untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_here, clone_here


def _generators():
    made = tuple(torch.Generator(f"{DEVICE}:{index}") for index in range(2))
    for index, generator in enumerate(made):
        call("default_generator", index, generator._cdata)
    return made


def _as_cuda():
    cuda, C, kind = torch.cuda, torch._C, int(torch._C._autograd.DeviceType.CUDA)

    class StreamBase(torch.Stream):
        def __new__(cls, priority=0, **ids):
            return super().__new__(cls, **ids) if ids else super().__new__(cls, torch.device("cuda", call("device")))

        cuda_stream = property(lambda self: self.stream_id)

    class EventBase(torch.Event):
        def __new__(cls, external=False, **flags):
            return super().__new__(cls, "cuda", **flags)

        cuda_event = property(lambda self: self.event_id)

        def record(self, stream):
            super().record(stream)

    def init():
        cuda.default_generators = _generators()

    supplied = {
        "_CudaStreamBase": StreamBase,
        "_CudaEventBase": EventBase,
        "_cuda_init": init,
        "_cuda_getDeviceCount": lambda: 2,
        "_cuda_getDevice": lambda: call("device"),
        "_cuda_setDevice": lambda index: call("exchange_device", index),
        "_cuda_hasPrimaryContext": lambda index: bool(call("has_context", index)),
        "_cuda_getCurrentStream": lambda index: (call("stream", index), index, kind),
        "_cuda_getCurrentRawStream": lambda index: call("stream", index),
        "_cuda_getDefaultStream": lambda index: (0, index, kind),
        "_cuda_setStream": lambda stream_id, device_index, device_type: call("set_stream", device_index, stream_id),
        "_cuda_synchronize": lambda: torch.accelerator.synchronize(call("device")),
        "_cuda_sleep": lambda cycles: lag(cycles / 2e9),
        "_cuda_emptyCache": lambda: None,
        "_cuda_memoryStats": lambda index: {"allocated_bytes": {"all": {"current": call("allocated")}}},
        "_cuda_resetPeakMemoryStats": lambda index: None,
        "_has_cuda": True,
    }
    vars(C).update(supplied)
    streams = importlib.reload(cuda.streams)
    cuda.Stream, cuda.Event = streams.Stream, streams.Event
    cuda._exchange_device = cuda._maybe_exchange_device = lambda index: call("exchange_device", index)
    cuda.device_count, cuda.is_current_stream_capturing = C._cuda_getDeviceCount, lambda: bool(call("is_capturing"))
    cuda._cudart = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: call("register", address, size),
        cudaHostUnregister=lambda address: call("unregister", address),
        cudaError=int,
        cudaGetErrorString=lambda code: "simulated error",
    )
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.nvtx._nvtx = types.SimpleNamespace(rangePushA=lambda message: 0, rangePop=lambda: 0)
    # These ask about the hardware.
    cuda._queued_calls.clear()
    properties = types.SimpleNamespace(name="simulated", major=9, minor=0, total_memory=80 << 30)
    cuda.get_device_properties = lambda device=None: properties


@contextmanager
def _on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _as_other():
    module, accelerator = types.ModuleType("torch.sim"), torch.accelerator
    generators = []
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 2,
        current_device=lambda: call("device"),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=None: generators[call("device")].get_state(),
        set_rng_state=lambda state, device=None: generators[call("device")].set_state(state),
        synchronize=accelerator.synchronize,
        current_stream=accelerator.current_stream,
        stream=_on_stream,
        Stream=torch.Stream,
        Event=torch.Event,
    )
    torch._register_device_module(DEVICE, module)
    generators += _generators()
