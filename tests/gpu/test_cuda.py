"""The CUDA path. Long kernels keep the GPU behind the host, so that a missing wait shows as wrong bits."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import tensorkeep as tk
from tensorkeep import devices
from tensorkeep.devices.arena import Slot
from tests.children import in_child
from tests.engine.test_tensors import DTYPES, noise
from tests.roots import held_up
from tests.training import assert_same, frozen

DEVICE = "cuda"


def lag():
    """Occupy the current stream for about a second."""
    torch.cuda._sleep(2 * 10**9)


def build(seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2048, 2048), nn.BatchNorm1d(2048), nn.Dropout(0.1), nn.Linear(2048, 8)).to(DEVICE)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), **options)}


def train(state, steps=1):
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"](torch.randn(4, 2048, device=DEVICE)).square().mean().backward()
        state["optim"].step()
    return state


@pytest.mark.parametrize("limit", [None, 1 << 22])
@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_save_between_queued_steps_resumes_bit_for_bit(options, overlap, limit, root):
    state = train(build(**options))
    with tk.Checkpointer(root, state, overlap=overlap, staging_limit=limit) as ckpt:
        ckpt.save(1).result()
        lag()
        train(state)
        ckpt.save(2)
        train(state, 2)
    other = build(1, **options)
    with tk.Checkpointer(root, other) as ckpt:
        assert ckpt.restore().inexact == []
    assert_same(frozen(train(other, 2)), frozen(state))


def test_neither_save_nor_step_makes_the_host_wait_for_the_gpu(root):
    state = train(build(fused=True))
    with tk.Checkpointer(root, state) as ckpt:
        # The first save pins memory, and the first step after it may allocate: both can wait for the device.
        with held_up():
            ckpt.save(1)
            train(state)
        ckpt.wait()
        for _ in range(10):
            lag()
        behind = torch.cuda.current_stream().record_event()
        ckpt.save(2)
        state["optim"].step()
        assert not behind.query()


def test_a_save_is_ordered_with_the_stream_that_training_uses(root):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {"t": torch.zeros(1 << 24, device=DEVICE)}
        with tk.Checkpointer(root, state) as ckpt:
            ckpt.save(0).result()
            lag()
            state["t"] += 1
            ckpt.save(1)
            state["t"] += 1
    assert tk.load(root)["t"].unique().tolist() == [1]


def test_a_restore_comes_after_the_work_that_is_queued(root):
    tk.save({"t": torch.ones(1 << 22)}, root)
    with torch.cuda.stream(torch.cuda.Stream()):
        live = torch.zeros(1 << 22, device=DEVICE)
        lag()
        live += 5
        tk.restore({"t": live}, root)
        assert live.unique().tolist() == [1]


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_every_dtype_and_view_keeps_its_bits(root):
    def tensors():
        made = {"host": torch.randn(5), "empty": torch.ones(0, 2, device=DEVICE)}
        for dtype in DTYPES:
            dense = noise(torch.bool if dtype is torch.bool else torch.uint8, 6, 4 * dtype.itemsize).to(DEVICE)
            made |= {str(dtype): dense.view(dtype), f"{dtype} strided": dense.clone().view(dtype)[:, ::2]}
        waves = torch.randn(1 << 21, dtype=torch.complex64, device=DEVICE)
        return made | {"conjugated": waves.conj(), "negated": waves.clone().conj().imag}

    state, live = tensors(), tensors()
    lag()
    tk.save(state, root)
    tk.restore(live, root)
    assert live["conjugated"].device == state["conjugated"].device
    for copy in (tk.load(root), live):
        assert_same(*tree_map_only(torch.Tensor, as_integers, (copy, state)))


def as_integers(tensor):
    """Torch cannot move every dtype off the GPU."""
    if tensor.is_complex():
        return tensor
    return tensor.resolve_neg().view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def test_load_gives_cpu_tensors_unless_told_otherwise(root):
    generator = torch.Generator(DEVICE).manual_seed(1)
    tk.save({"t": torch.arange(4, device=DEVICE), "generator": generator}, root)
    assert tk.load(root)["t"].is_cpu
    loaded = tk.load(root, map_location=DEVICE)
    assert loaded["t"].is_cuda and loaded["t"].tolist() == [0, 1, 2, 3]
    assert_same(*(torch.rand(3, device=DEVICE, generator=g) for g in (loaded["generator"], generator)))


def test_staging_memory_is_pinned_and_can_be_pinned_anew_once_freed():
    torch.ones(1, device=DEVICE)
    for _ in range(3):
        slot = Slot(1 << 23)
        slot.pin(devices.of(torch.device(DEVICE, 0)))
        assert torch.frombuffer(slot.view, dtype=torch.uint8).is_pinned()
        del slot


def test_a_fork_leaves_the_pinned_memory_to_the_parent(root):
    state = train(build())
    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1).result()
        in_child(ckpt.close)
        saved = frozen(train(state))
        ckpt.save(2)
    assert_same(tk.load(root)["model"], saved["model"])


def test_a_run_on_one_gpu_creates_no_context_on_another(root):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    script = """
import sys, torch, tensorkeep as tk
torch.cuda.set_device(1)
model = torch.nn.Linear(2048, 2048, device="cuda")
optim = torch.optim.AdamW(model.parameters())
with tk.Checkpointer(sys.argv[1], {"model": model, "optim": optim}) as ckpt:
    model.weight.sum().backward()
    optim.step()
    ckpt.save(1)
    ckpt.restore()
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert subprocess.check_output([sys.executable, "-c", script, root], text=True).strip() == "False"
