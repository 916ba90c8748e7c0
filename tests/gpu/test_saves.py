"""A save has the state at the call, however far the device is behind the host."""

import functools
import gc
import logging
import re
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import tensorkeep as tk
from tensorkeep import devices
from tensorkeep.devices.device import Serial
from tensorkeep.engine.write import sinks
from tensorkeep.engine.write.staging import Staging
from tests.engine.test_tensors import DTYPES, noise
from tests.gpu.device import (
    DEVICE,
    IS_SIMULATED,
    assert_never_blocked,
    build,
    busy,
    counted,
    lag,
    settle,
    side_stream,
    simulated,
    slow_copies,
    train,
    two_devices,
)
from tests.gpu.programs import in_new_process
from tests.roots import held_up, steps
from tests.simgpu import control
from tests.training import assert_same, frozen


@pytest.mark.parametrize("limit", [None, 1 << 20])
@pytest.mark.parametrize("overlap", ["none", "optimizer", "all"])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
def test_a_save_between_queued_steps_resumes_bit_for_bit(options, overlap, limit, root):
    state = train(build(**options))
    with tk.Checkpointer(root, state, overlap=overlap, staging_limit=limit) as ckpt:
        ckpt.save(1).result()
        lag(0.1)
        train(state)
        ckpt.save(2)
        train(state, 2)
    other = build(1, **options)
    with tk.Checkpointer(root, other) as ckpt:
        assert ckpt.restore().inexact == []
    assert_same(frozen(train(other, 2)), frozen(state))


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_neither_save_nor_step_makes_the_host_wait_for_the_gpu(keeps_gradients, root):
    state = train(build(fused=True))
    with tk.Checkpointer(root, state) as ckpt:
        # The first step after a save may allocate, which can wait for the device.
        with held_up():
            ckpt.save(1)
            train(state)
        ckpt.wait()
        if keeps_gradients:
            state["optim"].zero_grad(set_to_none=False)
        with counted() as counts:
            with busy():
                ckpt.save(2)
                state["optim"].step()
            ckpt.wait()
    assert_never_blocked(counts)


def test_a_save_comes_after_the_work_that_is_queued_and_before_what_follows(root):
    with side_stream():
        state = {"t": torch.zeros(1 << 22, device=DEVICE)}
        with tk.Checkpointer(root, state) as ckpt:
            ckpt.save(0).result()
            slow_copies(0.1)
            lag(0.5)
            state["t"] += 1
            ckpt.save(1)
            state["t"] += 1
    assert tk.load(root)["t"].unique().tolist() == [1]


@two_devices
def test_a_state_on_two_gpus_is_saved_and_restored_in_turn_with_the_work_of_each(root):
    state = {f"t{index}": torch.zeros(1 << 20, device=f"{DEVICE}:{index}") for index in (0, 1)}

    def add_one():
        for tensor in state.values():
            with torch.accelerator.device_index(tensor.device.index):
                lag()
            tensor += 1

    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(0).result()
        slow_copies(0.3)
        add_one()
        ckpt.save(1)
        add_one()
        ckpt.wait()
        slow_copies(0.05)
        add_one()
        ckpt.restore()
    assert [tensor.unique().tolist() for tensor in state.values()] == [[1], [1]]


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_comes_after_the_copies_that_a_save_has_left_for_later(fused, root):
    weight = nn.Parameter(torch.zeros(1 << 20, device=DEVICE))
    optim = torch.optim.AdamW([weight], fused=fused)
    weight.grad = torch.ones_like(weight)
    optim.step()
    saved = frozen(state := {"weight": weight, "optim": optim})
    with tk.Checkpointer(root, state, overlap="all") as ckpt, held_up():
        slow_copies(0.1)
        ckpt.save(1)
        optim.step()
    slow_copies(0)
    stored = tk.load(root)
    assert_same(stored["weight"], saved["weight"].detach())
    assert_same(*(list(of["optim"]["state"].values()) for of in (stored, saved)))


@pytest.mark.parametrize("then_steps", [False, True])
def test_a_weight_that_is_changed_while_its_copy_is_queued_fails_the_save(then_steps, root):
    state, queued = train(build(fused=True)), threading.Event()
    with tk.Checkpointer(root, state, overlap="all") as ckpt:
        ckpt.save(1).result()
        drop_all = Staging.drop_all
        with mock.patch.object(Staging, "drop_all", lambda staging: (queued.set(), drop_all(staging))), busy():
            saving = ckpt.save(2)
            assert queued.wait(60)
            time.sleep(0.05)
            with torch.no_grad():
                state["model"][0].weight.clamp_(-0.01, 0.01)
            if then_steps:
                state["optim"].step()
        assert isinstance(saving.exception(), tk.CheckpointError)
        with pytest.raises(tk.CheckpointError, match=r"model/0.weight was changed outside"):
            saving.result()
    assert steps(root) == [1]


def test_a_failed_save_does_not_leave_copies_running_into_its_memory(root):
    state = {"fine": torch.ones(1 << 22, device=DEVICE), "cut": torch.ones(1 << 10, device=DEVICE)}
    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1).result()
        state["cut"].untyped_storage().resize_(4)
        lag(0.5)
        behind = torch.accelerator.current_stream().record_event()
        with pytest.raises(tk.UnsupportedError, match="cut"):
            ckpt.save(2)
        has_waited = behind.query()
        settle()
    assert has_waited


def test_temporaries_are_freed_once_they_are_copied(root):
    made, disk = [], threading.Event()

    class Averaged:
        def state_dict(self):
            made.append(weakref.ref(mean := torch.ones(1 << 20, device=DEVICE)))
            return {"mean": mean}

        def load_state_dict(self, state):
            pass

    state, write = train(build()) | {"averaged": Averaged()}, sinks.PlainSink.write
    slow_disk = mock.patch.object(sinks.PlainSink, "write", lambda *args: disk.wait() and write(*args))
    with slow_disk, tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1)
        deadline = time.monotonic() + 20
        while any(mean() is not None for mean in made) and time.monotonic() < deadline:
            time.sleep(0.01)
        is_freed = made and all(mean() is None for mean in made)
        disk.set()
    assert is_freed and tk.load(root)["averaged"]["mean"].unique().tolist() == [1]


@simulated
def test_the_stall_of_the_training_stream_is_logged_and_counted_but_work_that_was_queued_is_not(root, caplog):
    caplog.set_level(logging.INFO, "tensorkeep")
    with tk.Checkpointer(root, {"t": torch.ones(1000, device=DEVICE)}, every="auto") as ckpt:
        slow_copies(0.5)
        with busy():
            ckpt.save(1)
            time.sleep(1.5)
        ckpt.wait()
        stalled = re.search(r"stalled ([\d.]+) ms", caplog.text)
        assert stalled and 250 < float(stalled[1]) < 1400
        assert ckpt._session.cost > 0.25


def test_a_device_with_one_queue_is_copied_from_by_the_calling_thread_alone(root, monkeypatch):
    seen = set()

    class Noting(Serial):
        def copy_out(self, target, source):
            seen.add(threading.current_thread())
            super().copy_out(target, source)

    assert devices.DEVICES["mps"] is Serial
    state = train(build()) | {"steady": nn.Parameter(torch.ones(1 << 20, device=DEVICE), requires_grad=False)}
    monkeypatch.setitem(devices.DEVICES, DEVICE, Noting)
    monkeypatch.setattr(devices, "of", functools.cache(devices.of.__wrapped__))
    with tk.Checkpointer(root, state, staging_limit=1 << 20) as ckpt:
        for step in (1, 2):
            saved = frozen(train(state))
            ckpt.save(step)
        train(state)
        ckpt.wait()
        settle()
        with side_stream():
            lag(0.5)
            state["steady"].data += 1
            ckpt.restore()
        settle()
    assert seen == {threading.current_thread()}
    assert_same(frozen(state), saved)


@pytest.mark.filterwarnings("ignore:.*experimental", "ignore:.*has NaN")
def test_every_dtype_and_view_keeps_its_bits(root):
    def tensors():
        made = {"host": torch.randn(5), "empty": torch.ones(0, 2, device=DEVICE)}
        for dtype in DTYPES:
            dense = noise(torch.bool if dtype is torch.bool else torch.uint8, 6, 4 * dtype.itemsize).to(DEVICE)
            made |= {str(dtype): dense.view(dtype), f"{dtype} strided": dense.clone().view(dtype)[:, ::2]}
        waves = torch.randn(1 << 20, dtype=torch.complex64, device=DEVICE)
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


def contexts_after_a_run_on_the_second_gpu(root, is_current):
    if is_current:
        torch.accelerator.set_device_index(1)
    state = build(device=f"{DEVICE}:1")
    with tk.Checkpointer(root, state) as ckpt:
        for step in (1, 2):
            train(state)
            ckpt.save(step)
        ckpt.restore()
    gc.collect()
    has_context = (
        (lambda index: control.call("has_context", index)) if IS_SIMULATED else torch._C._cuda_hasPrimaryContext
    )
    return [bool(has_context(index)) for index in (0, 1)]


@two_devices
@pytest.mark.skipif(DEVICE != "cuda" and not IS_SIMULATED, reason="cannot ask for contexts")
@pytest.mark.parametrize("is_current", [True, False])
def test_a_run_on_one_gpu_creates_no_context_on_another(is_current, root):
    assert in_new_process(contexts_after_a_run_on_the_second_gpu, root, is_current) == [False, True]


def test_a_metric_that_is_dropped_is_not_read_from_the_device(root):
    state = build()
    train(state)
    with tk.Checkpointer(root, state, every=100, keep=tk.Best("loss", "min")) as ckpt:
        ckpt.save(1, metrics={"loss": 0.5}).result()
        ckpt.maybe_save(2)
        loss = torch.ones((), device=DEVICE)
        with counted() as counts, pytest.warns(tk.CheckpointWarning, match="may have kept"):
            ckpt.maybe_save(3, metrics={"loss": loss})
    assert not any(counts.get(name) for name in ("syncs", "d2h_blocking", "d2h_async"))
