"""Whatever `torch.optim` has, found by looking, goes on bit for bit."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import tensorkeep as tk
from tests.children import in_child
from tests.training import assert_same, frozen, make_state, train


def subclasses(module, base):
    found = {name: kind for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)}
    return {name: kind for name, kind in found.items() if kind is not base and not name.startswith("_")}


OPTIMIZERS = subclasses(optim, optim.Optimizer)
SCHEDULERS = subclasses(lr_scheduler, lr_scheduler.LRScheduler) | {"SWALR": swa_utils.SWALR}
SWITCHES = {"foreach": True, "fused": True, "amsgrad": True, "centered": True, "momentum": 0.9}
VARIANTS = [
    pytest.param(kind, options, id="-".join([name, *options]))
    for name, kind in OPTIMIZERS.items()
    for options in [{}, *({k: v} for k, v in SWITCHES.items() if k in inspect.signature(kind).parameters)]
]


def assert_resumes(root, build, advance, before):
    """Returns the resumed state."""
    state = build(0)
    with tk.Checkpointer(root, state) as ckpt:
        for _ in range(before):
            advance(state)
        ckpt.save(before)
        saved = frozen(state)
        for _ in range(4):
            advance(state)
    other = build(1)
    with tk.Checkpointer(root, other) as ckpt:
        restored = ckpt.restore()
    assert (restored.missing, restored.unexpected, restored.inexact) == ([], [], [])
    assert_same(frozen(other), saved)
    for _ in range(4):
        advance(other)
    assert_same(frozen(other), frozen(state))
    return other


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_every_optimizer_goes_on_bit_for_bit(kind, options, before, root):
    def build(seed):
        torch.manual_seed(seed)
        # Matrices only, for Muon; sparse gradients for SparseAdam; large enough to be copied late.
        layers = [nn.Embedding(130, 128, sparse=kind is optim.SparseAdam)]
        model = nn.Sequential(*layers, *[nn.Linear(128, 2, bias=False)] * (kind is not optim.SparseAdam))
        extra = {"max_iter": 2} if kind is optim.LBFGS else {}
        return {"model": model, "optim": kind(model.parameters(), lr=0.01, **options, **extra)}

    def advance(state):
        batch = torch.randint(130, (6,))

        def closure():
            state["optim"].zero_grad()
            loss = state["model"](batch).square().mean()
            loss.backward()
            return loss

        state["optim"].step(closure)

    assert_resumes(root, build, advance, before)


class Decay:
    def __init__(self):
        self.rate = 0.9

    def __call__(self, epoch):
        return self.rate**epoch


def scheduler(kind, optimizer):
    """Made from whatever arguments it requires."""
    required = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
    arguments = {"optimizer": optimizer, "lr_lambda": [Decay(), lambda epoch: 0.8], "milestones": [2, 5], "gamma": 0.9}
    arguments |= {"step_size": 2, "T_max": 5, "T_0": 2, "base_lr": 0.001, "max_lr": 0.1, "swa_lr": 0.05}
    if "schedulers" in required:
        kinds = lr_scheduler.LinearLR, lr_scheduler.MultiStepLR, lr_scheduler.CosineAnnealingLR
        arguments["schedulers"] = [scheduler(inner, optimizer) for inner in kinds]
    extra = {lr_scheduler.OneCycleLR: {"total_steps": 10}, lr_scheduler.ReduceLROnPlateau: {"patience": 1}}
    return kind(**{name: arguments[name] for name in required}, **extra.get(kind, {}))


@pytest.mark.parametrize("order", [1, -1], ids=["scheduler last", "scheduler first, tensor rate"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_goes_on_bit_for_bit_in_any_order_of_entries(name, order, root):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(4, 2)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.02}]
        optimizer = optim.AdamW(groups, lr=0.01 if order == 1 else torch.tensor(0.01))
        entries = {"model": model, "optim": optimizer, "sched": scheduler(SCHEDULERS[name], optimizer)}
        return dict(list(entries.items())[::order])

    def advance(state):
        state["optim"].zero_grad()
        state["model"](torch.randn(3, 4)).square().mean().backward()
        state["optim"].step()
        state["sched"].step(*[1.0] * (name == "ReduceLROnPlateau"))

    group = (state := build(0))["optim"].param_groups[0]
    if order == -1 and group["lr"] is group.get("initial_lr"):
        assert name == "SequentialLR" and torch.__version__ < "2.10"
        tk.save(state, root)
        with pytest.warns(tk.CheckpointWarning, match="SequentialLR with a tensor rate needs torch 2.10"):
            tk.restore(state, root)
    else:
        assert_resumes(root, build, advance, 3)


def test_grad_scaler_goes_on_across_a_step_that_it_skips(root):
    def build(seed):
        state = make_state(seed, width=128)
        del state["sched"]
        return state | {"scaler": torch.amp.GradScaler("cpu", growth_interval=2), "count": 0}

    def advance(state):
        state["count"] += 1
        state["optim"].zero_grad()
        loss = state["model"](torch.randn(6, 8)).square().mean() * (float("inf") if state["count"] in (3, 4) else 1)
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optim"])
        state["scaler"].update()

    state = assert_resumes(root, build, advance, 3)
    assert {int(moments["step"]) for moments in state["optim"].state.values()} == {5}


def test_an_averaged_model_and_an_object_of_the_users_go_on(root):
    class Meter:
        def __init__(self):
            self.seen = {"losses": [], "total": torch.zeros(())}

        def state_dict(self):
            return self.seen

        def load_state_dict(self, seen):
            self.seen = seen

    def build(seed):
        state = make_state(seed)
        return state | {"ema": swa_utils.AveragedModel(state["model"]), "meter": Meter()}

    def advance(state):
        train(state)["ema"].update_parameters(state["model"])
        state["meter"].seen["losses"].append(torch.rand(()))
        state["meter"].seen["total"] += 1

    assert_resumes(root, build, advance, 2)


def test_a_fresh_optimizer_is_saved_and_restored_without_a_step(root):
    used, untouched, calls = make_state(), make_state(), []
    used["optim"].register_step_pre_hook(lambda *_: calls.append("step"))
    with tk.Checkpointer(root, used) as ckpt:
        ckpt.save(0)
        ckpt.restore()
    assert not calls and not used["optim"].state
    for state in (used, untouched):
        torch.manual_seed(5)
        train(state)
    assert_same(frozen(used), frozen(untouched))


def test_a_layer_that_never_got_a_gradient_gets_no_state(root):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.ModuleDict({"idle": nn.Linear(4, 4), "busy": nn.Linear(4, 4)})
        return {"model": model, "optim": optim.AdamW(model.parameters())}

    def advance(state):
        state["optim"].zero_grad()
        state["model"]["busy"](torch.randn(4)).sum().backward()
        state["optim"].step()

    state = assert_resumes(root, build, advance, 2)
    assert set(state["optim"].state) == set(state["model"]["busy"].parameters())


def test_an_optimizer_is_loaded_with_names_for_positions(root):
    state = train(make_state())
    stored = tk.save(state, root)
    assert_same(stored["optim/state/model.0.weight/exp_avg"], state["optim"].state[state["model"][0].weight]["exp_avg"])
    assert stored["optim/param_groups/0/betas"] == (0.9, 0.999)


def global_draws():
    return random.gauss(), random.random(), np.random.randn(), np.random.rand(), torch.randn(1).item()


def test_global_generators_go_on_in_another_process_with_their_cached_gaussians(root):
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    global_draws()
    with tk.Checkpointer(root, {}) as ckpt:
        ckpt.save(1)
    following = global_draws()

    def resume():
        tk.Checkpointer(root, {}).restore()
        return global_draws()

    assert in_child(resume) == following


def test_saving_draws_nothing_and_only_a_checkpointer_with_rng_restores_the_generators(root, tmp_path):
    def draws_after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return global_draws()

    state = {"own": [random.Random(2), np.random.default_rng(2), np.random.RandomState(2), torch.Generator()]}
    undisturbed = draws_after(lambda: None)
    with tk.Checkpointer(root, state) as ckpt:
        assert draws_after(lambda: ckpt.save(1).result()) == undisturbed
        ckpt.save(2)
    for work in (
        tk.Checkpointer(root, state, rng=False).restore,
        lambda: tk.restore(state, root),
        lambda: tk.load(root),
    ):
        assert draws_after(work) == undisturbed


def test_generators_that_are_not_stored_are_an_error(root):
    with tk.Checkpointer(root, {"count": 1}, rng=False) as ckpt:
        ckpt.save(1)
    with pytest.raises(tk.MismatchError, match="rng=False"):
        tk.Checkpointer(root, {"count": 0}).restore()


BITS = subclasses(np.random, np.random.BitGenerator)
OWN = {
    "python": (random.Random, lambda g: g.gauss()),
    "legacy": (np.random.RandomState, lambda g: g.randn()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.randn(1, generator=g).item()),
} | {
    name: (lambda seed, kind=kind: np.random.Generator(kind(seed)), lambda g: g.random(dtype=np.float32))
    for name, kind in BITS.items()
}


@pytest.mark.parametrize("name", OWN)
def test_a_generator_in_the_state_is_restored_in_place_and_loaded(name, root):
    make, draw = OWN[name]
    saved, live = make(1), make(2)
    draw(saved)
    tk.save({"generator": saved}, root)
    tk.restore({"generator": live}, root)
    loaded = tk.load(root)["generator"]
    for _ in range(3):
        assert draw(live) == draw(loaded) == draw(saved)
