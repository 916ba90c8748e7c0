"""The special tensors of format version 2 open in every later release."""

from pathlib import Path

import pytest
from torch import nn

import tensorkeep as tk
from tests.released import tensor_samples
from tests.state.subclasses import inside, scaled
from tests.training import assert_same

FOLDER = Path(__file__).parent / "version-2"


def check(found):
    wanted = tensor_samples.values()
    assert nn.parameter.is_lazy(found["lazy"])
    assert (found["subclass"].offset, found["columns"].stride()) == (1, (1, 3))
    assert_same(inside(found | {"lazy": None}), inside(wanted | {"lazy": None, "frozen": wanted["frozen"].detach()}))


def test_they_load():
    check(tk.load(FOLDER / "tensors"))


def test_they_restore_and_know_what_was_frozen():
    live = tensor_samples.values(2)
    live["frozen"].requires_grad_(True)
    with pytest.warns(tk.CheckpointWarning, match="frozen at the save"):
        assert tk.restore(live, FOLDER / "tensors").inexact == ["frozen"]
    check(live | {"frozen": live["frozen"].detach()})


def test_the_shards_of_a_subclass_restore_as_one():
    tk.restore({"rows": (live := scaled(0))}, FOLDER / "sharded-subclass")
    assert_same(inside(live), inside(scaled(1)))
