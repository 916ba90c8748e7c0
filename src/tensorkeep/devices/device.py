"""What saves and restores need from a device, and the devices that need nothing special."""

from collections.abc import Callable

import torch

from tensorkeep.devices import memory


class Device:
    """One device, for the life of the process. Any thread may call it, unless a method says which.

    These defaults suit a device with no queue of work: a copy is done when its call returns.
    """

    # Whether other threads may copy its tensors out while training goes on.
    can_defer = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy_out(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Begin to copy `source` into `target`, which is staging memory. `record` tells when it is there."""
        memory.copy(target, source)

    def copy_in(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy `source`, which is host memory that is used again after this call, into `target`."""
        memory.copy(target, source)

    def follow_training(self) -> None:
        """On the training thread: order the copies from now on after the work that it has queued."""

    def hold_training(self) -> None:
        """On the training thread: order the work that it queues from now on after the copies so far."""

    def record(self) -> Callable[[], None]:
        """Returns the call that sleeps until the copies so far are done."""
        return lambda: None

    def synchronize(self) -> None:
        """Wait for all work on the device."""

    def pin(self, view: memoryview) -> Callable[[], None] | None:
        """Page-lock staging memory, if copies gain by that. Returns the call that undoes it."""
        return None

    def get_rng_state(self) -> torch.Tensor | None:
        """The state of the device's global generator; `None` if it has none, or is not in use."""
        return None

    def set_rng_state(self, state: torch.Tensor) -> None:
        """Does nothing on a machine that lacks the device."""


class Cpu(Device):
    can_defer = True


class Accelerator(Device):
    """Any `torch.accelerator`. The host waits for the work that is queued, and then for each copy."""

    def follow_training(self) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.device)

    def get_rng_state(self) -> torch.Tensor | None:
        module = torch.get_device_module(self.device)
        # Asking an idle device would create its context. MPS has none to create.
        is_in_use = getattr(module, "is_initialized", module.is_available)()
        return module.get_rng_state(self.device) if is_in_use else None

    def set_rng_state(self, state: torch.Tensor) -> None:
        if torch.accelerator.is_available():
            torch.get_device_module(self.device).set_rng_state(state, self.device)
