"""What `tensorkeep show` folds, cuts off and measures."""

import itertools
import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorkeep as tk
from tensorkeep.cli import stats
from tensorkeep.cli.folding import fold
from tests.engine.test_tensors import DTYPES
from tests.roots import fill

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning", "ignore:.*experimental")


def rows(result):
    assert result.code == 0, result.err
    return [" ".join(line.lstrip("│├└─ ").split()) for line in result.out.splitlines()[2:]]


@pytest.fixture
def state():
    model = nn.ModuleDict({"h": nn.ModuleList(nn.Linear(2, 5 if at == 7 else 4, bias=False) for at in range(12))})
    optim = torch.optim.SGD(model.parameters(), momentum=0.9)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optim.step()
    return {"model": model, "optim": optim, "epoch": 3}


def test_repeated_layers_share_a_row_unless_they_differ(state, root, run):
    tk.save(state, root)
    shown = rows(run("show", root))
    assert shown[1:3] == ["h.{0..6,8..11}.weight 352 B 11 x float32 [4, 2]", "h.7.weight 40 B float32 [5, 2]"]
    assert shown[5:7] == ["model.h.{0..6,8..11}.weight 352 B", "momentum_buffer 352 B 11 x float32 [4, 2]"]
    assert [row.split()[0] for row in rows(run("show", root, "--all"))[1:13]] == [f"h.{n}.weight" for n in range(12)]
    assert [leaf["path"] for leaf in run("show", root, "--json", "--depth", 1).data["leaves"]] == tk.open(root).keys()


def test_which_picks_the_checkpoint_that_is_measured(root, run):
    assert run("show", fill(root, [1, 2, 3]), "--which", 2, "--stats", "--json").data["leaves"][0]["stats"]["max"] == 2


def test_plain_values_are_folded_only_if_they_are_equal(root, run):
    long = {f"text{at}": "a" * 99 + str(at) + "a" * 99 for at in range(3)}
    tk.save({**{f"lr{at}": 0.1 * (at == 3) for at in range(4)}, **long}, root)
    assert [row.split()[0] for row in rows(run("show", root))] == ["lr{0..2}", "lr3", *long]


def test_depth_cuts_the_tree_and_counts_what_is_below(state, root, run):
    tk.save(state, root)
    model, optim, epoch = rows(run("show", root, "--depth", 1))
    assert (model, epoch) == ("model 392 B (12 tensors)", "epoch 3") and optim.startswith("optim 392 B (12 tensors, ")
    assert "state 392 B (12 tensors)" in rows(run("show", root, "--depth", 2))
    assert run("show", root, "--depth", 0).code == 2


def test_stats_cover_a_whole_row_and_a_layer_with_nan_has_its_own(state, root, run):
    state["model"]["h"][2].weight.data[0] = torch.tensor([math.nan, math.inf])
    tk.save(state, root)
    shown = rows(run("show", root, "--stats", "--only", "model"))
    values = torch.cat([state["model"]["h"][at].weight.data for at in range(12) if at not in (2, 7)]).double()
    wanted = values.min(), values.max(), values.mean(), values.std(correction=0), values.norm()
    assert shown[1].startswith("h.{0,1,3..6,8..11}.weight") and shown[1].split()[-5:] == [f"{x:.4g}" for x in wanted]
    assert shown[2].startswith("h.2.weight") and shown[2].endswith("1 NaN, 1 inf")
    assert rows(run("show", root, "--stats", "--depth", 1))[0].endswith("1 NaN, 1 inf")


def test_stats_in_json_are_those_of_the_finite_elements_however_they_are_cut(root, run, monkeypatch):
    monkeypatch.setattr(stats, "_BATCH", 999)
    values = torch.randn(70, 101, dtype=torch.float64) + 1e6 + torch.arange(101)
    values[3, 3] = math.nan
    tk.save({"w": values, "huge": values * 1e300, "count": torch.tensor(7), "empty": torch.ones(0), "n": 1}, root)
    found = {leaf["path"]: leaf.get("stats") for leaf in run("show", root, "--stats", "--json").data["leaves"]}
    finite = values[values.isfinite()]
    wanted = {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std(correction=0)}
    for name, scale in (("w", 1), ("huge", 1e300)):
        assert {key: found[name][key] / scale for key in wanted} == pytest.approx(
            {key: value.item() for key, value in wanted.items()}, rel=1e-9
        )
    assert (found["w"]["norm"], found["w"]["nan"]) == (pytest.approx(finite.norm().item(), rel=1e-12), 1)
    assert (found["count"]["max"], found["empty"]["max"], found["n"]) == (7, None, None)


def test_stats_history_and_average_take_every_dtype(root, run):
    state = {str(dtype): torch.ones(16, dtype=torch.uint8).view(dtype) for dtype in DTYPES}
    tk.save(state | {"sparse": torch.eye(2).to_sparse()}, root)
    assert len(rows(run("show", root, "--stats", "--all"))) == len(state) + 1
    assert run("history", root).code == 0
    mean = tk.average([root] * 3)
    assert all(mean[name].view(torch.uint8).tolist() == [1] * 16 for name in state)


def expand(name):
    def numbers(text):
        if len(parts := text.split(",")) == 4 and parts[2] == "...":
            return range(int(parts[0]), int(parts[3]) + 1, int(parts[1]) - int(parts[0]))
        return [n for part in parts for n in range(int(part.split("..")[0]), int(part.split("..")[-1]) + 1)]

    pieces = [numbers(piece) if at % 2 else [piece] for at, piece in enumerate(re.split("[{}]", name))]
    return ["".join(map(str, parts)) for parts in itertools.product(*pieces)]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 12), st.integers(1, 4), st.integers(1, 3), st.sets(st.integers(0, 47), max_size=4))
def test_a_folded_name_stands_for_exactly_its_members(layers, experts, step, odd):
    names = [f"h.{layer * step}.experts.{expert}.w1" for layer in range(layers) for expert in range(experts)]
    folded = fold((name, at in odd, name) for at, name in enumerate(names))
    assert sorted(name for _, members in folded for name in members) == sorted(names)
    for name, members in folded:
        assert sorted(expand(name)) == sorted(members)
        assert len({names.index(member) in odd for member in members}) == 1
    assert odd or min(layers, experts) < 3 or len(folded) == 1
