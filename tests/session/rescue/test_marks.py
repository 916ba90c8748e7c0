"""Whatever happens between a mark and the failure, a rescue holds just what a save at the mark holds, or is refused."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.state.marks import holding
from tests.roots import steps
from tests.session.rescue.parts import failing
from tests.training import assert_same, make_state, train


class Average:
    def __init__(self, model):
        self.shadow, self.count = {name: p.detach().clone() for name, p in model.named_parameters()}, 0

    def state_dict(self):
        return {"shadow": self.shadow, "count": self.count}

    def load_state_dict(self, saved):
        self.shadow, self.count = saved["shadow"], saved["count"]


class Counting(nn.Module):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, saved):
        self.calls = saved["calls"]


def build():
    state = make_state(width=160)
    state["model"].register_buffer("queue", torch.zeros(200, 200).t())
    tied = state["model"][3].weight
    return state | {
        "ema": Average(state["model"]),
        "teacher": nn.Linear(160, 160).requires_grad_(False),
        "counting": Counting(),
        "plain": {"losses": [1.0], "array": np.zeros(30_000), "generator": torch.Generator(), "tied": tied},
    }


def compare(root, state, before_mark=lambda _: None, after_mark=lambda _: None):
    """The log of a run that fails after step 3, once any checkpoint is seen to equal a save's."""
    with failing(root, state) as ckpt:
        for step in (1, 2):
            train(state)
            ckpt.maybe_save(step)
        train(state)
        before_mark(state)
        ckpt.maybe_save(3)
        tk.save(state, root.with_name("saved"))
        after_mark(state)
    if root.exists() and steps(root):
        rescued, saved = tk.load(root), tk.load(root.with_name("saved"))
        for values in (rescued, saved):
            if "plain" in values:
                values["plain"]["generator"] = values["plain"]["generator"].get_state()
        assert_same(rescued, saved)
        assert ckpt.lines == ["Rescued step 3."]
    return ckpt.lines


def moments(state):
    return state["optim"].state[state["model"][3].weight]


def add_group(state):
    state["model"].extra = nn.Parameter(torch.ones(300))
    state["optim"].add_param_group({"params": [state["model"].extra], "initial_lr": 0.1})


def set_data(tensor, value):
    tensor.data = value


BEFORE = {
    "nothing": lambda s: None,
    "a new parameter and group": add_group,
    "a replaced parameter": lambda s: setattr(s["teacher"], "weight", nn.Parameter(torch.ones(3, 200))),
    "a parameter with other memory": lambda s: set_data(s["teacher"].weight, torch.ones(160, 160)),
    "a replaced buffer": lambda s: setattr(s["model"], "queue", torch.ones(5)),
    "a shrunken buffer": lambda s: s["model"][1].running_mean.resize_(7),
    "a new layer": lambda s: s["model"].append(nn.Linear(2, 2)),
    "a deleted layer": lambda s: s["model"].pop(2),
    "another dtype": lambda s: s["teacher"].half(),
    "a thawed parameter": lambda s: s["teacher"].requires_grad_(True),
    "a hook": lambda s: s["model"].register_state_dict_post_hook(lambda m, d, p, _: d.update(more=torch.ones(1))),
    "a replaced moment": lambda s: moments(s).update(exp_avg=torch.ones(160, 160)),
    "a cleared optimizer": lambda s: s["optim"].state.clear(),
    "a loaded optimizer": lambda s: s["optim"].load_state_dict(train(make_state(1, 160))["optim"].state_dict()),
    "a tensor as the rate": lambda s: s["optim"].param_groups[0].update(lr=torch.tensor(0.5)),
    "a replaced entry": lambda s: s.update(teacher=nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)),
    "a new entry": lambda s: s.update(head=tk.Trainable(nn.Linear(4, 4)), own=tk.PerRank(nn.Linear(90, 90))),
    "extra state": lambda s: setattr(s["counting"], "calls", 5),
}


@pytest.mark.filterwarnings("ignore:These differed between the ranks")
@pytest.mark.parametrize("change", BEFORE)
def test_a_mark_sees_what_has_changed_since_the_one_before(root, change):
    assert compare(root, build(), before_mark=BEFORE[change]) == ["Rescued step 3."]


HARMLESS = {
    "a forward and a backward pass": lambda s: s["model"](torch.randn(6, 8)).sum().backward(),
    "a buffer, through .data": lambda s: s["model"].queue.data[3, 5].fill_(1),
    "a replaced buffer": lambda s: setattr(s["model"], "queue", torch.ones(5)),
    "a replaced parameter": lambda s: setattr(s["model"][0], "weight", nn.Parameter(torch.ones(1))),
    "a tiny parameter": lambda s: s["model"][4].bias.data.clamp_(0, 0),
    "the scheduler and the rate": lambda s: [s["sched"].step() for _ in range(4)],
    "plain values": lambda s: s["plain"]["losses"].append(2.0),
    "one element of an array": lambda s: s["plain"]["array"].put(7, 1),
    "a generator": lambda s: torch.rand(3, generator=s["plain"]["generator"]),
    "an object's values": lambda s: vars(s["ema"]).update(count=1, shadow={}),
    "extra state": lambda s: setattr(s["counting"], "calls", 5),
    "a cleared optimizer": lambda s: s["optim"].state.clear(),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_what_changes_after_the_mark_is_rescued_as_it_was(root, change):
    assert compare(root, build(), after_mark=HARMLESS[change]) == ["Rescued step 3."]


def step_of_another(state):
    torch.optim.SGD([state["model"][0].weight], 0.1, fused=True).step()


SPOILING = {
    "a step": (train, "an optimizer step has begun"),
    "another optimizer's step": (step_of_another, "an optimizer step has begun"),
    "one element of a weight": (lambda s: s["teacher"].weight[0, 0].fill_(1), "teacher/weight changed"),
    "a weight, through .data": (lambda s: s["teacher"].weight.data.mul_(0.99), "teacher/weight changed"),
    "a weight's memory": (lambda s: set_data(s["teacher"].weight, torch.ones(160, 160)), "teacher/weight changed"),
    "a weight's freed memory": (lambda s: s["teacher"].weight.untyped_storage().resize_(0), "teacher/weight changed"),
    "a moment": (lambda s: moments(s)["exp_avg"].zero_(), "optim/state/model.3.weight/exp_avg changed"),
    "an average": (lambda s: s["ema"].shadow["3.weight"].data.mul_(0.99), "ema/shadow/3.weight changed"),
}


@pytest.mark.parametrize("change", SPOILING)
def test_what_cannot_be_undone_is_refused_with_its_name(root, change):
    spoil, reason = SPOILING[change]
    (line,) = compare(root, build(), after_mark=spoil)
    assert line.startswith(f"No rescue: {reason}")
    assert not root.exists()


def test_a_weight_that_changes_in_each_forward_pass_is_copied_once_that_has_been_seen(root):
    state = build()

    def follow(*_):
        state["teacher"].weight.data.lerp_(state["model"][3].weight.data, 0.1)

    state["model"].register_forward_pre_hook(follow)
    assert compare(root, state, after_mark=lambda s: s["model"](torch.randn(6, 8))) == ["Rescued step 3."]


def test_a_change_while_the_rescue_reads_is_not_committed(root):
    state, snapshot = build(), holding.Holding.leaves_of

    def spoil(*arguments):
        state["teacher"].weight.add_(1)
        return snapshot(*arguments)

    with mock.patch.object(holding.Holding, "leaves_of", spoil):
        assert compare(root, state) == ["No rescue: teacher/weight changed after maybe_save()."]
    assert not list(root.rglob("*.safetensors"))


def test_an_array_that_is_too_large_to_copy_is_warned_of_once_and_training_goes_on(root, monkeypatch):
    monkeypatch.setattr(holding, "COPY_LIMIT", 200_000)
    with pytest.warns(tk.CheckpointWarning, match="cannot be rescued.*plain/array.* ordinary tensor") as caught:
        (line,) = compare(root, build())
    assert len(caught) == 1 and line.startswith("No rescue: the state could not be marked")
    state = build()
    state["plain"]["array"] = torch.tensor(state["plain"]["array"])
    assert compare(root, state) == ["Rescued step 3."]


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "NAdam", "SparseAdam", "LBFGS"])
def test_other_optimizers(root, kind):
    model = nn.Embedding(300, 8, sparse=kind == "SparseAdam")
    state = {"model": model, "optim": getattr(torch.optim, kind)(model.parameters(), lr=0.1)}

    def loss():
        model.zero_grad()
        (value := model(torch.arange(9)).pow(4).sum()).backward()
        return value

    with failing(root, state) as ckpt:
        for step in (1, 2, 3):
            state["optim"].step(loss)
            ckpt.maybe_save(step)
        tk.save(state, root.with_name("saved"))
        loss()
    assert_same(tk.load(root), tk.load(root.with_name("saved")))


def test_a_mark_draws_no_random_number_and_asks_no_module_or_optimizer_for_its_state(root):
    state = make_state()
    with tk.Checkpointer(root, train(state), rescue=True) as ckpt:
        ckpt.maybe_save(1)
        train(state)
        before = torch.get_rng_state(), random.getstate()
        with (
            mock.patch.object(nn.Module, "state_dict", side_effect=SystemExit),
            mock.patch.object(torch.optim.Optimizer, "state_dict", side_effect=SystemExit),
        ):
            ckpt.maybe_save(2)
        assert_same((torch.get_rng_state(), random.getstate()), before)
