import itertools
import weakref

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import tensorkeep as tk
from tensorkeep.runtime import collector
from tests.state.nets import lists, moments, net, saved, step, weights, with_adam
from tests.training import assert_same


def assert_goes_on_alike(new, old):
    assert_same(moments(new), moments(old))
    assert_same(weights(step(new, 3)["model"]), weights(step(old, 3)["model"]))


def grouped(*groups):
    """Each group is the names of its layers, and its settings."""
    model = net("a", "b", "c")
    members = [[p for name in names for p in getattr(model, name).parameters()] for names, _ in groups]
    state = with_adam(model, [{"params": p, **settings} for p, (_, settings) in zip(members, groups, strict=True)])
    return state | {"sched": lr_scheduler.CosineAnnealingWarmRestarts(state["optim"], 10)}


def test_layers_declared_in_the_other_order_get_their_own_moments(root):
    old, new = saved(step(with_adam(net("a", "b")), 2), root), with_adam(net("b", "a"))
    assert lists(tk.restore(new, root)) == {}
    assert_goes_on_alike(new, old)


def test_groups_in_another_order_keep_their_settings_and_schedule(root):
    old = saved(step(grouped(("ab", {"lr": 0.1}), ("c", {"lr": 0.02, "weight_decay": 0.5})), 2), root)
    new = grouped(("c", {}), ("ba", {}))
    assert lists(tk.restore(new, root)) == {}
    assert_goes_on_alike(new, old)


@pytest.mark.parametrize(("before", "after"), [(["abc"], ["c", "ab"]), (["a", "b", "c"], ["cab"])])
def test_groups_with_equal_settings_can_be_split_and_joined(root, before, after):
    old = saved(step(grouped(*[(names, {"lr": 0.1}) for names in before]), 2), root)
    new = grouped(*[(names, {}) for names in after])
    assert lists(tk.restore(new, root)) == {}
    assert_goes_on_alike(new, old)


def test_a_group_split_on_purpose_keeps_what_sets_it_apart(root):
    old = saved(step(grouped(("abc", {"lr": 0.1, "eps": 0.5})), 2), root)
    new = grouped(("ab", {"lr": 0.2}), ("c", {"lr": 0.3}))
    with pytest.warns(UserWarning, match="other groups"):
        assert "optim/param_groups/1/lr" in tk.restore(new, root).inexact
    assert [(g["lr"], g["eps"]) for g in new["optim"].param_groups] == [(0.2, 0.5), (0.3, 0.5)]
    assert new["sched"].base_lrs == [0.2, 0.3]
    assert_same(moments(new), moments(old))


def test_a_new_group_keeps_its_live_settings(root):
    tk.save(step(grouped(("ab", {"lr": 0.1})), 2), root)
    new = grouped(("c", {"lr": 0.3}), ("ab", {}))
    assert lists(tk.restore(new, root, strict=False)) == {
        "missing": ["optim/state/model.c.bias", "optim/state/model.c.weight"]
    }
    assert new["sched"].base_lrs == [0.3, 0.1]
    step(new)


def test_the_order_of_the_entries_does_not_matter(root):
    for order in itertools.permutations(["model", "optim", "sched"]):
        old, new = saved(step(grouped(("abc", {})), 3), root), grouped(("abc", {}))
        tk.restore({name: new[name] for name in order}, root)
        assert_goes_on_alike(new, old)


@pytest.mark.parametrize("stored", [["model", "optim"], ["optim"]])
@pytest.mark.parametrize("wanted", [["model", "optim"], ["optim"]])
def test_an_optimizer_without_its_module_goes_by_position(root, stored, wanted):
    old, new = step(with_adam(net("a", "b")), 2), with_adam(net("a", "b"))
    tk.save({name: old[name] for name in stored}, root)
    assert tk.restore({name: new[name] for name in wanted}, root, only="optim").missing == []
    assert_same(moments(new), moments(old))


@pytest.mark.parametrize(
    ("model", "told"), [(net("a"), "positions"), (net("a", b=nn.Linear(4, 5)), r"stored \[4, 4\], wanted \[5, 4\]")]
)
def test_positions_that_do_not_fit_are_an_error(root, model, told):
    tk.save(step(with_adam(net("a", "b"))), root)
    with pytest.raises(tk.MismatchError, match=told):
        tk.restore({"optim": with_adam(model)["optim"]}, root, strict=False)


def test_a_tied_parameter_finds_its_moments_under_either_name(root):
    old, new = net("a", "b"), net("b", "a")
    old.b.weight, new.b.weight = old.a.weight, new.a.weight
    old, new = saved(step(with_adam(old), 2), root), with_adam(new)
    assert lists(tk.restore(new, root)) == {}
    assert_same(weights(step(new)["model"]), weights(step(old)["model"]))


def test_state_that_is_there_already_is_filled_in_place(root):
    old, new = saved(step(with_adam(net("a", "b")), 2), root), step(with_adam(net("a", "b")))

    def addresses():
        return [m[key].data_ptr() for m in new["optim"].state.values() for key in ("exp_avg", "exp_avg_sq")]

    before = addresses()
    tk.restore(new, root)
    assert addresses() == before
    assert_goes_on_alike(new, old)


def test_a_rollback_to_before_the_first_step_drops_the_state(root):
    state = saved(with_adam(net("a")), root)
    tk.restore(step(state), root)
    assert moments(state) == {}


def test_a_tensor_learning_rate_stays_the_same_tensor(root):
    def make(rate):
        model = net("a")
        return with_adam(model, [{"params": model.parameters(), "lr": torch.tensor(rate)}])

    old, new = saved(step(make(0.5)), root), make(0.125)
    rate = new["optim"].param_groups[0]["lr"]
    tk.restore(new, root)
    assert new["optim"].param_groups[0]["lr"] is rate
    assert_goes_on_alike(new, old)


def test_another_kind_of_optimizer_or_scheduler_is_an_error(root):
    state = saved(step(grouped(("abc", {}))), root)
    with pytest.raises(tk.MismatchError, match="wanted SGD"):
        tk.restore({"model": state["model"], "optim": optim.SGD(state["model"].parameters())}, root)
    with pytest.raises(tk.MismatchError, match="wanted StepLR"):
        tk.restore(state | {"sched": lr_scheduler.StepLR(state["optim"], 2)}, root)


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, [lambda n: 0.9**n, lambda n: 1 / (n + 1)]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.2], total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, [0.01, 0.02], [0.1, 0.2], 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), lr_scheduler.MultiStepLR(o, [1])], [3]
    ),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers_go_on_bit_for_bit(root, scheduler):
    def make():
        model = net("a", "b")
        state = with_adam(model, [{"params": model.a.parameters()}, {"params": model.b.parameters(), "lr": 0.1}])
        return state | {"sched": scheduler(state["optim"])}

    old, new = saved(step(make(), 2), root), make()
    assert lists(tk.restore(new, root)) == {}
    assert_goes_on_alike(new, old)


class Lookup:
    """A model with no embedding, a dense one or a sparse one, and the optimizers that suit it."""

    def __init__(self, kind, family):
        self.model = net("fc")
        groups = [list(self.model.parameters())]
        if kind != "none":
            self.model.table = nn.Embedding(6, 4, sparse=kind == "sparse")
            groups.append([self.model.table.weight])
        if family == "adam":
            kinds = [optim.Adam, optim.SparseAdam if kind == "sparse" else optim.Adam]
            self.optimizers = {f"optim{at}": kinds[at](group, lr=0.1) for at, group in enumerate(groups)}
        else:
            make = optim.Adagrad if family == "adagrad" else lambda p, lr: optim.SGD(p, lr, momentum=0.9)
            self.optimizers = {"optim": make(self.model.parameters(), 0.1)}
        self.state = {"model": self.model, **self.optimizers}

    def train(self):
        for ids in ([0, 1, 1], [1, 4, 5]):
            self.model.zero_grad()
            x = self.model.table(torch.tensor(ids)) if hasattr(self.model, "table") else torch.ones(3, 4)
            self.model.fc(x).square().mean().backward()
            for optimizer in self.optimizers.values():
                optimizer.step()
        return self

    def moments(self, name):
        parameter = self.model.get_parameter(name)
        (found,) = [o.state[parameter] for o in self.optimizers.values() if parameter in o.state]
        return {key: float(value) if key == "step" else value.to_dense().clone() for key, value in found.items()}


@pytest.mark.parametrize("family", ["adam", "adagrad", "momentum"])
@pytest.mark.parametrize("stored", ["none", "dense", "sparse"])
def test_models_with_and_without_embeddings_load_into_one_another(root, family, stored):
    for wanted, is_fresh in itertools.product(["none", "dense", "sparse"], [True, False]):
        old, new = Lookup(stored, family).train(), Lookup(wanted, family)
        tk.save(old.state, root)
        before = weights(new.model if is_fresh else new.train().model)
        restored = tk.restore(new.state, root, strict=(stored == "none") == (wanted == "none"))
        assert ("model/table.weight" in restored.missing) == (stored == "none" != wanted)
        assert ("model/table.weight" in restored.unexpected) == (wanted == "none" != stored)
        for name, value in weights(new.model).items():
            assert_same(value, (before | weights(old.model))[name])
            if name in old.model.state_dict():
                assert_same(new.moments(name), old.moments(name))
        old.train()
        new.train()
        if stored == wanted:
            assert_same(weights(new.model), weights(old.model))
        assert all(p.isfinite().all() for p in new.model.parameters())


def test_a_count_of_steps_stays_the_same_tensor(tmp_path):
    state = saved(step(with_adam(net("a"))), tmp_path)
    counts = [moments["step"] for moments in state["optim"].state.values()]

    tk.restore(step(state, 2), tmp_path)

    assert [count.item() for count in counts] == [1, 1]
    assert [id(moments["step"]) for moments in state["optim"].state.values()] == list(map(id, counts))


class Pair(torch.optim.Optimizer):
    """One optimizer for matrices and another for the rest, with a state of its own form."""

    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {})
        self.parts = {n: torch.optim.Adam([p for p in parameters if p.dim() == n], lr=0.01) for n in (1, 2)}

    def step(self):
        for part in self.parts.values():
            part.step()

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


class Wrapping(torch.optim.Optimizer):
    """Hands everything on, and like many such wrappers does not call `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, lr=0.01)

    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)
    param_groups = property(lambda self: self.inner.param_groups)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Pooling(torch.optim.Optimizer):
    """Keeps a value of no one parameter's in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norms = torch.stack([p.grad.norm() for p in parameters])
        self.state["norms"] = self.state.get("norms", 1) + norms
        for p, norm in zip(parameters, self.state["norms"], strict=True):
            p -= 0.01 * p.grad / norm


@pytest.mark.parametrize("kind", [Pair, Wrapping, Pooling])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("rollback", [False, True])
def test_optimizers_with_state_of_their_own_form_go_on_bit_for_bit(tmp_path, kind, steps, rollback):
    def make():
        return {"model": (model := net("a", "b")), "optim": kind(model.parameters())}

    state = saved(step(make(), steps), tmp_path)
    later = weights(step(state, 2)["model"])
    state = state if rollback else make()

    assert lists(tk.restore(state, tmp_path)) == {}
    assert_same(weights(step(state, 2)["model"]), later)


def test_what_a_restore_replaces_is_freed_without_the_cycle_collector(tmp_path):
    state = saved(with_adam(net("a")), tmp_path)
    moment = weakref.ref(step(state)["optim"].state[state["model"].a.weight]["exp_avg"])

    with collector.paused():
        tk.restore(state, tmp_path)
        assert moment() is None


def test_a_count_that_a_group_has_gained_since_the_save_makes_a_rollback_inexact(root):
    model = nn.Linear(2, 2)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters(), lr=0.1)}
    tk.save(state, root)
    state["optim"].param_groups[0].update(step=5, name="all")
    with pytest.warns(UserWarning, match="was not there at the save"):
        assert tk.restore(state, root).inexact == ["optim/param_groups/0/step"]
    assert tk.restore(state, root, skip="optim/param_groups/0/step").inexact == []


def test_a_count_that_live_parameters_share_is_not_shared_after_a_restore(root):
    saved(step(with_adam(net("a"))), root)
    state = step(with_adam(net("a")))
    first, second = state["optim"].state.values()
    second["step"] = first["step"]
    tk.restore(state, root)
    assert [own["step"].item() for own in step(state)["optim"].state.values()] == [2, 2]
