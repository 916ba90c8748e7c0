import pytest
import torch

import tensorkeep as tk
from tensorkeep import devices
from tensorkeep.devices.device import Cpu


@pytest.fixture
def calls(monkeypatch):
    """What is asked of a device that has joined the table."""
    seen = []

    class Noting(Cpu):
        def copy_out(self, target, source):
            seen.append("out")
            super().copy_out(target, source)

        def copy_in(self, target, source):
            seen.append("in")
            super().copy_in(target, source)

    monkeypatch.setitem(devices.DEVICES, "cpu", Noting)
    devices.of.cache_clear()
    yield seen
    devices.of.cache_clear()


def test_a_device_in_the_table_makes_the_copies_of_a_save_and_a_restore(calls, root):
    # Flat tensors on the CPU need no device, so these are transposed.
    saved, live = torch.arange(6.0).view(2, 3).T, torch.zeros(2, 3).T
    tk.save({"w": saved}, root)
    tk.restore({"w": live}, root)
    assert calls == ["out", "in"] and torch.equal(live, saved)
