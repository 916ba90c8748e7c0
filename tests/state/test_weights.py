import json
from math import inf, nan

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.state.subclasses import scaled


class Wrapper:
    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


class Holder:
    """Hands its weights out under names and in shapes that say nothing."""

    def __init__(self, model):
        self.inner = model

    def state_dict(self):
        return {"stats": self.inner[0].weight.detach().view(-1)}

    def load_state_dict(self, state):
        self.inner[0].weight.data.copy_(state["stats"].view(4, 4))


def spoiled(value):
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight.data[1, 2] = value
    return model


def with_scale(model):
    weight = scaled(0)
    weight.scale[1] = model[0].weight.detach()[1, 2]
    return nn.ParameterList([nn.Parameter(weight, False)])


def is_bad(state, root):
    tk.save(state, root)
    return json.loads((root / "manifest.json").read_text())["nan"]


FORMS = {
    "module": lambda model: model,
    "object": Wrapper,
    "holder": Holder,
    "layer": lambda model: {"score_head": model[0].state_dict()},
    "state dict": lambda model: model.state_dict(),
    "copies": lambda model: {name: p.detach().bfloat16() for name, p in model.named_parameters()},
    "parameters": lambda model: list(model.parameters()),
    "subclass": with_scale,
}


@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
@pytest.mark.parametrize("form", FORMS)
def test_weights_that_are_not_finite_are_seen_however_they_are_handed_over(root, form):
    assert [is_bad({"x": FORMS[form](spoiled(v))}, root) for v in (1.0, nan, inf, -inf)] == [False, True, True, True]


@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
def test_a_logarithm_in_a_model_is_no_log(root):
    assert is_bad({"x": {"mixer.A_log": torch.full((2,), nan)}}, root)
    assert not is_bad({"log": {"weight": torch.full((2,), nan)}, "x": {"loss_log": torch.full((2, 2), nan)}}, root)


def test_masks_and_records_may_hold_any_value(root):
    model = nn.Linear(4, 4)
    model.register_buffer("causal", torch.full((4, 4), -inf).triu(1))
    records = {"best": torch.tensor(inf), "losses": torch.tensor([1, nan]), "metrics": {"a": torch.full((2, 2), nan)}}
    assert not is_bad({"model": model, "ema": Wrapper(model), **records}, root)
    assert not is_bad({"model": Wrapper(model), "mask": torch.full((4, 4), -inf)}, root)


@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
def test_beside_a_module_a_table_is_a_weight_only_with_the_shape_of_one(root):
    def tables(*shape):
        return [{"val": {"confusion": torch.full(shape, nan)}}, {"env.high": torch.full(shape, inf)}]

    assert not any(is_bad({"model": nn.Linear(4, 4), **table}, root) for table in tables(3, 3))
    assert all(is_bad({"model": nn.Linear(4, 4), **table}, root) for table in tables(4, 4))
    assert all(is_bad(table, root) for table in tables(3, 3))
    assert is_bad({"model": nn.Linear(4, 4), "teacher": {"proj": torch.full((3, 3), nan)}}, root)
