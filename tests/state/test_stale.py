"""`state_dict()` in place of the object, as `torch.save` has it: a warning as soon as a save of it is out of date."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

import tensorkeep as tk
from tests.state.nets import net, step, with_adam
from tests.training import assert_same, frozen, make_state, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("name", ["optim", "sched"])
@pytest.mark.parametrize("before", [0, 1])
@pytest.mark.parametrize("saves_fresh", [False, True])
def test_the_first_stale_save_warns_and_no_other(root, name, before, saves_fresh):
    live = train(make_state(), before)
    with tk.Checkpointer(root, {"model": live["model"], "run": {name: live[name].state_dict()}}) as ckpt:
        if saves_fresh:
            ckpt.save()
        train(live, 2)
        with pytest.warns(tk.CheckpointWarning, match=f"run/{name} is a state_dict.. that was taken earlier") as caught:
            ckpt.save()
        assert len(caught) == 1
        train(live)
        ckpt.save()


def test_the_object_itself_is_the_remedy(root):
    live, other = make_state(), make_state(1)
    state = live | {"optim": live["optim"].state_dict()}
    train(live)
    with pytest.warns(tk.CheckpointWarning, match="Put the AdamW itself in the state"):
        tk.save(state, root)
    tk.save(live, root)
    tk.restore(other, root)
    assert_same(frozen(other), frozen(live))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_state_dict_that_is_taken_for_each_save_does_not_warn(root, kind):
    live = {"model": (model := net("a")), "optim": (optim := kind(model.parameters()))}
    live["sched"] = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optim, 1)])
    for _ in range(3):
        tk.save({name: entry.state_dict() for name, entry in live.items()}, root)
        step(live)


def test_a_state_dict_that_shares_all_that_has_changed_does_not_warn(root):
    live = step(with_adam(net("a")))
    held = {"optim": live["optim"].state_dict()}
    tk.save(held, root)
    step(live)
    tk.save(held, root)
    assert_same(tk.load(root)["optim"], live["optim"].state_dict())


def test_copies_that_are_kept_on_purpose_do_not_warn(root):
    live = make_state()
    first = copy.deepcopy(live["optim"].state_dict())
    best = frozen(train(live))
    train(live, 2)
    tk.save(best, root)
    tk.save(live | {"first": first}, root)
    tk.save(tk.load(root), root)
