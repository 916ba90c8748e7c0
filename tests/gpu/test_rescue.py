"""Marks wait for nothing, and a rescue waits only for the work that came before its mark."""

import pytest
import torch

import tensorkeep as tk
from tensorkeep.devices.device import Accelerator
from tensorkeep.session.rescue import rescuer
from tests.gpu.device import DEVICE, WIDTH, build, busy, counted, lag, settle, simulated, train
from tests.session.rescue.parts import Boom, failing, logged
from tests.simgpu import control
from tests.training import assert_same, frozen


def resumes_exactly(root, step, wanted, **options):
    """`wanted` is the state one step later."""
    with tk.Checkpointer(root, other := build(1, **options)) as ckpt:
        restored = ckpt.restore()
    assert restored.step == step and not restored.inexact
    assert_same(frozen(train(other)), wanted)


@pytest.mark.parametrize("fused", [False, True])
def test_a_mark_and_its_fence_never_wait_for_the_device(root, fused):
    with tk.Checkpointer(root, state := train(build(fused=fused)), rescue=True) as ckpt:
        ckpt.maybe_save(1)
        settle()
        with counted() as counts, busy():
            for step in (2, 3):
                train(state)
                ckpt.maybe_save(step)
    assert not any(counts.get(name) for name in ("syncs", "d2h_blocking", "d2h_async", "h2d_blocking"))


def test_a_rescue_waits_for_the_step_that_the_device_has_yet_to_take(root):
    wanted = frozen(train(build(), 3))
    with failing(root, state := train(build())) as ckpt:
        ckpt.maybe_save(1)
        lag(0.5)
        train(state)
        ckpt.maybe_save(2)
        state["model"](torch.randn(4, WIDTH, device=DEVICE))
    resumes_exactly(root, 2, wanted)


@simulated
@pytest.mark.parametrize(("ahead", "fused"), [(0, False), (1, True), (6, False)])
def test_a_stuck_stream_is_rescued_however_far_the_host_has_run_ahead(root, ahead, fused, monkeypatch):
    monkeypatch.setattr(rescuer, "_CATCH_UP", 0.5)
    wanted = frozen(train(build(fused=fused), 3))
    ckpt = tk.Checkpointer(root, state := train(build(fused=fused), 2), rescue=True)
    ckpt.maybe_save(2)
    settle()
    with control.stopped():
        behind = torch.accelerator.current_stream().record_event()
        for step in range(3, 3 + ahead):
            train(state)
            ckpt.maybe_save(step)
        state["model"](torch.randn(4, WIDTH, device=DEVICE)).sum().backward()
        with pytest.raises(Boom), ckpt:
            raise Boom
        assert not behind.query()
    resumes_exactly(root, 2, wanted, fused=fused)


@simulated
def test_a_stream_that_goes_on_into_the_step_during_the_rescue_spoils_it(root, monkeypatch):
    ckpt, rescue = tk.Checkpointer(root, state := train(build(fused=True)), rescue=True), rescuer.Session.rescue
    ckpt.maybe_save(1)
    settle()

    def late(*arguments):
        control.call("go")
        torch.accelerator.synchronize()
        rescue(*arguments)

    monkeypatch.setattr(rescuer.Session, "rescue", late)
    with logged() as lines, control.stopped(), pytest.raises(Boom), ckpt:
        train(state)
        raise Boom
    assert lines == ["No rescue: an optimizer step has begun since maybe_save()."]
    assert not tk.checkpoints(root)


def test_a_write_that_no_version_counts_is_refused(root):
    with failing(root, state := train(build())) as ckpt:
        ckpt.maybe_save(1)
        state["model"][0].weight.data.mul_(0.5)
        settle()
    assert ckpt.lines == ["No rescue: model/0.weight changed after maybe_save()."]


def test_a_dead_device_is_named(root, monkeypatch):
    def fail():
        raise RuntimeError("an illegal memory access was encountered\nmore")

    with failing(root, train(build())) as ckpt:
        monkeypatch.setattr(Accelerator, "mark_training", lambda _: fail)
        ckpt.maybe_save(1)
    assert ckpt.lines == ["No rescue: the device has failed: RuntimeError: an illegal memory access was encountered."]
