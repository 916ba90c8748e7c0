"""What saves and restores need from a device, and how any of torch's accelerators gives it."""

import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property

import torch

from tensorkeep.compat import accelerators
from tensorkeep.devices import memory

# Tells, without waiting, whether a stream has passed a point. It raises if the device has failed.
Marker = Callable[[], bool]
# Gives that many bytes of ordinary memory, starting on a page.
Allocate = Callable[[int], memoryview]

_LONGEST_NAP = 0.004


def wait_for(markers: Iterable[Marker]) -> None:
    """Sleep until all have been passed. `torch.Event.synchronize` would spin, and take a core from training."""
    start = time.monotonic()
    for has_passed in markers:
        while not has_passed():
            time.sleep(min(0.0001 + (time.monotonic() - start) / 10, _LONGEST_NAP))


def _passed() -> bool:
    return True


class Device:
    """One device, for the life of the process. Any thread may call it, unless a method says which.

    These defaults suit a device with no streams: a copy is done when its call returns.
    """

    # Whether other threads may copy its tensors out, also while training goes on.
    can_defer = False
    # Whether copies are queued behind the host, which takes pinned memory.
    has_streams = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy_out(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Begin to copy `source` into `target`, which is staging memory. `record` tells when it is there."""
        memory.copy(target, source)

    def copy_in(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy `source`, which is host memory, into `target`. If it is pinned, `record` tells when that is done."""
        memory.copy(target, source)

    def fetch(self, source: torch.Tensor) -> tuple[torch.Tensor, Marker]:
        """On the training thread: begin to copy a small temporary to the host, in turn with training's work."""
        return source.cpu(), _passed

    def follow_training(self) -> None:
        """On the training thread: order the copies from now on after the work that it has queued."""

    def hold_training(self) -> Marker:
        """On the training thread: order its work from now on after the copies so far. Marks where it will stand."""
        return _passed

    def mark_training(self) -> Marker:
        """On the training thread: mark the end of the work that it has queued."""
        return _passed

    def aside(self) -> AbstractContextManager[None]:
        """Within, the calling thread plays the training thread on a stream of its own, which is behind nothing."""
        return nullcontext()

    def record(self) -> Marker:
        """Mark the end of the copies so far."""
        return _passed

    def synchronize(self) -> None:
        """Wait for all work on the device."""

    def pinned(self, size: int, allocate: Allocate) -> memoryview:
        """Staging memory, page-locked for as long as a view of it lives. Raises `RuntimeError` if there is none."""
        return allocate(size)

    def get_rng_state(self) -> torch.Tensor | None:
        """The state of the device's global generator; `None` if it has none, or is not in use."""
        return None

    def set_rng_state(self, state: torch.Tensor) -> None:
        """Does nothing on a machine that lacks the device."""


class Cpu(Device):
    can_defer = True


class Serial(Device):
    """An accelerator with one queue, which aborts if two threads use it at once, as MPS does."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._turn = threading.Lock()

    def copy_out(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self._turn:
            memory.copy(target, source)

    def copy_in(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self._turn:
            memory.copy(target, source)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def get_rng_state(self) -> torch.Tensor | None:
        return torch.get_device_module(self.device).get_rng_state() if torch.accelerator.is_available() else None

    def set_rng_state(self, state: torch.Tensor) -> None:
        if torch.accelerator.is_available():
            torch.get_device_module(self.device).set_rng_state(state)


class Accelerator(Device):
    """Any `torch.accelerator` with streams, and the side stream that all saves and restores share."""

    can_defer = has_streams = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Events are used again: destroying one would select the first device on the thread that does it.
        self._events: deque[torch.Event] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Around every call of the runtime.

        A new thread starts on device 0, where a call would create a context: hundreds of megabytes on another
        rank's GPU.
        """
        with accelerators.selected(self.device):
            yield

    @cached_property
    def _only_stream(self) -> torch.Stream:
        return torch.Stream(self.device)

    @property
    def _stream(self) -> torch.Stream:
        with self._lock:
            return self._only_stream

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # `with stream` keeps what it replaces in the stream, which threads share.
        current = torch.accelerator.current_stream(self.device)
        torch.accelerator.set_stream(self._stream)
        try:
            # Torch would conjugate or negate the target on the host, before the bytes have arrived.
            memory.copy(target, source.resolve_conj().resolve_neg(), non_blocking=True)
        finally:
            torch.accelerator.set_stream(current)

    def _mark(self, stream: torch.Stream) -> Marker:
        with self._lock:
            event = self._events.pop() if self._events else torch.Event(self.device)
        event.record(stream)

        def has_passed() -> bool:
            with self.selected():
                return event.query()

        weakref.finalize(has_passed, self._events.append, event).atexit = False
        return has_passed

    def copy_out(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self.selected():
            self._copy(target, source)

    def copy_in(self, target: torch.Tensor, source: torch.Tensor) -> None:
        with self.selected():
            self._copy(target, source)
            if not source.is_pinned():
                wait_for([self.record()])

    def fetch(self, source: torch.Tensor) -> tuple[torch.Tensor, Marker]:
        with self.selected():
            try:
                target = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
            except RuntimeError:
                return super().fetch(source)
            memory.copy(target, source, non_blocking=True)
            return target, self._mark(torch.accelerator.current_stream(self.device))

    def follow_training(self) -> None:
        with self.selected():
            self._stream.wait_stream(torch.accelerator.current_stream(self.device))

    def hold_training(self) -> Marker:
        with self.selected():
            training = torch.accelerator.current_stream(self.device)
            has_arrived = self._mark(training)
            training.wait_stream(self._stream)
            return has_arrived

    def mark_training(self) -> Marker:
        with self.selected():
            return self._mark(torch.accelerator.current_stream(self.device))

    @contextmanager
    def aside(self) -> Iterator[None]:
        with self.selected():
            current = torch.accelerator.current_stream(self.device)
            torch.accelerator.set_stream(self._spare_stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(current)

    @cached_property
    def _spare_stream(self) -> torch.Stream:
        # Torch hands out the streams of a pool in turn, so one of the usual priority may be a collective's.
        return torch.Stream(self.device, priority=-1)

    def record(self) -> Marker:
        with self.selected():
            return self._mark(self._stream)

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def pinned(self, size: int, allocate: Allocate) -> memoryview:
        return self.cached_pinned(size)

    def cached_pinned(self, size: int) -> memoryview:
        """Like `pinned`, from torch's cache, which rounds sizes up to a power of two and keeps what is freed."""
        with self.selected():
            whole = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            if whole.data_ptr() % mmap.PAGESIZE:
                whole = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device="cpu", pin_memory=True)
        return whole.numpy().data[-whole.data_ptr() % mmap.PAGESIZE :][:size]

    def get_rng_state(self) -> torch.Tensor | None:
        module = torch.get_device_module(self.device)
        # Asking an idle runtime would start it.
        if not getattr(module, "is_initialized", module.is_available)():
            return None
        with self._selected_for_rng():
            state: torch.Tensor = module.get_rng_state(self.device)
        return state

    def set_rng_state(self, state: torch.Tensor) -> None:
        if torch.accelerator.is_available() and (self.device.index or 0) < torch.accelerator.device_count():
            module = torch.get_device_module(self.device)
            # Until the runtime has started, torch holds the state back, and then applies earlier seeds over it.
            if hasattr(module, "init"):
                module.init()
            with self._selected_for_rng():
                module.set_rng_state(state, self.device)

    def _selected_for_rng(self) -> AbstractContextManager[None]:
        """Some back ends take the current device's generator, whichever is asked for."""
        return self.selected()
