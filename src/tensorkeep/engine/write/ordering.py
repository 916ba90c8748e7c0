"""The order between a save's copies and training, and what training loses by it."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch

from tensorkeep import devices
from tensorkeep.compat.tensors import version
from tensorkeep.devices import samples
from tensorkeep.devices.device import Marker, wait_for
from tensorkeep.engine.write.layout import Part
from tensorkeep.errors import CheckpointError
from tensorkeep.runtime import interrupts
from tensorkeep.runtime.threads import ThreadGroup, Workers


class Ordering:
    """Keeps training from changing a save's tensors before they are copied, or fails the save if it has.

    It is made on the training thread, which alone calls `hold`. Any of `threads` may call the rest.
    """

    def __init__(self, parts: list[Part], tensors: list[torch.Tensor], threads: ThreadGroup) -> None:
        self.devices = devices.holding(tensors)
        # For how long a training stream has stood still, waiting for copies, in seconds.
        self.stalled = 0.0
        self._parts, self._threads = parts, threads
        # By position, the deferred tensors that must not change yet, each with its version.
        self._guarded = {
            at: (tensors[at], version(tensors[at]))
            for at, part in enumerate(parts)
            if part.deferred and not tensors[at].is_inference()
        }
        self._samples: dict[int, int] = {}
        self._lock = threading.Lock()
        self._timers: list[Workers] = []
        for device in self.devices:
            device.follow_training()

    def take_samples(self) -> None:
        """Also notice a write that moves no version, as through `.data`. On a device that would mean a wait for it."""
        self._samples = {at: samples.checksum(tensor) for at, (tensor, _) in self._guarded.items() if tensor.is_cpu}

    def record(self) -> list[Marker]:
        return [device.record() for device in self.devices]

    @interrupts.held()
    def hold(self, then: Callable[[], None] = lambda: None) -> None:
        """Order training's next work after the copies so far, and call `then` once they are done."""
        copied = self.record()
        if all(has_passed() for has_passed in copied):
            then()
            return
        arrived = [device.hold_training() for device in self.devices]
        # One for the end of `save`, and one for the first optimizer. The others find the stream held already.
        if len(self._timers) < 2:
            self._timers.append(self._threads.start("stall", 1, [then], lambda _: self._time(arrived, copied, then)))

    def _time(self, arrived: list[Marker], copied: list[Marker], then: Callable[[], None]) -> None:
        """By the host's clock, since not every device can time its events."""
        wait_for([lambda: any(has_passed() for has_passed in arrived) or all(has_passed() for has_passed in copied)])
        start = time.perf_counter()
        wait_for(copied)
        self.stalled += time.perf_counter() - start
        then()

    def check(self, positions: Iterable[int]) -> None:
        """Fail the save if one of these tensors has changed."""
        for at in positions:
            if not (guarded := self._guarded.get(at)):
                continue
            tensor, then = guarded
            if version(tensor) != then or (at in self._samples and samples.checksum(tensor) != self._samples[at]):
                self._threads.fail(
                    CheckpointError(
                        f"{self._parts[at].name} was changed outside its optimizer's step() while it was being "
                        'saved, so this save is given up. Pass overlap="none" to copy everything at once. Where there '
                        "is no such option, wait for the save first."
                    )
                )
                return

    def check_last(self) -> None:
        """Once the copies are done, or training is about to be held for them. Until then a queued one can be spoilt."""
        with self._lock:
            if self.devices:
                self.check([at for at, (tensor, _) in self._guarded.items() if not tensor.is_cpu])
            self._guarded = {}

    def close(self) -> None:
        """Wait for the copies, which write to memory that is used again. A device that has failed makes none."""
        for device in self.devices:
            with suppress(RuntimeError):
                wait_for([device.record()])
        for timer in self._timers:
            timer.join()
        with self._lock:
            self._guarded = {}
