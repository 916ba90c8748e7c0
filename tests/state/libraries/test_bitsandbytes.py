import copy
import json
import re

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.state.nets import lists
from tests.training import assert_same, frozen

bnb = pytest.importorskip("bitsandbytes")

LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(128, 128, compress_statistics=False, quant_type="nf4"),
    "nf4 double": lambda: bnb.nn.Linear4bit(128, 128, compress_statistics=True, quant_type="nf4"),
    "fp4 double": lambda: bnb.nn.Linear4bit(128, 128, compress_statistics=True, quant_type="fp4"),
    "int8": lambda: bnb.nn.Linear8bitLt(128, 128, has_fp16_weights=False),
}


def batch():
    return torch.linspace(-1, 1, 4 * 128).view(4, 128)


def quantized(name, seed):
    torch.manual_seed(seed)
    layer = LAYERS[name]()
    layer.weight.data.normal_(std=seed + 1)
    model = nn.Sequential(layer).to("cpu")
    assert model[0].weight.dtype in (torch.uint8, torch.int8)
    return model


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_was_quantized_from_other_weights_computes_the_same(root, name, has_run):
    old = quantized(name, 0)
    tk.save({"model": old}, root)
    # The length of the text that holds a double quantization's offset differs between most seeds, but not all.
    for seed in range(1, 9):
        new = quantized(name, seed)
        if has_run:
            assert not torch.equal(new(batch()), old(batch()))
        assert lists(tk.restore({"model": new}, root)) == {}
        assert_same(new.state_dict(), old.state_dict())
        assert_same(new(batch()), old(batch()))


@pytest.mark.parametrize(
    ("stored", "live"), [("nf4", "nf4 double"), ("nf4 double", "nf4"), ("fp4 double", "nf4 double")]
)
@pytest.mark.parametrize("strict", [True, False])
def test_another_quantization_is_refused_untouched(root, stored, live, strict):
    tk.save({"model": quantized(stored, 0)}, root)
    state = {"model": quantized(live, 1)}
    before = frozen(state)
    with pytest.raises(tk.MismatchError, match=r"model/0.weight"):
        tk.restore(state, root, strict=strict)
    assert_same(frozen(state), before)


@pytest.mark.parametrize(
    ("name", "part"), [("nf4 double", "weight.absmax"), ("nf4 double", "weight"), ("int8", "SCB"), ("int8", "weight")]
)
def test_a_weight_is_skipped_only_with_its_scales_as_the_error_advises(root, name, part):
    old, new = quantized(name, 0), quantized(name, 1)
    tk.save({"model": old}, root)
    wanted = copy.deepcopy(new.state_dict())
    wanted["0.bias"] = old[0].bias.detach()
    with pytest.raises(tk.MismatchError, match="would not be restored whole") as caught:
        tk.restore({"model": new}, root, skip=f"model/0.{part}")
    tk.restore({"model": new}, root, skip=json.loads(re.search(r"skip=(.*) to leave", str(caught.value))[1]))
    assert_same(new.state_dict(), wanted)


def run(name, seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 4))
    return train({"model": model, "optim": getattr(bnb.optim, name)(model.parameters(), lr=0.01)}, steps)


def train(state, steps):
    for _ in range(steps):
        state["optim"].zero_grad()
        state["model"](batch()).square().mean().backward()
        state["optim"].step()
    return state


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("name", ["AdamW8bit", "Lion8bit", "AdEMAMix8bit", "AdamW32bit"])
def test_optimizers_go_on_bit_for_bit(root, name, steps_before):
    old, new = run(name, 0, 2), run(name, 1, steps_before)
    assert (old["optim"].state[old["model"][0].weight]["state1"].dtype == torch.uint8) == ("8bit" in name)
    tk.save(old, root)
    assert lists(tk.restore(new, root)) == {}
    assert_same(frozen(train(new, 2)), frozen(train(old, 2)))
