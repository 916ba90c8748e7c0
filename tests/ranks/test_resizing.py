"""`resize` for a model that is sharded at the save, at the restore, or both."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk
from tests.launch import launch, outcome
from tests.training import assert_same


def run(words, is_sharded):
    torch.manual_seed(words)
    model = nn.Sequential(nn.Embedding(words, 4), nn.Linear(4, 4))
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optim = torch.optim.AdamW(model.parameters())
    model(torch.arange(words)).square().sum().backward()
    optim.step()
    optim.zero_grad()
    return {"model": model, "optim": optim}


def rows(state):
    weight = state["model"][0].weight
    tensors = weight, state["optim"].state[weight]["exp_avg"]
    return [(t.full_tensor() if hasattr(t, "full_tensor") else t).detach().clone() for t in tensors]


def check(path, words, is_sharded):
    stored = tk.load(path)
    weight, moment = stored["model"]["0.weight"], stored["optim"]["state"]["model.0.weight"]["exp_avg"]
    new = run(words, is_sharded)
    before, common = rows(new)[0], min(words, 7)
    with pytest.warns(tk.CheckpointWarning, match="resized"):
        tk.restore(new, path, resize="model/0.weight")
    wanted = [
        torch.cat([weight[:common], before[common:]]),
        torch.cat([moment[:common], torch.zeros(words - common, 4)]),
    ]
    assert_same(rows(new), wanted)


def sharded(folder):
    tk.save(run(7, True), folder.parent / "seven")
    # With 16, the second rank has only new rows.
    for words in (3, 10, 16):
        check(folder.parent / "seven", words, True)


def test_sharded_rows_grow_and_shrink(tmp_path):
    (tmp_path / "ranks").mkdir()
    outcome(launch(2, [sharded], tmp_path / "ranks")["sharded"])
    check(next(tmp_path.rglob("seven")), 10, False)
