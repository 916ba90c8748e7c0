"""A stored setting that replaces one which the script has just given is told of, and nothing else is."""

import json
import re
import warnings

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import tensorkeep as tk
from tests.state.nets import moments, net, weights
from tests.state.test_optimizers import SCHEDULERS, scheduler
from tests.training import assert_same, frozen

# In older versions of torch, `SequentialLR` warns of a call of its own.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The epoch parameter in")


def script(make_scheduler=None, own=None, kind=torch.optim.AdamW, **settings):
    """`own` are the settings of a second group."""
    model = net("a", "b")
    groups = [{"params": model.a.parameters()}, {"params": model.b.parameters(), **own}] if own else None
    state = {"model": model, "optim": kind(groups or model.parameters(), **{"lr": 0.01} | settings)}
    return state | ({"sched": make_scheduler(state["optim"])} if make_scheduler else {})


def train(state, steps=5, by_hand=None):
    for at in range(steps):
        for group in state["optim"].param_groups if by_hand else ():
            by_hand(group, at)
        state["model"](torch.linspace(-1, 1, 12).view(3, 4)).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()
        if "sched" in state:
            state["sched"].step(*[1.0] * isinstance(state["sched"], schedulers.ReduceLROnPlateau))
    return state


@pytest.fixture(params=["Checkpointer", "tk.save"])
def run(request, root):
    """Trains and saves. Only a `Checkpointer` sees the state before training."""

    def run(state, **options):
        if request.param == "tk.save":
            tk.save(train(state, **options), root)
        else:
            with tk.Checkpointer(root, state) as ckpt:
                train(state, **options)
                ckpt.save(5)
        return state

    return run


def remedy(state, root, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tk.restore(state, root, **options).inexact == []
    (warning,) = caught
    assert warning.category is tk.CheckpointWarning
    return json.loads(re.search(r"Pass skip=(.*) to keep the script's", str(warning.message))[1])


def rates(state):
    return [float(group["lr"]) for group in state["optim"].param_groups]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_an_unchanged_script_resumes_and_rolls_back_without_a_warning(run, root, name):
    def make():
        return script(lambda optimizer: scheduler(SCHEDULERS[name], optimizer), {"lr": 0.02, "weight_decay": 0})

    old, new = run(make()), make()
    for state in (new, train(old, 2), train(make(), 1)):
        tk.restore(state, root)
    assert_same(frozen(new), frozen(old))


BY_HAND = {
    "halved": lambda group, at: group.update(lr=group["lr"] / 2 if at == 3 else group["lr"]),
    "warm-up": lambda group, at: group.update(lr=0.001 * at),
    "decay too": lambda group, at: group.update(lr=0.9**at / 7, weight_decay=0.1 * at),
}


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("own", [None, {"lr": 0.02, "weight_decay": 0.5}], ids=["one group", "two"])
@pytest.mark.parametrize("name", BY_HAND)
def test_settings_that_a_script_sets_by_hand_are_no_change(run, root, name, own, kind):
    old, new = run(script(None, own, kind), by_hand=BY_HAND[name]), script(None, own, kind)
    tk.restore(new, root)
    assert rates(new) == rates(old)
    tk.restore(train(old, 2, BY_HAND[name]), root)


class Restarts(schedulers.LRScheduler):
    """Lowers one of its own arguments as it goes."""

    def __init__(self, optimizer, peak=0.1, length=2):
        self.peak, self.length = peak, length
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch and not self.last_epoch % self.length:
            self.peak /= 2
        return [self.peak for _ in self.base_lrs]


def test_a_scheduler_that_changes_its_own_arguments_is_no_change(run, root):
    run(script(Restarts))
    tk.restore(script(Restarts), root)
    assert remedy(script(lambda optimizer: Restarts(optimizer, length=3)), root) == "sched/length"


def test_a_scheduler_that_is_made_after_the_restore_is_no_change(run, root):
    run(script(lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, 10), {"lr": 0.02}))
    tk.restore(script(None, {"lr": 0.02}), root)


@pytest.mark.parametrize("by_hand", [None, BY_HAND["halved"]], ids=["constant", "halved"])
@pytest.mark.parametrize("changed", [{"lr": 0.003}, {"weight_decay": 0.3, "betas": (0.8, 0.9)}, {"fused": True}])
def test_a_changed_setting_is_told_once_and_the_remedy_keeps_it(run, root, changed, by_hand):
    old, told, new = run(script(), by_hand=by_hand), script(**changed), script(**changed)
    skip = remedy(told, root)
    assert_same(frozen(told), frozen(old))

    tk.restore(new, root, skip=skip)

    assert new["optim"].state_dict()["param_groups"] == [old["optim"].state_dict()["param_groups"][0] | changed]
    assert_same((weights(new["model"]), moments(new)), (weights(old["model"]), moments(old)))


def test_the_remedy_for_one_group_leaves_the_others_as_stored(run, root):
    run(script(own={"lr": 0.02}))
    assert remedy(script(own={"lr": 0.05}), root) == "optim/param_groups/1/lr"
    tk.restore(new := script(own={"lr": 0.05}), root, skip="optim/param_groups/1/lr")
    assert rates(new) == [0.01, 0.05]


def warm_up_and(optimizer, then):
    return schedulers.SequentialLR(optimizer, [schedulers.LinearLR(optimizer, 0.1, total_iters=2), then], [2])


LENGTHS = {
    "cosine": lambda o, n: schedulers.CosineAnnealingLR(o, n, 0.001),
    "multi-step": lambda o, n: schedulers.MultiStepLR(o, [2, n]),
    "one cycle": lambda o, n: schedulers.OneCycleLR(o, 10 * o.defaults["lr"], n),
    "sequential": lambda o, n: warm_up_and(o, schedulers.PolynomialLR(o, n)),
    "plateau": lambda o, n: schedulers.ReduceLROnPlateau(o, patience=n),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_changed_length_is_told_and_the_remedy_keeps_it(run, root, name):
    def make(length):
        return script(lambda optimizer: LENGTHS[name](optimizer, length))

    old, new = run(make(10)), make(20)
    tk.restore(new, root, skip=remedy(make(20), root))

    assert (new["sched"].last_epoch, rates(new)) == (5, rates(old))
    # Either ends where a run of the new length does.
    assert rates(train(new, 15 if name != "sequential" else 17)) == pytest.approx(
        rates(train(make(20), 20 if name != "sequential" else 22))
    )


RATES = {name: lambda o, name=name: LENGTHS[name](o, 20) for name in LENGTHS if name != "plateau"}
RATES["lambda"] = lambda o: schedulers.LambdaLR(o, lambda at: at / 10)


@pytest.mark.parametrize("name", RATES)
def test_the_remedy_for_a_new_rate_goes_on_with_the_schedule_of_that_rate(run, root, name):
    old, new, wanted = run(script(RATES[name])), script(RATES[name], lr=0.03), train(script(RATES[name], lr=0.03))
    skip = remedy(script(RATES[name], lr=0.03), root)
    assert "optim/param_groups/*/initial_lr" in skip

    tk.restore(new, root, skip=skip)

    assert_same(moments(new), moments(old))
    for _ in range(5):
        assert rates(new) == new["sched"].get_last_lr() == pytest.approx(rates(wanted), rel=1e-12)
        train(new, 1), train(wanted, 1)


def test_a_rate_in_a_tensor_is_rescaled_in_place(root):
    def make(rate):
        return script(RATES["multi-step"], lr=torch.tensor(rate))

    with tk.Checkpointer(root, old := make(0.5)) as ckpt:
        train(old)
        ckpt.save(5)
    tk.restore(make(0.5), root)
    rate = (new := make(2.0))["optim"].param_groups[0]["lr"]
    tk.restore(new, root, skip=remedy(make(2.0), root))
    assert new["optim"].param_groups[0]["lr"] is rate
    assert rates(new) == pytest.approx([0.2])


def test_a_scheduler_does_not_bring_back_a_rate_that_was_skipped(run, root):
    run(script(RATES["lambda"]))
    tk.restore(new := script(RATES["lambda"], lr=0.03), root, skip="optim/param_groups/*/lr")
    assert rates(train(new, 1)) == pytest.approx([0.03 * 0.6])


def test_what_was_given_follows_a_rename(root):
    with tk.Checkpointer(root, old := script(Restarts, {"lr": 0.02})) as ckpt:
        train(old)
        ckpt.save(5)
    new = script(lambda optimizer: Restarts(optimizer, peak=0.2), {"lr": 0.02})
    renamed = {"model": new["model"], "opt": new["optim"], "plan": new["sched"]}
    assert remedy(renamed, root, rename={"optim": "opt", "sched": "plan"}) == "plan/peak"


def test_what_was_given_is_no_part_of_the_stored_state(run, root):
    run(script())
    assert tk.load(root)["optim"].keys() == {"state", "param_groups"}
