"""The random numbers of every device that is in use go on as they would have."""

import pytest
import torch

import tensorkeep as tk
from tests.gpu.device import DEVICE, two_devices
from tests.gpu.programs import in_new_process


def draws_of_a_run(root, where, current):
    """Each run restores before it has used a device, or as early as its state allows."""
    torch.manual_seed(0)
    if current:
        torch.accelerator.set_device_index(current)
    state = {f"t{at}": torch.zeros(2, device=f"{DEVICE}:{index}") for at, index in enumerate(where)}

    def draw():
        return [torch.rand(3, device=f"{DEVICE}:{index}").tolist() for index in where or [current]]

    with tk.Checkpointer(root, state | {"step": 0}) as ckpt:
        if not ckpt.restore():
            draw()
            torch.rand(3, device=f"{DEVICE}:{(where or [current])[-1]}")
            ckpt.save(1)
    return draw()


def test_a_restore_before_the_first_use_of_the_device_outranks_an_earlier_seed(root):
    assert in_new_process(draws_of_a_run, root, [], 0) == in_new_process(draws_of_a_run, root, [], 0)


@two_devices
@pytest.mark.parametrize(
    ("saved", "restored"),
    [(([1], 0), ([1], 0)), (([0, 1], 0), ([0, 1], 0)), (([1], 1), ([0], 0)), (([1], 0), ([1], 1))],
    ids=["not the current one", "both", "moved", "made current"],
)
def test_generators_follow_the_devices_that_hold_the_state(saved, restored, root):
    try:
        wanted = draws_of_a_run(root, *saved)
        torch.accelerator.set_device_index(0)
        assert draws_of_a_run(root, *restored) == wanted
    finally:
        torch.accelerator.set_device_index(0)
