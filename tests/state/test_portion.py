"""What an object's `load_state_dict` is handed, in one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tensorkeep as tk
from tests.state.objects import AppState, Holder, Updater, Wrapper
from tests.training import assert_same, frozen

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def net(*names, width=3):
    return nn.ModuleDict({name: nn.Linear(3, width) for name in names})


def trained(steps):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    optim = torch.optim.AdamW([{"params": model[0].parameters(), "lr": 0.1 * steps}, {"params": model[1].parameters()}])
    for _ in range(steps):
        model(torch.randn(4, 3)).square().sum().backward()
        optim.step()
        optim.zero_grad()
    return {"model": model, "optim": optim}


def test_an_added_layer_is_a_mismatch_that_touches_nothing(root):
    tk.save({"model": Wrapper(old := net("a"))}, root)
    before = frozen({"model": (model := net("a", "b"))})
    with pytest.raises(tk.MismatchError, match=r'(?s)model/b.weight +not stored.*skip="model/b\.\*"'):
        tk.restore({"model": Wrapper(model)}, root)
    assert_same(frozen({"model": model}), before)
    assert tk.restore({"model": Wrapper(model)}, root, strict=False).missing == ["model/b.weight", "model/b.bias"]
    assert tk.restore({"model": Wrapper(model)}, root, skip="model/b.*").missing == []
    assert_same(dict(model.state_dict()), {**before["model"], **old.state_dict()})


@pytest.mark.parametrize("strict", [True, False])
def test_other_names_are_a_mismatch_with_the_rename_that_cures_it(root, strict):
    tk.save({"model": Wrapper(old := net("a")), "step": 3}, root)
    state = {"model": Wrapper(model := net("b")), "step": 0}
    with pytest.raises(tk.MismatchError, match=r'rename=\{"model/a\.": "model/b\."\}'):
        tk.restore(state, root, strict=strict)
    tk.restore(state, root, rename={"model/a.": "model/b."})
    assert_same(model["b"].state_dict(), old["a"].state_dict())


def test_a_layer_that_the_object_does_not_take_is_unexpected(root):
    tk.save({"model": Wrapper(net("a", "b"))}, root)
    with pytest.raises(tk.MismatchError, match=r"model/b.weight +stored, not wanted"):
        tk.restore({"model": Wrapper(net("a"))}, root)
    assert tk.restore({"model": Wrapper(net("a"))}, root, strict=False).unexpected == ["model/b.weight", "model/b.bias"]
    assert tk.restore({"model": Wrapper(net("a"))}, root, skip="model/b.*").unexpected == []


def test_another_shape_is_a_mismatch(root):
    tk.save({"model": Wrapper(net("a"))}, root)
    with pytest.raises(tk.MismatchError, match=r"model/a.weight +stored \[3, 3\], wanted \[5, 3\]"):
        tk.restore({"model": Wrapper(net("a", width=5))}, root)


def test_a_tensor_that_outlasts_the_load_is_missing(root):
    tk.save({"it": Updater({"a": torch.ones(2)})}, root)
    with pytest.raises(tk.MismatchError, match=r"it/b +not stored"):
        tk.restore({"it": Updater({"a": torch.zeros(2), "b": torch.zeros(2)})}, root)
    assert tk.restore({"it": Updater({"b": torch.zeros(2)})}, root, strict=False).missing == ["it/b"]


class Growing(Wrapper):
    def load_state_dict(self, state):
        (model,) = self.models
        model.clear()
        model.update({k[:-5]: nn.Linear(3, len(v)) for k, v in state.items() if k.endswith(".bias")})
        model.load_state_dict(state)


def test_a_model_that_is_built_from_its_state_may_grow_and_go_back(tmp_path):
    state = {"model": Growing(model := net("a"))}
    small, expected = tk.save(state, tmp_path / "small"), frozen({"model": model})
    model.update(net("a", "b", width=5))
    tk.restore({"model": Growing(other := net("a"))}, tk.save(state, tmp_path / "large"))
    assert_same(other.state_dict(), model.state_dict())
    tk.restore(state, small)
    assert_same(frozen({"model": model}), expected)


@pytest.mark.parametrize("live", [{}, {"a.w": torch.zeros(1)}, {"c.w": torch.zeros(2)}, {"file_1": 0}, {"n": {}}])
def test_other_state_may_have_any_keys_and_shapes(root, live):
    stored = {"a.w": torch.ones(2), "b.w": torch.ones(3), "file_7": 5, "n": {1: torch.ones(1)}}
    restored = tk.restore({"it": (holder := Holder(live))}, tk.save({"it": Holder(stored)}, root))
    assert (restored.missing, restored.unexpected, restored.inexact) == ([], [], [])
    assert_same(holder.state, stored)


@pytest.mark.parametrize("flat", [False, True])
def test_the_app_state_of_dcps_tutorial_takes_dcps_checkpoint(root, flat):
    first, second = trained(2), trained(0)
    dcp.save({"app": AppState(**first, flat=flat)}, checkpoint_id=root)
    assert tk.restore({"app": AppState(**second, flat=flat)}, root).inexact == []
    assert_same(frozen(second), frozen(first))


@pytest.mark.filterwarnings("ignore:Settings from")
def test_an_app_state_and_plain_objects_take_each_others_checkpoints(tmp_path):
    first, second, third = trained(2), trained(0), trained(1)
    tk.restore(second, tk.save({"app": AppState(**first)}, tmp_path / "app"), rename={"app/": ""})
    assert_same(frozen(second), frozen(first))
    tk.restore({"app": AppState(**third)}, tk.save(first, tmp_path / "plain"), rename={"": "app/"})
    assert_same(frozen(third), frozen(first))


@pytest.mark.parametrize("save", [tk.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_tensors_beside_the_entries_go_to_the_model_as_torchtitan_has_it(root, save):
    save({**(old := net("a", "b")).state_dict(), "train_state": Holder({"step": 7})}, root)
    states = {"model": Wrapper(first := net("a"), second := net("b")), "train_state": Holder({"step": 0})}
    assert tk.restore(states, root).skipped == []
    assert_same(first.state_dict() | second.state_dict(), old.state_dict())
    assert states["train_state"].state == {"step": 7}
