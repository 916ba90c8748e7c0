import argparse
import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.state.nets import lists
from tests.state.stored import Holder, differing, exported, shown, version
from tests.training import assert_same

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


@dataclass
class Model:
    width: int


def settings(**changes):
    usual = {"lr": 0.1, "clip": float("nan"), "model": Model(8), "stages": [{"n": 1}], "betas": (0.9, 0.99)}
    return usual | {"weights": torch.eye(2).T, "bins": np.arange(3), "tags": {"a", "b"}} | changes


@pytest.mark.parametrize("place", [lambda c: c, lambda c: {"in": [c]}, Holder, tk.PerRank])
def test_an_unchanged_config_is_passed_in_silence(root, place):
    tk.save({"config": place(tk.Config(settings()))}, root)
    restored = tk.restore({"config": place(tk.Config(dict(reversed(settings().items()))))}, root)
    assert (restored.changed, lists(restored)) == ([], {})


@pytest.mark.parametrize(
    ("changes", "paths"),
    [
        ({"lr": 0.2, "model": Model(9)}, ["lr", "model/width"]),
        ({"stages": [{"n": 2}]}, ["stages/0/n"]),
        ({"stages": [{"n": 1}] * 2, "betas": (0.9, 0.9)}, ["stages", "betas"]),
        ({"weights": torch.ones(2, 2), "bins": np.arange(1, 4)}, ["weights", "bins"]),
        ({"weights": torch.eye(3), "model": None}, ["model", "weights"]),
        ({"model": {"depth": 8}, "new": 1}, ["model/depth", "model/width", "new"]),
    ],
)
def test_a_changed_one_is_kept_and_listed_with_one_warning(root, changes, paths):
    tk.save({"config": tk.Config(settings()), "step": 5}, root)
    config = tk.Config(settings(**changes))
    before, state = copy.deepcopy(config.value), {"config": config, "step": 0}

    with pytest.warns(tk.CheckpointWarning, match=f"config/{paths[0]} ") as warned:
        restored = tk.restore(state, root)

    assert (restored.changed, lists(restored), len(warned)) == ([f"config/{path}" for path in paths], {}, 1)
    assert state["config"] is config and state["step"] == 5
    assert_same(config.value, before)


def test_the_warning_has_both_values_and_a_skip_ends_it(root):
    tk.save({"args": tk.Config(argparse.Namespace(lr=0.1, seed=1))}, root)
    state = {"args": tk.Config(argparse.Namespace(lr=0.2, seed=1))}
    with pytest.warns(tk.CheckpointWarning, match="args/lr 0.1 -> 0.2"):
        tk.restore(state, root)
    assert tk.restore(state, root, skip="args/lr").changed == []


def test_a_run_from_before_the_config_was_added_resumes(root):
    tk.save({"step": 5}, root)
    state = {"step": 0, "config": tk.Config({"lr": 1})}
    with pytest.warns(tk.CheckpointWarning, match="config nothing ->"):
        assert tk.restore(state, root).changed == ["config"]
    assert lists(tk.restore(state, root, only="step")) == {"skipped": ["config"]}
    assert state == {"step": 5, "config": tk.Config({"lr": 1})}


def test_it_is_stored_and_shown_as_its_value(tmp_path):
    for name, width in (("old", 8), ("new", 9)):
        tk.save({"config": tk.Config(Model(width))}, tmp_path / name)
    old = tmp_path / "old"
    assert (version(old), shown(old), differing(old, tmp_path / "new")) == (1, {"config/width": "8"}, ["config/width"])
    assert tk.load(old) == exported(old) == {"config": {"width": 8}}
