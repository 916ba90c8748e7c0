"""A value that comes back without its class is listed, and the advice brings the class back."""

import enum
import warnings
from collections import Counter, namedtuple
from dataclasses import asdict, dataclass

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.state.nets import lists
from tests.state.stored import version

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")

Phase = enum.Enum("Phase", "WARM MAIN")
Pair = namedtuple("Pair", "step loss")


@dataclass
class Best:
    loss: float


class Meter(Best):
    def state_dict(self):
        return asdict(self)

    def load_state_dict(self, state):
        self.loss = state["loss"]


# What is saved, a live value without a pattern for it, the path that is listed, and a live value with one.
CASES = {
    "an enum": lambda: (Phase.MAIN, None, "x", Phase.WARM),
    "a dataclass": lambda: (Best(0.5), None, "x", Best(1.0)),
    "a named tuple in a list": lambda: ([Pair(1, 0.5)], [], "x/0", [Pair(0, 0.0)]),
    "under an enum": lambda: ({Phase.MAIN: Best(0.5)}, {Phase.MAIN: None}, "x/2", {Phase.MAIN: Best(1.0)}),
    "keys": lambda: (Counter({Phase.MAIN: 2}), Counter(), "x", Counter({Phase.WARM: 0})),
    "members": lambda: ({Phase.MAIN}, set(), "x", {Phase.WARM}),
    "an object in a list": lambda: ([Meter(0.5)], [], "x/0", [Meter(1.0)]),
    "a module in a dict": lambda: ({"a": nn.Tanh()}, {}, "x/a", {"a": nn.Tanh()}),
    "a parameter": lambda: (nn.Parameter(torch.ones(())), None, "x", nn.Parameter(torch.zeros(()))),
}


@pytest.mark.parametrize("name", CASES)
def test_a_lost_class_is_told_and_an_instance_in_its_place_keeps_it(root, name):
    saved, bare, path, pattern = CASES[name]()
    tk.save({"x": saved, "x0": 1}, root)
    assert version(root) == 1
    with pytest.warns(tk.CheckpointWarning, match="restored as plain data; put"):
        assert lists(tk.restore({"x": bare, "x0": None}, root)) == {"inexact": [path]}
    assert lists(tk.restore(state := {"x": pattern, "x0": None}, root)) == {}
    assert repr(state["x"]) == repr(saved)


def test_a_class_that_is_registered_as_advised_needs_no_instance(tmp_path):
    @dataclass
    class Own:
        loss: float

    tk.save({"history": [Own(0.5)]}, tmp_path / "before")
    with pytest.warns(tk.CheckpointWarning, match="stored from a Own.*register_type"):
        tk.restore({"history": []}, tmp_path / "before")
    tk.register_type(Own, asdict, lambda fields: Own(**fields))
    tk.save({"history": [Own(0.5)]}, tmp_path / "after")
    tk.restore(state := {"history": []}, tmp_path / "after")
    assert state == {"history": [Own(0.5)]}


def test_none_asks_for_the_state_dict_of_an_entry(root):
    tk.restore(state := {"x": None}, tk.save({"x": Meter(0.5)}, root))
    assert state == {"x": {"loss": 0.5}}


def test_the_note_follows_a_rename_and_a_skip(root):
    tk.save({"old": {"phase": Phase.MAIN, "best": Best(0.5), "n": 1}}, root)
    with warnings.catch_warnings(action="ignore"):
        assert tk.restore({"new": None}, root, rename={"old": "new"}).inexact == ["new/best", "new/phase"]
        assert tk.restore({"old": None}, root, skip="old/best").inexact == ["old/phase"]
