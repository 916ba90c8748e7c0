import json
import re

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.state.nets import lists, moments
from tests.training import assert_same


def language_model(words, steps, optimizer=torch.optim.AdamW, device="cpu"):
    torch.manual_seed(words)
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(words, 4), nn.Linear(4, 4), nn.Linear(4, words))
    model[2].weight = model[0].weight
    return train({"model": model, "optim": optimizer(model.parameters())}, steps)


def train(state, steps):
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"](torch.arange(5)).square().sum().backward()
        state["optim"].step()
    return state


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("words", [6, 12])
def test_the_common_rows_are_restored_and_new_moments_are_zero(root, words, steps_before, optimizer):
    tk.save(old := language_model(8, 2, optimizer), root)
    new = language_model(words, steps_before, optimizer)
    weight, before, common = new["model"][0].weight, new["model"][0].weight.detach().clone(), min(words, 8)
    with pytest.raises(tk.MismatchError, match=rf"stored \[8, 4\], wanted \[{words}, 4\]"):
        tk.restore(new, root)
    with pytest.warns(tk.CheckpointWarning, match=rf"resized from \[8, 4\] to \[{words}, 4\]"):
        restored = tk.restore(new, root, resize=["model/0.weight", "model/2.bias"])
    assert {"model/0.weight", "model/2.bias", "optim/state/model.0.weight"} <= set(restored.inexact)
    assert new["model"][2].weight is weight
    assert_same(weight, torch.cat([old["model"][0].weight[:common], before[common:]]))
    assert_same(moments(new)["1.weight"], moments(old)["1.weight"])
    for key, was in moments(old)["0.weight"].items():
        has_rows = was.shape[:1] == (8,)
        wanted = torch.cat([was[:common], was.new_zeros(words - common, was.shape[1])]) if has_rows else was
        assert_same(moments(new)["0.weight"][key], wanted)
    train(new, 1)


def test_a_model_on_the_meta_device_gets_zeros_in_its_new_rows(root):
    tk.save(old := language_model(8, 1), root)
    new = language_model(10, 0, device="meta")
    with pytest.warns(tk.CheckpointWarning, match="any new part is zero"):
        tk.restore(new, root, resize="model/*")
    assert_same(new["model"][0].weight, torch.cat([old["model"][0].weight, torch.zeros(2, 4)]))


def test_each_dimension_may_differ_but_not_their_number(root):
    tk.save({"w": torch.arange(6.0).view(2, 3)}, root)
    with pytest.warns(tk.CheckpointWarning, match="resized"):
        tk.restore({"w": (live := torch.full((3, 2), -1.0))}, root, resize="w")
    assert live.tolist() == [[0, 1], [3, 4], [-1, -1]]
    with pytest.raises(tk.MismatchError, match=r"stored \[2, 3\], wanted \[6\]"):
        tk.restore({"w": torch.zeros(6)}, root, resize="w")


def test_a_tensor_of_the_same_size_is_exact_and_a_pattern_must_match(root):
    tk.save(state := language_model(8, 1), root)
    assert lists(tk.restore(state, root, resize="model/0.weight")) == {}
    with pytest.raises(tk.MismatchError, match=r"resize.*model/embed"):
        tk.restore(state, root, resize="model/embed")


def test_the_error_for_other_rows_advises_a_resize_that_keeps_them(root):
    old, new = language_model(8, 2), language_model(12, 0)
    tk.save(old, root)
    with pytest.raises(tk.MismatchError, match="only the rows that both have") as caught:
        tk.restore(new, root)
    with pytest.warns(tk.CheckpointWarning, match="resized"):
        tk.restore(new, root, resize=json.loads(re.search(r"resize=(.*) to restore", str(caught.value))[1]))
    for before, after in zip(old["model"].parameters(), new["model"].parameters(), strict=True):
        assert_same(after.detach()[: len(before)], before.detach())
        assert_same(new["optim"].state[after]["exp_avg"][: len(before)], old["optim"].state[before]["exp_avg"])


def test_no_resize_is_advised_for_a_wider_model(root):
    tk.save({"model": nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))}, root)
    with pytest.raises(tk.MismatchError) as caught:
        tk.restore({"model": nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2))}, root)
    assert "resize=" not in str(caught.value)
