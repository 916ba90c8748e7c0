import argparse
import enum
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.state.nets import lists, moments, net, saved, step, weights, with_adam
from tests.training import assert_same


class Phase(enum.Enum):
    WARM = "warm"
    MAIN = "main"


class Best(NamedTuple):
    loss: float
    phase: Phase


@dataclass(frozen=True)
class Limits:
    low: float
    phase: Phase | None


@dataclass
class Progress:
    step: int
    best: Best
    limits: Limits
    total: torch.Tensor
    seen: list = field(default_factory=list)


def progress(n):
    phase = Phase.MAIN if n else Phase.WARM
    return Progress(n, Best(n / 3, phase), Limits(-n, None if n else phase), torch.full((2,), n), [*range(n)])


class Holder:
    """Has a `state_dict` of whatever it is given."""

    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_dataclass_is_restored_in_place_with_its_types(root):
    tk.save({"progress": progress(3)}, root)
    live = progress(0)
    total, seen, state = live.total, live.seen, {"progress": live}
    assert lists(tk.restore(state, root)) == {}
    assert state["progress"] is live and live.total is total and live.seen is seen
    assert_same(live, progress(3))


VALUES = {
    "enum": (Phase.WARM, Phase.MAIN),
    "named tuple": (Best(0.0, Phase.WARM), Best(1.5, Phase.MAIN)),
    "frozen": (Limits(0, Phase.WARM), Limits(1, Phase.MAIN)),
    "grown list": ([progress(0)], [progress(0), progress(0)]),
    "enum keys": ({Phase.WARM: 0}, {Phase.WARM: 1, Phase.MAIN: 2}),
    "enum set": ({Phase.WARM}, {Phase.MAIN}),
    "none": (None, {"x": [torch.ones(2)]}),
    "more tensors": ([torch.zeros(1)], [torch.ones(2), torch.ones(3)]),
    "fewer keys": ({1: "a", 2: "b"}, {1: "c"}),
    "empty": ({}, {"x": torch.ones(1)}),
}


@pytest.mark.parametrize("wrap", [lambda value: value, Holder], ids=["entry", "in a state_dict"])
@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_as_the_live_types(root, name, wrap):
    live, stored = VALUES[name]
    tk.save({"x": wrap(stored)}, root)
    state = {"x": wrap(live.copy() if isinstance(live, dict | list | set) else live)}
    tk.restore(state, root)
    assert_same(state["x"].value if wrap is Holder else state["x"], stored)


@pytest.mark.parametrize(
    ("live", "stored"),
    [
        ([1], [2, 3]),
        ({1}, {2}),
        (deque([1], 2), deque([2, 3], 2)),
        (defaultdict(int, a=1), defaultdict(int, b=2)),
        (OrderedDict(a=1, b=2), OrderedDict(b=3, a=4)),
        (np.zeros(2), np.ones(2)),
        (argparse.Namespace(lr=1), argparse.Namespace(lr=2, added=True)),
    ],
)
def test_others_who_hold_a_container_see_the_restored_values(root, live, stored):
    tk.save({"outer": {"inner": stored}}, root)
    tk.restore({"outer": {"inner": live}}, root)
    assert_same(live, stored)
    assert repr(live) == repr(stored)


def test_a_generator_is_restored_in_place(root):
    old = saved({"g": [torch.Generator().manual_seed(1)]}, root)["g"][0]
    live = torch.Generator()
    tk.restore({"g": [live]}, root)
    assert_same(torch.rand(3, generator=live), torch.rand(3, generator=old))


@dataclass
class Trainer:
    model: torch.nn.Module
    optim: torch.optim.Optimizer


class Pair(NamedTuple):
    model: torch.nn.Module
    optim: torch.optim.Optimizer


@pytest.mark.parametrize("nest", [dict, lambda **parts: [*parts.values()], Trainer, Pair])
def test_nested_objects_are_restored_in_place_and_by_name(root, nest):
    old, new = step(with_adam(net("a", "b"))), with_adam(net("b", "a"))
    tk.save({"runs": [nest(**old)]}, root)
    assert lists(tk.restore({"runs": [nest(**new)]}, root)) == {}
    assert_same((weights(new["model"]), moments(new)), (weights(old["model"]), moments(old)))


def test_a_field_that_is_not_stored_is_missing_and_keeps_its_value(root):
    tk.save({"args": argparse.Namespace(lr=2), "limits": {"low": 1, "high": 2}}, root)
    state = {"args": argparse.Namespace(lr=1, new=5), "limits": Limits(0, Phase.WARM)}
    with pytest.raises(tk.MismatchError, match="args/new"):
        tk.restore(state, root)
    assert lists(tk.restore(state, root, strict=False)) == {
        "missing": ["args/new", "limits/phase"],
        "unexpected": ["limits/high"],
    }
    assert state == {"args": argparse.Namespace(lr=2, new=5), "limits": Limits(1, Phase.WARM)}


def test_a_skipped_part_of_a_value_stays(root):
    tk.save({"config": {"lr": 1, "seed": 1}, "held": Holder({"a": 1, "b": 1}), "list": [torch.ones(1), 1]}, root)
    state = {"config": {"lr": 0, "seed": 0}, "held": Holder({"a": 0, "b": 0}), "list": [torch.zeros(1), 0]}
    skip = ["config/lr", "held/value/a", "list/0"]
    assert lists(tk.restore(state, root, skip=skip)) == {"skipped": skip}
    assert_same([state["config"], state["held"].value], [{"lr": 0, "seed": 1}, {"a": 0, "b": 1}])
    assert_same(state["list"], [torch.zeros(1), 1])


@pytest.mark.parametrize(
    ("live", "stored", "told"),
    [
        (Phase.WARM, "gone", "no Phase"),
        (Best(0, Phase.WARM), (1, "main", 2), "a Best of 2"),
        (torch.zeros(()), 1.5, "stored a float"),
        (net("a"), 3, "wanted a module"),
        ([net("a")], [{}, {}], "a list of 1"),
    ],
)
def test_a_value_of_another_kind_is_an_error(root, live, stored, told):
    tk.save({"x": stored}, root)
    with pytest.raises(tk.MismatchError, match=told):
        tk.restore({"x": live}, root, strict=False)


def test_a_full_deque_gets_the_stored_tensors_whatever_it_holds_now(tmp_path):
    stored = [torch.arange(3.0), torch.ones(3), torch.ones(5)]
    tk.save({"frames": deque(stored, maxlen=3)}, tmp_path)
    frames = deque([torch.zeros(3)] * 3, maxlen=3)

    tk.restore({"frames": frames}, tmp_path)

    assert_same(list(frames), stored)


def test_a_deque_whose_items_fit_is_restored_in_place(root):
    generator, ring = torch.Generator().manual_seed(1), torch.ones(2, 3)
    state = {"generators": deque([generator]), "rows": deque(ring.unbind())}
    tk.save(state, root)
    drawn = torch.rand(1, generator=generator)
    ring.zero_()
    tk.restore(state, root)
    assert torch.equal(torch.rand(1, generator=generator), drawn)
    assert torch.equal(ring, torch.ones(2, 3))
