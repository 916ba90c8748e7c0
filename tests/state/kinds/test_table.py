import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.state import kinds
from tensorkeep.state.kinds.kind import Kind


class Tally:
    def __init__(self, counts):
        self.counts = counts


class TallyKind(Kind):
    def matches(self, value):
        return isinstance(value, Tally)

    def capture(self, value, keys, capture):
        return {"counts": value.counts}

    def restore(self, live, stored, keys, matching):
        if not isinstance(stored, dict) or "counts" not in stored:
            matching.refuse(keys, stored, "a tally")
        else:
            matching.restore(live.counts, stored["counts"], (*keys, "counts"))
        return lambda: live


class Holder:
    def __init__(self, tally):
        self.tally = tally

    def state_dict(self):
        return {"tally": self.tally}

    def load_state_dict(self, state):
        self.tally = state["tally"]


@pytest.mark.parametrize("place", [lambda t: t, lambda t: {"in": [t]}, tk.PerRank, Holder])
def test_a_new_kind_needs_only_its_row_in_the_table(tmp_path, monkeypatch, place):
    with pytest.raises(tk.UnsupportedError):
        tk.save({"x": place(Tally(torch.arange(3)))}, tmp_path / "a")
    monkeypatch.setattr(kinds, "KINDS", [TallyKind(), *kinds.KINDS])
    live = Tally(torch.zeros(3, dtype=torch.int64))

    tk.save({"x": place(Tally(torch.arange(3)))}, tmp_path / "a")
    tk.restore({"x": place(live)}, tmp_path / "a")

    assert live.counts.tolist() == [0, 1, 2]


class Packed(torch.Tensor):
    """Has no memory of its own, like a quantized weight."""

    @staticmethod
    def __new__(cls, shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def freed():
    tensor = torch.ones(2, 2)
    tensor.untyped_storage().resize_(0)
    return tensor


def as_buffer(tensor):
    module = nn.Module()
    module.register_buffer("b", tensor)
    return module


def as_moment(tensor):
    optimizer = torch.optim.SGD([torch.ones(2, 2, requires_grad=True)], momentum=0.9)
    optimizer.state[optimizer.param_groups[0]["params"][0]]["momentum_buffer"] = tensor
    return optimizer


REFUSED = {
    "subclass": lambda: Packed((2, 2)),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(2)]),
    "freed": freed,
}


def assert_refused_alike(folder, good, bad):
    tk.save({"first": torch.ones(2), "x": good}, folder / "good")
    state = {"first": torch.zeros(2), "x": bad}

    with pytest.raises(tk.UnsupportedError) as saving:
        tk.save(state, folder / "bad")
    with pytest.raises(tk.UnsupportedError) as restoring:
        tk.restore(state, folder / "good")

    assert str(restoring.value) == str(saving.value)
    assert not state["first"].any()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("place", [lambda t: t, as_buffer, as_moment])
@pytest.mark.parametrize("name", REFUSED)
def test_a_restore_refuses_the_tensors_that_a_save_refuses_before_it_writes(tmp_path, name, place):
    assert_refused_alike(tmp_path, place(torch.ones(2, 2)), place(REFUSED[name]()))


@pytest.mark.parametrize("place", [lambda loader: loader, lambda loader: [loader]])
def test_a_loader_without_a_position_is_refused_and_not_replaced(tmp_path, place):
    assert_refused_alike(tmp_path, place(tk.resumable(DataLoader(range(4)))), place(DataLoader(range(4))))
