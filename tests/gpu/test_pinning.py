"""Staging memory is pinned once, ahead of the first save, and saves work without it."""

import warnings

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep import devices
from tensorkeep.devices.arena import Arena
from tests.children import in_child
from tests.gpu.device import DEVICE, assert_never_blocked, build, counted, settle, simulated, train
from tests.gpu.programs import in_new_process
from tests.simgpu import control
from tests.training import assert_same, frozen


def test_staging_memory_is_pinned_and_can_be_pinned_anew_once_freed():
    torch.ones(1, device=DEVICE)
    for _ in range(3):
        arena = Arena(None)
        arena.pin(2, devices.of(torch.device(DEVICE, 0)))
        assert torch.frombuffer(arena.take().view, dtype=torch.uint8).is_pinned()
        arena.release()


def test_a_fork_leaves_the_pinned_memory_to_the_parent(root):
    state = train(build())
    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1).result()
        in_child(ckpt.close)
        saved = frozen(train(state))
        ckpt.save(2)
    assert_same(tk.load(root)["model"], saved["model"])


def pins_of_a_run(root):
    weight = nn.Parameter(torch.zeros(1 << 22, device=DEVICE))
    state = {"model": nn.ParameterList([weight]), "optim": torch.optim.AdamW([weight], fused=True)}
    weight.grad = torch.ones_like(weight)
    with tk.Checkpointer(root, state) as ckpt:
        with counted() as ahead:
            state["optim"].step()
            settle()
        with counted() as saves:
            for step in (1, 2):
                ckpt.save(step).result()
    return ahead["pins"], saves


@simulated
def test_memory_is_pinned_in_one_piece_before_the_first_save(root):
    ahead, saves = in_new_process(pins_of_a_run, root)
    assert ahead == 1
    assert_never_blocked(saves)


def pins_of_three_saves(root, blocking):
    state, pins = {"t": torch.ones(1 << 23, device=DEVICE)}, []
    for _ in range(3):
        with counted() as counts:
            tk.save(state, root, blocking=blocking)
        pins.append(counts["pins"])
    return pins


@simulated
@pytest.mark.parametrize("blocking", [False, True])
def test_saves_without_a_checkpointer_pin_once(blocking, root):
    assert in_new_process(pins_of_three_saves, root, blocking) == [1, 0, 0]


def warnings_without_pinning(root, has_checkpointer):
    control.configure(fail_pinning=True)
    state = build()
    with warnings.catch_warnings(record=True, action="always") as caught, tk.Checkpointer(root, state) as ckpt:
        for step in (1, 2, 3):
            saved = frozen(train(state))
            ckpt.save(step) if has_checkpointer else tk.save(state, root, blocking=False)
        train(state)
        ckpt.wait()
        tk.restore(state, root)
    assert_same(frozen(state), saved)
    return [str(warning.message) for warning in caught if warning.category is tk.CheckpointWarning]


@simulated
@pytest.mark.parametrize("has_checkpointer", [True, False])
def test_memory_that_cannot_be_pinned_costs_one_warning_and_no_save(has_checkpointer, root):
    (warning,) = in_new_process(warnings_without_pinning, root, has_checkpointer)
    assert "cannot be pinned" in warning
