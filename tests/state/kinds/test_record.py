import logging
import threading
from dataclasses import dataclass, field
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest
import torch

import tensorkeep as tk
from tensorkeep.format import typed
from tests.state.nets import lists
from tests.state.stored import Holder, differing, exported, shown, version
from tests.training import assert_same

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


@dataclass
class Progress:
    step: int

    def __post_init__(self):
        self.tokens, self.losses, self.total = 8 * self.step, [0.5] * self.step, torch.full((2,), self.step)


@pytest.mark.parametrize("wrap", [lambda value: value, Holder], ids=["entry", "in a state_dict"])
def test_attributes_that_are_no_fields_are_kept(root, wrap):
    stored = Progress(3)
    stored.set_later = "yes"
    tk.save({"x": wrap(stored)}, root)
    state = {"x": wrap(Progress(0))}
    assert lists(tk.restore(state, root)) == {}
    assert_same(state["x"].value if wrap is Holder else state["x"], stored)


def test_a_checkpoint_without_them_is_restored_and_says_so(root):
    tk.save({"x": {"step": 3}}, root)
    live = Progress(0)
    with pytest.warns(tk.CheckpointWarning, match="keeps the value"):
        assert lists(tk.restore({"x": live}, root)) == {"inexact": ["x/losses", "x/tokens", "x/total"]}
    assert (live.step, live.tokens) == (3, 0)


@dataclass
class Wired:
    step: int
    parts: list = field(default_factory=list)

    def __post_init__(self):
        self.log, self.lock, self.schedule = logging.getLogger("run"), threading.Lock(), lambda step: step


def test_attributes_that_hold_no_data_are_left_alone(root):
    tk.save({"x": Wired(3)}, root)
    live = Wired(0)
    lock = live.lock
    assert lists(tk.restore({"x": live}, root)) == {}
    assert (live.step, live.lock, version(root)) == (3, lock, 1)


class Meter:
    def __init__(self, count):
        self.count = count


def test_an_attribute_that_cannot_be_stored_is_named_and_the_advice_stores_it(root, monkeypatch):
    stored = Wired(3, [Wired(4)])
    stored.meter, stored.parts[0].parent = Meter(7), stored
    with pytest.warns(tk.CheckpointWarning) as warned:
        tk.save({"x": stored}, root)
    assert [str(warning.message).split()[2] for warning in warned] == ["x/meter,", "x/parts/0/parent,"]

    monkeypatch.setattr(typed, "registered", {})
    tk.register_type(Meter, lambda meter: meter.count, Meter)
    stored.parts.clear()
    tk.save({"x": stored}, root)
    tk.restore({"x": (live := Wired(0))}, root)
    assert live.meter.count == 7


def test_a_record_without_a_live_one_is_plain_data_and_the_advice_gives_it_its_class(root):
    tk.save({"x": Progress(1)}, root)
    state = {"x": None}
    with pytest.warns(tk.CheckpointWarning, match="put an instance in that place"):
        assert tk.restore(state, root).inexact == ["x"]
    assert_same(state["x"], vars(Progress(1)))
    tk.restore(state := {"x": Progress(0)}, root)
    assert_same(state["x"], Progress(1))


RUN = UUID("12345678-1234-5678-1234-567812345678")


@pytest.mark.parametrize(
    ("stored", "other", "listed", "plain"),
    [
        (RUN, UUID(int=0), {"x": repr(RUN)}, str(RUN)),
        (Decimal("-1.50"), Decimal("-1.5"), {"x": "Decimal('-1.50')"}, "-1.50"),
        (SimpleNamespace(a=1), SimpleNamespace(a=2), {"x/a": "1"}, {"a": 1}),
    ],
)
def test_what_load_show_diff_and_export_give(tmp_path, stored, other, listed, plain):
    tk.save({"x": stored}, old := tmp_path / "old")
    tk.save({"x": other}, tmp_path / "new")
    for state in ({"x": None}, {"x": other}):
        assert lists(tk.restore(state, old)) == {}
        assert repr(state) == repr(tk.load(old)) == repr({"x": stored})
    assert (version(old), shown(old), differing(old, tmp_path / "new")) == (2, listed, list(listed))
    assert exported(old) == {"x": plain}


def test_uuids_and_decimals_may_be_keys(root):
    tk.save(state := {"x": {RUN: {Decimal("0.1"), Decimal("Infinity")}}}, root)
    assert tk.load(root) == state


def test_a_simple_namespace_is_filled_in_place_and_a_list_of_them_may_grow(root):
    history = [SimpleNamespace(loss=1, extra=2), SimpleNamespace(loss=3)]
    tk.save({"x": SimpleNamespace(step=2, added=True, history=history)}, root)
    live = SimpleNamespace(step=0, history=[SimpleNamespace(loss=0, extra=0)])
    assert lists(tk.restore({"x": live}, root)) == {}
    assert live == SimpleNamespace(step=2, added=True, history=history)
