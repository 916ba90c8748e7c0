"""Optimizers of another algorithm than the stored one, and those whose state is more than dicts of tensors."""

import enum
import warnings
from collections import namedtuple
from dataclasses import asdict, dataclass

import pytest
import torch
from torch import optim

import tensorkeep as tk
from tensorkeep.state.kinds.optimizer.algorithm import NEEDED
from tests.state.nets import Net, lists, moments, net, saved, step, weights, with_adam
from tests.training import assert_same, frozen

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")

DENSE = sorted(NEEDED.keys() - {"SparseAdam"} | {"SGD", "Adafactor"})


def with_optimizer(kind, **settings):
    model = net("a")
    return {"model": model, "optim": kind(model.parameters(), **settings)}


def torchs(name):
    settings = {"momentum": 0.9} if name == "SGD" else {}
    return with_optimizer(getattr(optim, name), lr=0.01, **settings)


@pytest.mark.parametrize("stored", DENSE)
@pytest.mark.parametrize("has_class", [True, False])
def test_another_algorithm_is_refused_untouched_or_is_told_of_and_steps(root, stored, has_class):
    old = step(torchs(stored))
    # Without the live optimizer, as in the first release, nothing is noted of its class.
    tk.save(old if has_class else frozen(old), root)
    for wanted in DENSE:
        before = frozen(new := torchs(wanted))
        try:
            with warnings.catch_warnings(action="ignore"):
                restored = tk.restore(new, root)
        except tk.MismatchError:
            assert wanted != stored
            assert_same(frozen(new), before)
        else:
            step(new)
            assert restored.inexact == ["optim"] * (wanted != stored) or (not has_class and wanted != stored)


@pytest.mark.parametrize("wanted", ["NAdam", "RAdam"])
def test_the_advised_skip_starts_another_algorithm_afresh(root, wanted):
    old, new = saved(step(torchs("Adam")), root), torchs(wanted)
    with pytest.raises((tk.MismatchError, tk.CheckpointWarning), match='Pass skip="optim"'):
        tk.restore(torchs(wanted), root)
    assert lists(tk.restore(new, root, skip="optim")) == {"skipped": ["optim"]}
    assert_same((weights(new["model"]), moments(new)), (weights(old["model"]), {}))


def test_a_subclass_is_the_same_algorithm(root):
    old = saved(step(with_optimizer(type("Logged", (optim.AdamW,), {}))), root)
    new = with_optimizer(optim.AdamW)
    assert lists(tk.restore(new, root)) == {}
    assert_same(moments(new), moments(old))


Rule = enum.Enum("Rule", "SIGN PLAIN")
Rates = namedtuple("Rates", "up down")


@dataclass
class Velocity:
    value: torch.Tensor


class Heavy(optim.Optimizer):
    """SGD with momentum, which it keeps in the form that `pack` gives."""

    def __init__(self, parameters, pack, unpack):
        super().__init__(parameters, {"rule": Rule.SIGN, "rates": Rates(0.01, 0.02)})
        self.pack, self.unpack = pack, unpack

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p not in self.state:
                    self.state[p] = self.pack(torch.zeros_like(p))
                velocity = self.unpack(self.state[p]).mul_(0.9).add_(p.grad)
                p -= group["rates"].down * (velocity + velocity.sign() * (group["rule"] is Rule.SIGN))


class LoadsItself(Heavy):
    def load_state_dict(self, state):
        super().load_state_dict(state)


FORMS = {
    "a dict": (lambda t: {"v": t}, lambda own: own["v"]),
    "a tensor": (lambda t: t, lambda own: own),
    "a list": (lambda t: [t, 0], lambda own: own[0]),
    "a tuple": (lambda t: (t,), lambda own: own[0]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [Heavy, LoadsItself])
@pytest.mark.parametrize("rollback", [False, True])
def test_state_of_any_form_and_settings_of_any_class_go_on_bit_for_bit(root, form, kind, rollback):
    def make():
        return with_optimizer(kind, pack=FORMS[form][0], unpack=FORMS[form][1])

    state = saved(step(make(), 2), root)
    later = weights(step(state, 2)["model"])
    state = state if rollback else make()
    assert lists(tk.restore(state, root)) == {}
    assert_same(weights(step(state, 2)["model"]), later)


@pytest.mark.parametrize("within", [False, True])
def test_a_class_within_the_state_is_told_of_and_comes_back_once_registered(tmp_path, within):
    own = type("Own", (Velocity,), {})

    def make():
        if within:
            return with_optimizer(Heavy, pack=lambda t: {"v": own(t)}, unpack=lambda state: state["v"].value)
        return with_optimizer(Heavy, pack=own, unpack=lambda state: state.value)

    old = saved(step(make()), tmp_path / "before")
    with pytest.warns(tk.CheckpointWarning, match="optim/state/model.a.weight.*stored from a Own.*register_type"):
        tk.restore(make(), tmp_path / "before")
    tk.register_type(own, asdict, lambda fields: own(**fields))
    new = make()
    assert lists(tk.restore(new, tk.save(old, tmp_path / "after"))) == {}
    assert_same(weights(step(new, 2)["model"]), weights(step(old, 2)["model"]))


class Swapping(Net):
    """Takes `a` for `b` and `b` for `a` from version 1 of itself, or always."""

    _version, always = 2, False

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if self.always or metadata.get("version") == 1:
            for name in ("weight", "bias"):
                state[f"a.{name}"], state[f"b.{name}"] = state[f"b.{name}"], state[f"a.{name}"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def swapped(by_name):
    return {name: by_name[{"a": "b", "b": "a"}[name[0]] + name[1:]] for name in by_name}


def test_moments_follow_a_hook_that_exchanges_the_names_of_an_older_version(tmp_path):
    old, new = step(with_adam(net("a", "b"))), with_adam(Swapping(**dict(net("a", "b").named_children())))
    assert lists(tk.restore(new, tk.save(old, tmp_path / "old"))) == {}
    assert_same((weights(new["model"]), moments(new)), (swapped(weights(old["model"])), swapped(moments(old))))
    assert lists(tk.restore(new, tk.save(new, tmp_path / "new"))) == {}
    assert_same(moments(new), swapped(moments(old)))


def test_any_other_exchange_is_told_of_and_the_advised_rename_is_exact(root):
    old, new = (with_adam(Swapping(**dict(net("a", "b").named_children()))) for _ in range(2))
    tk.save(step(old), root)
    new["model"].always = True
    with pytest.warns(tk.CheckpointWarning, match="Exchange the names with rename= in place of the hook"):
        assert len(tk.restore(new, root).inexact) == 4
    new["model"].always = False
    assert lists(tk.restore(new, root, rename={"model/a": "model/b", "model/b": "model/a"})) == {}
    assert_same((weights(new["model"]), moments(new)), (swapped(weights(old["model"])), swapped(moments(old))))
