"""Pinned memory to read into, so that a device copies one span while the next is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Self

from tensorkeep.devices.device import Accelerator, Device, Marker, wait_for
from tensorkeep.runtime import log
from tensorkeep.storage.store import PAGE


class PinnedBuffers:
    """The buffers of one read, which its threads borrow in turn. There is at least one for each thread."""

    def __init__(self, targets: Sequence[Accelerator], count: int, size: int) -> None:
        self._targets = targets
        size += -size % PAGE
        piece = targets[0].cached_pinned(count * size)
        # Each with the ends of the copies out of it.
        self._free: SimpleQueue[tuple[memoryview, list[Marker]]] = SimpleQueue()
        for start in range(0, len(piece), size):
            self._free.put((piece[start : start + size], []))

    @classmethod
    def for_devices(cls, targets: Sequence[Device], count: int, size: int) -> Self | None:
        """`None` if none of `targets` gains by them, or there is no memory to pin."""
        try:
            accelerators = [device for device in targets if isinstance(device, Accelerator)]
            return cls(accelerators, count, size) if accelerators else None
        except RuntimeError as error:
            log.logger.info("This restore is slower, since host memory cannot be pinned: %s", error)
            return None

    @contextmanager
    def lend(self) -> Iterator[memoryview]:
        """The buffer that has been out of use the longest."""
        buffer, copied = self._free.get()
        try:
            wait_for(copied)
            yield buffer
            copied = [device.record() for device in self._targets]
        finally:
            self._free.put((buffer, copied))

    def close(self) -> None:
        """Wait for all copies, once no thread is at work."""
        wait_for(device.record() for device in self._targets)
