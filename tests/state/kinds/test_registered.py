import sys
from dataclasses import dataclass
from fractions import Fraction

import pytest
import torch

import tensorkeep as tk
from tensorkeep.format import typed
from tests.state.nets import lists
from tests.state.stored import Holder, differing, exported, shown, version
from tests.training import assert_same

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


class Stats:
    def __init__(self, count, mean):
        self.count, self.mean = count, mean

    def __eq__(self, other):
        return (self.count, self.mean.tolist()) == (other.count, other.mean.tolist())


def stats(n):
    return Stats(Fraction(n, 3), torch.full((n + 1,), n / 2))


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Registers the classes for one test. Calling it makes this a process that has not."""

    def forget():
        monkeypatch.setattr(typed, "registered", {})
        monkeypatch.setattr(typed, "_by_name", {})

    forget()
    tk.register_type(Stats, vars, lambda data: Stats(**data))
    tk.register_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    return forget


@pytest.mark.parametrize("wrap", [lambda value: value, Holder], ids=["entry", "in a state_dict"])
@pytest.mark.parametrize(
    ("live", "stored"),
    [
        (stats(0), stats(2)),
        (None, stats(2)),
        (stats(0), None),
        (stats(0), Fraction(1, 2)),
        ((1, 2), Fraction(1, 2)),
        (Fraction(1, 2), (3, 4)),
        ([], [stats(1), (Fraction(2), 1)]),
        ([stats(0)], [stats(1), stats(2)]),
        ({"a": 1}, {"a": 2, "new": stats(1)}),
    ],
)
def test_instances_come_back_wherever_they_were(root, wrap, live, stored):
    tk.save({"x": wrap(stored)}, root)
    state = {"x": wrap(live.copy() if isinstance(live, dict | list) else live)}
    assert lists(tk.restore(state, root)) == {}
    assert_same(state["x"].value if wrap is Holder else state["x"], stored)


def test_load_gives_instances_and_the_commands_give_their_data(tmp_path):
    tk.save({"x": stats(1)}, old := tmp_path / "old")
    tk.save({"x": Stats(Fraction(2, 3), stats(1).mean)}, new := tmp_path / "new")

    assert version(old) == 2
    assert_same([tk.load(old), tk.open(old)["x/count"]], [{"x": stats(1)}, Fraction(1, 3)])
    assert_same(tk.load(old, only="x/mean"), {"x": {"mean": stats(1).mean}})
    assert shown(old) == {"x/count/value": "(1, 3)", "x/mean": [2]}
    assert differing(old, new) == ["x/count/value"]
    assert_same(exported(old), {"x": {"count": (1, 3), "mean": stats(1).mean}})


def test_elsewhere_they_are_plain_data_and_nothing_is_imported(root, forget, monkeypatch):
    tk.save({"x": stats(1)}, root)
    forget()
    monkeypatch.delitem(sys.modules, "fractions")
    state = {"x": None}

    with pytest.warns(tk.CheckpointWarning, match="register_type"):
        assert tk.restore(state, root).inexact == ["x"]

    assert_same([state, tk.load(root)], [{"x": {"count": (1, 3), "mean": stats(1).mean}}] * 2)
    assert "fractions" not in sys.modules


def test_a_skipped_part_stays_and_a_renamed_instance_keeps_its_class(root):
    tk.save({"x": stats(2), "y": stats(1)}, root)
    state = {"x": stats(0), "z": None}
    tk.restore(state, root, skip="x/count", rename={"y": "z"})
    assert_same(state, {"x": Stats(Fraction(0), stats(2).mean), "z": stats(1)})


def test_a_class_that_has_moved_is_restored_through_the_live_instance(root, forget):
    tk.save({"x": Stats(1, torch.ones(1))}, root)
    forget()
    moved = type("Stats", (Stats,), {"__module__": "elsewhere"})
    tk.register_type(moved, vars, lambda data: moved(**data))
    tk.restore(state := {"x": moved(0, torch.zeros(3))}, root)
    assert_same(state, {"x": moved(1, torch.ones(1))})


def test_a_registration_goes_before_what_a_class_has_of_its_own(root):
    @dataclass
    class Point:
        x: int

    tk.save({"before": Point(1)}, root / "before")
    for kind, to_state, from_state in ((Point, vars, lambda d: Point(**d)), (Holder, lambda h: h.value, Holder)):
        tk.register_type(kind, to_state, from_state)
    tk.save({"points": [Point(2)], "held": Holder(3)}, root / "after")

    tk.restore(state := {"before": Point(0)}, root / "before")
    loaded = tk.load(root / "after")
    assert (state["before"], loaded["points"], loaded["held"].value) == (Point(1), [Point(2)], 3)


def test_a_subclass_is_refused_until_it_is_registered_too(root):
    class Third(Fraction):
        pass

    with pytest.raises(tk.UnsupportedError, match="Only its base, Fraction, is registered"):
        tk.save({"x": Third(1, 3)}, root)
    tk.register_type(Third, str, Third)
    tk.save({"x": Third(1, 3)}, root)
    assert_same(tk.load(root), {"x": Third(1, 3)})


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((stats(0), str, str), TypeError),
        ((Stats, None, str), TypeError),
        ((dict, str, str), ValueError),
        ((torch.nn.Parameter, str, str), ValueError),
        ((torch.nn.Linear, str, str), ValueError),
    ],
)
def test_a_registration_that_could_not_work_is_refused(arguments, error):
    with pytest.raises(error):
        tk.register_type(*arguments)
