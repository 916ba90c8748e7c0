import json
import re

import pytest
import torch

import tensorkeep as tk
from tests.state.nets import lists, weights, with_adam
from tests.training import assert_same

transformers = pytest.importorskip("transformers")


def gpt2(kind="GPT2LMHeadModel", vocabulary=50):
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return getattr(transformers, kind)(transformers.GPT2Config(vocab_size=vocabulary, **sizes))


def train(state, steps=2):
    for _ in range(steps):
        tokens = torch.randint(50, (2, 8))
        state["model"](tokens, labels=tokens).loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
    return weights(state["model"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A root, the weights in it, and the weights two steps with dropout later."""
    root, state = tmp_path_factory.mktemp("gpt2"), with_adam(gpt2())
    with tk.Checkpointer(root, state) as ckpt:
        stored = train(state)
        ckpt.save(2)
        return root, stored, train(state)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_gpt2_resumes_bit_for_bit_with_its_head_tied(run, device):
    root, _, later = run
    with torch.device(device):
        state = with_adam(gpt2())
    with tk.Checkpointer(root, state) as ckpt:
        assert lists(ckpt.restore()) == {}
    assert state["model"].lm_head.weight is state["model"].transformer.wte.weight
    assert_same(train(state), later)


def test_the_bare_transformer_is_told_the_rename(run):
    root, stored, _ = run
    model = gpt2("GPT2Model")
    with pytest.raises(tk.MismatchError) as caught:
        tk.restore({"model": model}, root, strict=False)
    rename = json.loads(re.search(r"rename=(\{.*\})", str(caught.value))[1])
    assert rename == {"model/transformer.": "model/"}
    assert tk.restore({"model": model}, root, strict=False, rename=rename).unexpected == ["model/lm_head.weight"]
    assert_same(model.h[1].mlp.c_fc.weight, stored["transformer.h.1.mlp.c_fc.weight"])


def test_a_larger_vocabulary_trains_on_with_the_advised_skip(run):
    root, stored, _ = run
    state = with_adam(gpt2(vocabulary=60))
    with pytest.raises(tk.MismatchError) as caught:
        tk.restore(state, root)
    skip = json.loads(re.search(r"skip=(\[.*\])", str(caught.value))[1])
    assert sorted(skip) == ["model/lm_head.weight", "model/transformer.wte.weight"]
    tk.restore(state, root, skip=skip)
    assert_same(state["model"].transformer.wpe.weight, stored["transformer.wpe.weight"])
    train(state)
