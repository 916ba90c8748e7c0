"""Saves beside CUDA graphs, which run no hook, and whose capture other threads can spoil."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep import devices
from tensorkeep.devices.arena import Arena
from tests.gpu.device import DEVICE, IS_SIMULATED, cuda, settle, side_stream, simulated, slow_copies
from tests.roots import held_up
from tests.simgpu import control
from tests.training import assert_same, frozen

pytestmark = cuda


@contextmanager
def captured():
    graph = control.Graph() if IS_SIMULATED else torch.cuda.CUDAGraph()
    with side_stream() if IS_SIMULATED else nullcontext(), graph if IS_SIMULATED else torch.cuda.graph(graph):
        yield graph


def stepped(make_optimizer):
    weight = nn.Parameter(torch.zeros(1 << 20, device=DEVICE))
    weight.grad = torch.ones_like(weight)
    (optim := make_optimizer([weight])).step()
    settle()
    return {"model": nn.ParameterList([weight]), "optim": optim}


@pytest.mark.parametrize("overlap", ["optimizer", "all"])
def test_a_step_that_a_graph_replays_does_not_leak_into_the_checkpoint(overlap, root):
    state = stepped(lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9))
    with captured() as graph:
        state["optim"].step()
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap=overlap) as ckpt:
        slow_copies(0.1)
        ckpt.save(1)
        graph.replay()
    slow_copies(0)
    assert not torch.equal(state["model"][0].cpu(), saved["model"]["0"].cpu())
    tk.restore(state, root)
    assert_same(frozen(state), saved)


def test_pinning_and_saving_in_the_background_leave_a_capture_alone(root):
    state, counter = stepped(torch.optim.AdamW), torch.zeros(1, device=DEVICE)
    with tk.Checkpointer(root, state) as ckpt:
        with held_up() as gate:
            saving = ckpt.save(1)
            with captured() as graph:
                counter += 1
                gate.set()
                arena = Arena(1 << 20)
                arena.pin(1, devices.of(counter.device))
                saving.result()
        graph.replay()
    assert counter.item() == 1


@simulated
def test_a_step_that_is_captured_during_a_save_waits_on_the_host(root):
    state = stepped(lambda parameters: torch.optim.AdamW(parameters, fused=True))
    with tk.Checkpointer(root, state) as ckpt, held_up():
        saved = frozen(state)
        ckpt.save(1)
        settle()
        slow_copies(0.2)
        # Set before the save, this would have had the state copied at once.
        state["optim"].param_groups[0]["capturable"] = True
        with captured() as graph:
            state["optim"].step()
        graph.replay()
    slow_copies(0)
    assert_same(*(list(of["optim"]["state"].values()) for of in (tk.load(root), saved)))
