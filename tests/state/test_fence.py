"""The fence holds for whoever steps on a save's tensors, and for nobody else."""

import copy
import gc
import weakref

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tensorkeep as tk
from tests.roots import held_up
from tests.training import assert_same, frozen, make_state, train


def fused(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def trained():
    model = make_state(width=128)["model"]
    return stepped({"model": model, "optim": fused(model)})


def stepped(state, step=None):
    state["model"](torch.randn(6, 8)).square().mean().backward()
    (step or state["optim"].step)()
    state["optim"].zero_grad()
    return state


def assert_stored(root, saved):
    state = trained()
    tk.restore(state, root)
    assert_same(frozen(state), saved)


@pytest.mark.parametrize("shares", ["moments and weights", "moments", "weights"])
def test_a_rebuilt_optimizer_does_not_leak_into_the_checkpoint(root, shares):
    state = trained()
    saved, model = frozen(state), state["model"] if "weights" in shares else copy.deepcopy(state["model"])
    with tk.Checkpointer(root, state, overlap="all") as ckpt, held_up() as waited:
        ckpt.save(1)
        new = fused(model)
        if "moments" in shares:
            new.load_state_dict(state["optim"].state_dict())
        state["optim"].state.clear()
        stepped({"model": model, "optim": new})
        assert waited.is_set()
    assert_stored(root, saved)


@pytest.mark.parametrize("is_global", [False, True], ids=["own", "global"])
def test_the_fence_runs_before_an_earlier_hook(root, is_global):
    def decay(optimizer, *_):
        for moments in optimizer.state.values():
            moments["exp_avg"].data.mul_(0.5)

    state = trained()
    saved = frozen(state)
    register = register_optimizer_step_pre_hook if is_global else state["optim"].register_step_pre_hook
    with register(decay), tk.Checkpointer(root, state) as ckpt, held_up():
        ckpt.save(1)
        stepped(state)
    assert_stored(root, saved)


def test_a_step_that_was_compiled_before_the_save_waits(root):
    state = trained()
    step = torch.compile(state["optim"].step, backend="eager")
    with tk.Checkpointer(root, state) as ckpt:
        for number in range(2):
            saved = frozen(stepped(state, step))
            with held_up() as waited:
                ckpt.save(number)
                stepped(state, step)
                assert waited.is_set()
            ckpt.wait()
    assert_stored(root, saved)


def test_an_optimizer_of_other_tensors_does_not_wait(root):
    other = make_state(width=128)
    with tk.Checkpointer(root, trained()) as ckpt, held_up() as waited:
        ckpt.save(1)
        train(other, 2)
        assert not waited.is_set()


@pytest.mark.parametrize("saves", [1, 10])
def test_optimizers_that_were_replaced_are_freed(root, saves):
    state, replaced = trained(), []
    with tk.Checkpointer(root, state) as ckpt:
        for number in range(10):
            if number < saves:
                ckpt.save(number).result()
            replaced.append(weakref.ref(state["optim"]))
            state["optim"] = fused(state["model"])
            stepped(state)
        gc.collect()
        assert [optimizer() for optimizer in replaced] == [None] * 10


@pytest.mark.filterwarnings("error::UserWarning")
def test_optimizers_that_were_replaced_and_kept_have_no_pending_gradients(root):
    state, kept = trained(), []
    with tk.Checkpointer(root, state) as ckpt:
        for number in range(11):
            kept.append(state["optim"])
            state["optim"] = fused(state["model"])
            state["model"](torch.randn(6, 8)).sum().backward()
            state["optim"].step()
            ckpt.save(number)
