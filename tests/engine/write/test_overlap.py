"""What goes on after `save` has returned never leaks into the checkpoint."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.devices import arena
from tests.children import PATIENCE, in_child
from tests.roots import fill, held_up, resumed, steps, weights
from tests.training import assert_same, frozen, make_state, train

OVERLAPS = ["none", "optimizer", "all"]


def trained(kind=torch.optim.AdamW, **options):
    state = make_state(width=128)
    optim = kind(state["model"].parameters(), **options)
    return train(state | {"optim": optim, "sched": torch.optim.lr_scheduler.StepLR(optim, 1)})


def assert_stored(root, saved):
    state = make_state(1, width=128)
    tk.restore(state, root)
    assert_same(frozen(state), saved)


@pytest.mark.parametrize("overlap", ["none", "optimizer"])
def test_changes_right_after_save_do_not_reach_the_checkpoint(overlap, root):
    state = trained() | {"losses": [1.0], "array": np.zeros(1 << 15), "average": torch.zeros(1 << 15)}
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap=overlap) as ckpt, held_up():
        future = ckpt.save(1)
        for tensor in (*state["model"].state_dict().values(), state["array"], state["average"]):
            tensor += 1
        for moments in state["optim"].state.values():
            moments["step"] += 1
        state["losses"].append(2.0)
        state["optim"].param_groups[0]["lr"] = 5
        assert not future.done() and not tk.checkpoints(root)
    tk.restore(state, root)
    assert_same(frozen(state), saved)


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_step_right_after_save_waits_for_the_copy(overlap, options, root):
    state = trained(**options)
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap=overlap) as ckpt, held_up() as waited:
        ckpt.save(1)
        train(state, 2)
        assert waited.is_set() is (overlap != "none")
    assert_stored(root, saved)


def test_a_step_waits_for_the_copy_and_not_for_the_write(root, monkeypatch):
    state, written, fsync = trained(), threading.Event(), os.fsync
    with tk.Checkpointer(fill(root, [0]), state, overlap="all", start_over=True) as ckpt:
        monkeypatch.setattr(os, "fsync", lambda file: (written.wait(PATIENCE), fsync(file)))
        future = ckpt.save(1)
        train(state)
        assert not future.done()
        written.set()


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("saves_inside", [False, True], ids=["before", "inside"])
@pytest.mark.filterwarnings("ignore:This save comes between")
def test_a_step_with_a_closure_does_not_leak_into_the_checkpoint(overlap, saves_inside, root):
    state = trained(fused=True)
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap=overlap) as ckpt, held_up():

        def closure():
            if saves_inside:
                ckpt.save(1)
            state["model"](torch.randn(6, 8)).sum().backward()

        if not saves_inside:
            ckpt.save(1)
        state["optim"].step(closure)
    assert_stored(root, saved)


def test_the_fence_outlasts_a_step_that_grad_scaler_skips(root):
    state, scaler = trained(), torch.amp.GradScaler("cpu")
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap="all") as ckpt, held_up() as waited:
        ckpt.save(1)
        for factor in (float("inf"), 1e-3):
            assert not waited.is_set()
            state["optim"].zero_grad()
            scaler.scale(state["model"](torch.randn(6, 8)).sum() * factor).backward()
            scaler.step(state["optim"])
            scaler.update()
        assert waited.is_set()
    assert_stored(root, saved)


def test_what_changes_outside_a_step_is_copied_at_once_even_with_overlap_all(root):
    model = nn.ModuleDict({"clipped": nn.Embedding(200, 128, max_norm=1), "average": nn.Linear(128, 128)})
    model.register_buffer("queue", torch.zeros(1 << 15))
    state = {"model": model, "optim": torch.optim.SGD(model["clipped"].parameters())}
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap="all") as ckpt, held_up():
        ckpt.save(1)
        model["clipped"](torch.arange(200))
        model["average"].weight.data += 1
        model.queue += 1
    assert_same(tk.load(root)["model"], saved["model"])


def test_an_optimizer_that_is_not_torchs_own_is_copied_at_once(root):
    class Swapping(torch.optim.AdamW):
        def swap(self):
            for tensor in (*self.state, *(moments["exp_avg"] for moments in self.state.values())):
                tensor.data.neg_()

    state = trained(Swapping)
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap="all") as ckpt, held_up():
        ckpt.save(1)
        state["optim"].swap()
    assert_stored(root, saved)


@pytest.mark.parametrize(("overlap", "name"), [("optimizer", "model.3.weight/exp_avg"), ("all", "model/3.weight")])
def test_a_change_behind_the_fences_back_fails_the_save(overlap, name, root):
    state = trained()
    weight = state["model"][3].weight
    with tk.Checkpointer(root, state, overlap=overlap, keep=1) as ckpt:
        ckpt.save(1).result()
        with held_up(), torch.no_grad():
            ckpt.save(2)
            (weight if overlap == "all" else state["optim"].state[weight]["exp_avg"]).zero_()
        with pytest.raises(tk.CheckpointError, match=f'{name} was changed.*overlap="none"'):
            ckpt.wait()
        train(state)
    assert os.listdir(root) == ["checkpoint_1"]


@pytest.mark.parametrize("change", [tk.restore, lambda state, _: state["model"].double()], ids=["restore", "dtype"])
def test_a_restore_or_a_new_dtype_right_after_save_spares_the_checkpoint(change, root, tmp_path):
    tk.save(train(make_state(2, width=128)), tmp_path / "other")
    state = trained()
    saved = frozen(state)
    with tk.Checkpointer(root, state, overlap="all") as ckpt, held_up():
        ckpt.save(1)
        change(state, tmp_path / "other")
    assert_stored(root, saved)


@pytest.mark.parametrize("overlap", OVERLAPS)
@pytest.mark.parametrize("limit", [1, 300_000, 2e6])
def test_staging_stays_within_its_limit_and_is_used_again(overlap, limit, root, monkeypatch):
    sizes, real = [], arena.Slot
    monkeypatch.setattr(arena, "Slot", lambda size: sizes.append(size) or real(size))
    state = train(make_state(width=700))
    with tk.Checkpointer(root, state, overlap=overlap, staging_limit=limit) as ckpt:
        for step in (1, 2):
            saved = frozen(state)
            ckpt.save(step)
            train(state)
    assert 0 < sum(sizes) <= max(limit, 1 << 17)
    tk.restore(state, root)
    assert_same(frozen(state), saved)


def test_a_child_forked_during_a_save_trains_saves_and_leaves_that_save_alone(root, tmp_path):
    state = trained()
    saved = frozen(state)

    def work():
        waited.set()
        train(state)
        ckpt.close()
        with pytest.raises(tk.StorageError, match="another writer"):
            tk.Checkpointer(root, state, start_over=True).save(2)
        return resumed(fill(tmp_path / "childs", [5]))

    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(0).result()
        with held_up() as waited:
            ckpt.save(1)
            assert in_child(work) == 5
            assert steps(root) == [0]
    assert_stored(root, saved)


def test_a_normal_exit_finishes_the_saves_in_flight(root, tmp_path):
    script = """
import sys, threading
import tensorkeep as tk
from tensorkeep.engine.write.transfer import Transfer
from tests.roots import weights

finish = Transfer.finish
Transfer.finish = lambda transfer: threading.main_thread().join() or finish(transfer)
tk.Checkpointer(sys.argv[1], weights(3)).save(3)
tk.save(weights(4), sys.argv[2], step=4, blocking=False)
"""
    repository = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", script, root, tmp_path / "one"], capture_output=True, cwd=repository)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (resumed(root), tk.load(tmp_path / "one")["w"][0]) == (3, 4)


def test_a_save_can_be_awaited_and_outlives_a_cancelled_wait(root):
    async def run(ckpt):
        with held_up():
            future = ckpt.save(1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0.01)
            assert not future.cancel()
        return await future

    with tk.Checkpointer(root, weights(1)) as ckpt:
        assert asyncio.run(run(ckpt)) == tk.open(root)


def test_an_error_in_the_training_loop_still_finishes_the_save(root):
    with pytest.raises(ZeroDivisionError), tk.Checkpointer(root, weights(1)) as ckpt, held_up():
        ckpt.save(1)
        raise ZeroDivisionError
    assert resumed(root) == 1


@pytest.mark.parametrize("is_seen", [False, True])
def test_the_next_plain_save_raises_a_background_failure_that_nobody_has_seen(is_seen, root):
    state = trained()
    with held_up():
        future = tk.save(state, root, blocking=False)
        state["optim"].state[state["model"][3].weight]["exp_avg"].zero_()
    with pytest.raises(tk.CheckpointError, match="was changed"):
        future.result() if is_seen else tk.save(state, root)
    tk.save(state, root)
    assert_stored(root, frozen(state))
