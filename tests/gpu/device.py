"""The device under test, real or simulated, and ways to keep it behind the host, so that a missing wait shows."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from tensorkeep.compat import accelerators
from tests.simgpu import control

DEVICE = (accelerators.built_for() or torch.device("cuda")).type
IS_SIMULATED = control.KIND is not None
WIDTH = 512

simulated = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulator's counts or faults")
cuda = pytest.mark.skipif(DEVICE != "cuda", reason="is about CUDA")
two_devices = pytest.mark.skipif(torch.accelerator.device_count() < 2, reason="needs two GPUs")


def lag(seconds=0.2):
    """Occupy the current stream for about that long."""
    if IS_SIMULATED:
        control.lag(seconds)
    elif DEVICE == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))
    else:
        square = torch.ones(4096, 4096, device=DEVICE)
        for _ in range(int(seconds * 200)):
            square @ square


@contextmanager
def busy():
    """Fails if the host has waited within for the work that was queued before."""
    with control.stopped() if IS_SIMULATED else _lagging():
        behind = torch.accelerator.current_stream().record_event()
        yield
        assert not behind.query(), "the host has waited for the device"


@contextmanager
def _lagging():
    lag(5)
    yield


def slow_copies(seconds):
    """A real device's stay as they are."""
    if IS_SIMULATED:
        control.configure(copy_us=seconds * 1e6)


@contextmanager
def side_stream():
    with torch.Stream(DEVICE):
        yield


def settle():
    """Wait for the device, and for memory that is being pinned."""
    torch.accelerator.synchronize()
    for thread in threading.enumerate():
        if thread.name == "tensorkeep-warm":
            thread.join()


@contextmanager
def counted():
    """Yields what will have happened within. On a real device it stays empty."""
    found = {}
    if IS_SIMULATED:
        control.counts()
    yield found
    if IS_SIMULATED:
        found.update(control.counts())


def assert_never_blocked(counts):
    if IS_SIMULATED:
        assert (counts["syncs"], counts["d2h_blocking"], counts["h2d_blocking"], counts["pins"]) == (0, 0, 0, 0)
        assert counts["d2h_async"]


def make_model(seed=0, device=DEVICE):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 8)).to(
        device
    )


def build(seed=0, device=DEVICE, **options):
    model = make_model(seed, device)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), **options)}


def local(state):
    return tree_map_only(DTensor, DTensor.to_local, {name: entry.state_dict() for name, entry in state.items()})


def train(state, steps=1):
    device = next(state["model"].parameters()).device
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"](torch.randn(4, WIDTH, device=device)).square().mean().backward()
        state["optim"].step()
    return state
