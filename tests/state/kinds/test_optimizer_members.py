"""Each parameter gets its own state, whatever it was called and whenever it joined the optimizer."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import tensorkeep as tk
from tests.state.nets import lists, moments, net, saved, step
from tests.training import assert_same, frozen
from tests.versions import needs_torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLASHES = {
    "child": lambda a, b: {"model": a, "model.head": b},
    "nested": lambda a, b: {"nets": {"a": a.head}, "nets.a": b},
    "number": lambda a, b: {1: a.head, "1": b},
}


def clashing(clash="child", steps=0, apart=False, names=None):
    a, b = net("head"), nn.Linear(4, 4)
    members = [a.parameters(), b.parameters()] if apart else [[*b.parameters(), *a.parameters()]]
    optimizers = [torch.optim.Adam(parameters) for parameters in members]
    for _ in range(steps):
        b(a(torch.randn(3, 4))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    entries = dict(zip(names, (a, b), strict=True)) if names else CLASHES[clash](a, b)
    return entries | {f"optim{at}": optimizer for at, optimizer in enumerate(optimizers)}


def states(state):
    return frozen({key: entry for key, entry in state.items() if str(key).startswith("optim")})


@pytest.mark.parametrize("apart", [False, True], ids=["one optimizer", "two"])
@pytest.mark.parametrize("clash", CLASHES)
def test_parameters_with_equal_dotted_names_keep_their_own_moments(root, clash, apart):
    old, new = saved(clashing(clash, 2, apart), root), clashing(clash, 0, apart)
    assert lists(tk.restore(new, root)) == {}
    assert_same(states(new), states(old))


def test_one_of_two_with_equal_dotted_names_is_restored_or_skipped_alone(root):
    old = saved(clashing(steps=2, apart=True), root)
    alone, skipping = clashing(apart=True), clashing(apart=True)
    tk.restore({key: alone[key] for key in ("model.head", "optim1")}, root)
    tk.restore(skipping, root, skip="model/head.*")
    for new in (alone, skipping):
        assert_same(states(new)["optim1"], states(old)["optim1"])
        assert not new["optim0"].state


@pytest.mark.parametrize("names", [("model.head", "other"), ("other", "model.head")])
def test_a_rename_can_make_or_end_equal_dotted_names(root, names):
    old, new = saved(clashing(steps=2, names=("model", names[0])), root), clashing(names=("model", names[1]))
    assert lists(tk.restore(new, root, rename={f"{names[0]}/": f"{names[1]}/"})) == {}
    assert_same(states(new), states(old))


def as_first_released(state):
    """The tree that the first release stored, in which the last state under a name replaced the others."""
    stored, names = frozen(state), ["model.head.weight", "model.head.bias"] * 2
    for optimizer in (entry for key, entry in stored.items() if key.startswith("optim")):
        optimizer["state"] = {names[at]: own for at, own in optimizer["state"].items()}
        optimizer["param_groups"][0]["params"] = [names[at] for at in optimizer["param_groups"][0]["params"]]
    return stored


def test_equal_names_of_the_first_release_are_exact_in_two_optimizers(root):
    old, new = clashing(steps=2, apart=True), clashing(apart=True)
    tk.save(as_first_released(old), root)
    assert lists(tk.restore(new, root)) == {}
    assert_same(states(new), states(old))


def test_equal_names_of_the_first_release_give_no_parameter_anothers_state(root):
    old, new = clashing(steps=2), clashing()
    tk.save(as_first_released(old), root)
    with pytest.warns(tk.CheckpointWarning, match="had one name at the save"):
        assert len(tk.restore(new, root).inexact) == 4
    assert_same(states(new)["optim0"]["state"], {at: states(old)["optim0"]["state"][at] for at in (2, 3)})


SCHEDULERS = {
    "none": None,
    "step": lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 20),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda n: 0.9**n),
}


def first_layer(kind=torch.optim.AdamW, scheduler=None, named=False):
    model = net("a", "b", "c")
    state = {"model": model, "optim": kind(model.a.named_parameters() if named else model.a.parameters(), lr=0.01)}
    return state | ({"sched": scheduler(state["optim"])} if scheduler else {})


def add_group(state, name, named=False):
    layer = getattr(state["model"], name)
    layer.zero_grad()
    members = layer.named_parameters(name) if named else layer.parameters()
    state["optim"].add_param_group({"params": members, "lr": 0.03, "initial_lr": 0.03, "weight_decay": 0.2})
    for key in {"base_lrs", "lr_lambdas"}.intersection(vars(state["sched"]) if "sched" in state else ()):
        items = getattr(state["sched"], key)
        items.append(0.03 if key == "base_lrs" else items[0])
    return state


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        torch.optim.AdamW,
        torch.optim.SGD,
        pytest.param(torch.optim.Adagrad, marks=needs_torch("2.13", "Adding a group to Adagrad")),
    ],
)
def test_groups_added_mid_run_come_back(root, kind, named):
    old, new = first_layer(kind, named=named), first_layer(kind, named=named)
    with tk.Checkpointer(root, old) as ckpt:
        step(add_group(step(add_group(step(old), "c", named)), "b", named))
        ckpt.save(3)
    assert lists(tk.restore(new, root)) == {}
    assert_same(frozen(new), frozen(old))
    assert_same(frozen(step(new, 2)), frozen(step(old, 2)))


@pytest.mark.parametrize("is_added_first", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_goes_on_with_a_group_added_mid_run(root, name, is_added_first):
    old = saved(step(add_group(step(first_layer(scheduler=SCHEDULERS[name])), "b"), 2), root)
    new = first_layer(scheduler=SCHEDULERS[name])
    if name == "lambda" and not is_added_first:
        with pytest.warns(tk.CheckpointWarning, match="add both before the restore"):
            assert tk.restore(new, root).inexact == ["sched/lr_lambdas"]
    else:
        assert lists(tk.restore(add_group(new, "b") if is_added_first else new, root)) == {}
    assert_same(frozen(step(new, 3)), frozen(step(old, 3)))


@pytest.mark.parametrize("options", [{"strict": False}, {"skip": "model/b.*"}, {"skip": "optim/state/model.b.*"}])
def test_a_group_that_is_not_wanted_is_not_added(root, options):
    old, new = saved(step(add_group(step(first_layer()), "b")), root), first_layer()
    tk.restore(new, root, **options)
    assert len(new["optim"].param_groups) == 1
    assert_same(moments(new), {name: own for name, own in moments(old).items() if name.startswith("a.")})


def test_a_group_that_the_run_began_with_is_not_added(root):
    with tk.Checkpointer(root, old := add_group(first_layer(), "b")) as ckpt:
        step(old)
        ckpt.save(1)
    with pytest.raises(tk.MismatchError, match=r"optim/state/model.b.weight +stored, not wanted"):
        tk.restore(first_layer(), root)


def test_moments_that_map_location_parts_from_their_parameters_are_warned_of(root):
    old, new = saved(step(first_layer()), root), first_layer()
    tk.restore(first_layer(), root, map_location="cpu")
    with pytest.warns(tk.CheckpointWarning, match="optim on meta, but .* on cpu, .* Leave map_location out") as caught:
        tk.restore(new, root, map_location="meta")
    assert [warning.filename for warning in caught] == [__file__]
    tk.restore(new, root)
    assert_same(frozen(step(new)), frozen(step(old)))


@pytest.mark.parametrize("is_stored", [True, False], ids=["into plain", "from plain"])
@pytest.mark.parametrize("special", ["fused", "capturable"])
def test_another_implementation_of_an_optimizer_loads_as_with_load_state_dict(root, special, is_stored):
    def make(is_special):
        model = net("a")
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), **{special: True} if is_special else {})}

    old, new, wanted = step(make(is_stored and special == "fused"), 2), make(not is_stored), make(not is_stored)
    # A capturable one takes no step on the CPU.
    old["optim"].param_groups[0]["capturable"] = is_stored and special == "capturable"
    tk.save(old, root)
    for name, values in frozen(old).items():
        wanted[name].load_state_dict(values)
    with nullcontext() if is_stored else pytest.warns(tk.CheckpointWarning, match=f"{special} is now .*, not True"):
        tk.restore(new, root)
    assert_same(frozen(new), frozen(wanted))
    if not wanted["optim"].param_groups[0]["capturable"]:
        assert_same(frozen(step(new, 2)), frozen(step(wanted, 2)))
