from collections import deque

import numpy as np
import pytest

import tensorkeep as tk
from tests.training import assert_same


class Units(np.ndarray):
    pass


def values():
    return np.arange(12.0).reshape(3, 4)


LIVE = {
    "plain": lambda _: np.zeros((3, 4)),
    "by column": lambda _: np.zeros((3, 4), order="F"),
    "strided": lambda _: np.zeros((6, 4))[::-2],
    "file": lambda folder: np.memmap(folder / "file", np.float64, "w+", shape=(3, 4)),
    "matrix": lambda _: np.zeros((3, 4)).view(np.matrix),
    "own class": lambda _: np.zeros((3, 4)).view(Units),
}


@pytest.mark.parametrize("name", LIVE)
def test_an_array_is_filled_in_place_and_can_be_saved(tmp_path, name):
    tk.save({"a": values(), "nested": [{"b": values() + 1}]}, tmp_path / "old")
    (tmp_path / "b").mkdir()
    a, b = LIVE[name](tmp_path), LIVE[name](tmp_path / "b")
    state = {"a": a, "nested": [{"b": b}]}
    tk.restore(state, tmp_path / "old")
    assert state["a"] is a
    assert state["nested"][0]["b"] is b
    assert_same([np.asarray(a), np.asarray(b)], [values(), values() + 1])
    tk.save(state, tmp_path / "new")
    assert_same(tk.load(tmp_path / "new"), tk.load(tmp_path / "old"))


@pytest.mark.parametrize("live", [np.zeros(2), np.zeros((3, 4), int), np.broadcast_to(0.0, (3, 4))])
def test_one_that_cannot_hold_the_stored_one_is_replaced(root, live):
    tk.save({"a": values()}, root)
    tk.restore(state := {"a": live}, root)
    assert_same(state["a"], values())
    assert not live.any()


def test_one_array_in_two_places_gets_both_values(root):
    tk.save({"best": values(), "last": values() + 1}, root)
    tk.restore(state := dict.fromkeys(["best", "last"], np.zeros((3, 4))), root)
    assert_same(state, {"best": values(), "last": values() + 1})


def test_one_array_in_two_places_stays_one_if_it_was_saved_so(root):
    tk.save(dict.fromkeys("ab", values()), root)
    tk.restore(state := dict.fromkeys("ab", np.zeros((3, 4))), root)
    assert state["a"] is state["b"]
    assert_same(state["a"], values())


@pytest.mark.parametrize(
    "make",
    [
        lambda base: [base[:2], base[1:]],
        lambda base: [base[:2]] * 2,
        lambda base: [base[:2]],
        lambda base: [base[:2], np.zeros(5)],
        lambda base: deque([base[:2], np.zeros(2)]),
    ],
)
def test_arrays_that_come_and_go_are_replaced_and_not_written_to(root, make):
    tk.save({"frames": (stored := [np.ones(2), np.full(2, 2.0)])}, root)
    tk.restore(state := {"frames": make(base := np.zeros(3))}, root)
    assert_same(list(state["frames"]), stored)
    assert not base.any()


@pytest.mark.parametrize("array", [np.array([object()]), np.ma.masked_less(values(), 5)])
def test_one_that_cannot_be_saved_is_told_of_at_once(root, array):
    with pytest.warns(tk.CheckpointWarning, match="will be refused"), tk.Checkpointer(root, {"a": array}):
        pass


def test_a_mask_is_never_dropped_nor_left_over_stored_values(root):
    masked = np.ma.masked_less(values(), 5)
    with pytest.raises(tk.UnsupportedError, match="MaskedArray"):
        tk.save({"a": masked}, root)
    tk.save({"a": -values()}, root)
    tk.restore({"a": masked}, root)
    assert masked.tolist() == (-values()).tolist()
