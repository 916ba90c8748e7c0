"""What a tensor has beside its elements: strides, memory, a shape that is still open, and `requires_grad`."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import tensorkeep as tk
from tests.state.nets import lists, moments, net, saved, step, with_adam
from tests.training import assert_same, frozen


def test_new_tensors_get_the_stored_strides_and_live_ones_keep_theirs(root):
    columns = torch.arange(6.0).view(2, 3).t()
    kernel = torch.rand(4, 3, 1, 1).contiguous(memory_format=torch.channels_last)
    stored = {"columns": columns, "image": torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last), "k": kernel}
    tk.save(stored, root)
    tk.restore(state := {"columns": torch.zeros(3, 2), "image": None, "k": None}, root)
    assert_same(state, stored)
    assert (state["columns"].stride(), state["image"].stride()) == ((2, 1), stored["image"].stride())
    assert [t.stride() for t in tk.load(root).values()] == [t.stride() for t in stored.values()]


def test_moments_take_the_layout_of_the_live_parameter(root):
    old = saved(step(with_adam(net("a"))), root)
    model = net("a")
    model.a.weight.data = torch.zeros(4, 4).t()
    tk.restore(new := with_adam(model), root)
    assert new["optim"].state[model.a.weight]["exp_avg"].stride() == (1, 4)
    assert_same(moments(new), moments(old))


@pytest.mark.parametrize("size", [0, 8])
def test_a_tensor_whose_memory_was_freed_is_refused(root, size):
    tk.save({"first": torch.ones(2), "w": torch.ones(1000)}, root)
    state = {"first": torch.zeros(2), "w": torch.zeros(1000)}
    state["w"].untyped_storage().resize_(size)
    for call in (tk.restore, tk.save):
        with pytest.raises(tk.UnsupportedError, match=r"^w "):
            call(state, root)
    assert state["first"].tolist() == [0, 0]


class Late(nn.Module):
    """Has parts of every sort that get their values only once it runs, and one that it never runs."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.unused = nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2)
        self.gain, self.shift = nn.UninitializedParameter(), None
        self.register_buffer("first", None)
        self.register_buffer("total", nn.UninitializedBuffer())

    def forward(self, x):
        if self.first is None:
            self.first = torch.rand(4)
            for lazy in (self.gain, self.total):
                lazy.materialize((4,))
                nn.init.uniform_(lazy)
        self.total += self.first
        return self.norm(self.linear(x)) * self.gain + self.total


def test_lazy_parts_and_unset_buffers_come_back(root):
    old, new = saved(step(with_adam(Late()), 2), root), with_adam(Late())
    assert lists(tk.restore(new, root)) == {}
    assert nn.parameter.is_lazy(new["model"].unused.weight)
    assert nn.parameter.is_lazy(tk.load(root)["model"]["unused.weight"])
    for state in (old, new):
        del step(state, 2)["model"].unused
    assert_same(frozen(new), frozen(old))


def test_a_part_that_has_begun_since_the_save_is_refused(root):
    state = saved(step(with_adam(Late())), root)
    state["model"].unused(torch.ones(3))
    with pytest.raises(tk.MismatchError, match=r"model/unused.weight +stored uninitialized"):
        tk.restore(state, root)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_moments_follow_a_parameter_that_a_load_hook_renames(root):
    old = saved(step(with_adam(net(a=nn.utils.weight_norm(nn.Linear(4, 4)))), 2), root)
    new = with_adam(net(a=parametrizations.weight_norm(nn.Linear(4, 4))))
    assert lists(tk.restore(new, root)) == {}
    assert_same(list(moments(step(new, 2)).values()), list(moments(step(old, 2)).values()))
    assert_same(list(new["model"].parameters()), list(old["model"].parameters()))


@pytest.mark.parametrize("was", [True, False])
def test_another_requires_grad_is_told_once_and_the_advice_resumes_exactly(root, was):
    old, new = with_adam(net("a", "b")), with_adam(net("a", "b"))
    step(old)["model"].a.requires_grad_(was)
    saved(step(old), root)
    new["model"].a.requires_grad_(not was)
    with pytest.warns(tk.CheckpointWarning, match=rf"call requires_grad_\({was}\)") as caught:
        assert lists(tk.restore(new, root)) == {"inexact": ["model/a.bias", "model/a.weight"]}
    assert len(caught) == 1
    assert new["model"].a.weight.requires_grad is not was
    new["model"].a.requires_grad_(was)
    assert lists(tk.restore(new, root)) == {}
    assert_same(frozen(step(new)), frozen(step(old)))
