"""A save that goes by the leaves of the save before stores just what a first save would."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.state.capture import capture
from tensorkeep.state.leaf_cache import LeafCache
from tensorkeep.state.leaves import Leaves
from tensorkeep.state.survey import entries
from tests.training import assert_same


def trained():
    model = nn.Sequential(nn.Embedding(128, 128), nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 128))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    model(torch.arange(4)).sum().backward()
    state["optim"].step()
    return state


def layer(state, number=1):
    return next(entry for _, entry in entries(state) if isinstance(entry, nn.Module))[number]


def moments(state):
    return next(iter(state["optim"].state.values()))


def hook(module, values, prefix, metadata):
    values[prefix + "doubled"] = module.weight.detach() * 2


def note(module, values, prefix, metadata):
    metadata["seen"] = np.arange(3)


def put_first(state, name, value):
    others = dict(state)
    state.clear()
    state.update({name: value}, **others)


CHANGES = {
    "a replaced parameter": lambda s: setattr(layer(s), "weight", nn.Parameter(torch.randn(128, 128))),
    "other memory": lambda s: setattr(layer(s).weight, "data", torch.randn(128, 128)),
    "another shape": lambda s: setattr(layer(s).weight, "data", torch.randn(64, 256)),
    "other strides": lambda s: setattr(layer(s).weight, "data", layer(s).weight.data.t()),
    "another dtype": lambda s: layer(s).double(),
    "a frozen parameter": lambda s: layer(s).requires_grad_(False),
    "a new buffer": lambda s: layer(s).register_buffer("seen", torch.randn(3)),
    "a sparse buffer": lambda s: layer(s).register_buffer("graph", torch.eye(3).to_sparse()),
    "an empty buffer": lambda s: layer(s).register_buffer("none", torch.zeros(0)),
    "a lost parameter": lambda s: setattr(layer(s), "bias", None),
    "a hook": lambda s: layer(s).register_state_dict_post_hook(hook),
    "a note beside the values": lambda s: layer(s).register_state_dict_post_hook(note),
    "a tie": lambda s: setattr(layer(s, 3), "weight", layer(s, 0).weight),
    "a tie by memory": lambda s: setattr(layer(s, 3).weight, "data", layer(s, 0).weight.data),
    "a tie with an earlier entry": lambda s: put_first(s, "table", layer(s, 0).weight.detach()),
    "a tie with a later entry": lambda s: s.update(last=layer(s, 0).weight.detach()),
    "a limit on the norm": lambda s: setattr(layer(s, 0), "max_norm", 1.0),
    "a mark as per rank": lambda s: s.update(model=tk.PerRank(s["model"])),
    "new optimizer state": lambda s: moments(s).update(slow=torch.randn(128, 128)),
    "replaced optimizer state": lambda s: moments(s).update(exp_avg=torch.randn(128, 128).half()),
    "lost optimizer state": lambda s: s["optim"].state.popitem(),
    "an optimizer that may run in a graph": lambda s: s["optim"].param_groups[0].update(capturable=True),
}


def described(state, cache):
    snapshot = capture(state, "all", False, cache)
    return snapshot.values, [
        ([getattr(leaf, name) for name in leaf.__struct_fields__ if name != "shards"], box, tensor.tolist())
        for leaf in snapshot.leaves
        for box, tensor in leaf.shards
    ]


def test_an_unchanged_state_is_not_gone_through_again(monkeypatch):
    state, cache = trained(), LeafCache()
    first = described(state, cache)
    monkeypatch.delattr(Leaves, "add")
    assert described(state, cache) == described(state, cache) == first


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change):
    state, cache = trained(), LeafCache()
    before = described(state, cache)
    CHANGES[change](state)
    assert before != described(state, cache) == described(state, cache) == described(state, LeafCache())


@pytest.mark.parametrize("seed", range(8))
def test_so_is_any_run_of_changes(seed):
    state, cache = trained(), LeafCache()
    for change in random.Random(seed).sample(list(CHANGES), 6):
        CHANGES[change](state)
        assert described(state, cache) == described(state, LeafCache()), change


def test_a_note_beside_the_values_is_not_taken_for_another_with_its_bytes():
    state, cache, notes = trained(), LeafCache(), {"seen": np.zeros(4, np.int32)}
    layer(state).register_state_dict_post_hook(lambda module, values, prefix, metadata: metadata.update(notes))
    described(state, cache)
    notes["seen"] = np.zeros((2, 2), np.float32)
    assert described(state, cache) == described(state, LeafCache())


def test_a_checkpointer_stores_the_new_tensors_and_keeps_no_old_one_alive(root):
    state = trained()
    del state["optim"]
    with tk.Checkpointer(root, state, overlap="all") as checkpointer:
        checkpointer.save(1).result()
        old = weakref.ref(layer(state).weight)
        for step, change in enumerate(["a replaced parameter", "other memory", "a new buffer", "a hook"], 2):
            CHANGES[change](state)
            gc.collect()
            assert old() is None
            checkpointer.save(step).result()
            assert_same(dict(tk.load(root)["model"]), dict(state["model"].state_dict()))
