"""A restore never writes two stored values into one live object."""

import argparse
from collections import deque

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.state.nets import lists, net
from tests.state.stored import Holder
from tests.training import assert_same

MAKERS = {
    "dict": lambda n: {"loss": n, "steps": [n]},
    "dict of tensors": lambda n: {"w": torch.full((2,), n), "step": n},
    "list": lambda n: [n] * n,
    "list of tensors": lambda n: [torch.full((2,), n)],
    "set": lambda n: {n},
    "deque": lambda n: deque([n], 3),
    "bytearray": lambda n: bytearray([n]),
    "array": lambda n: np.full(2, n),
    "namespace": lambda n: argparse.Namespace(loss=n),
}


@pytest.mark.parametrize("name", MAKERS)
def test_each_place_of_one_live_value_gets_its_own(root, name):
    make = MAKERS[name]
    tk.save(stored := {"best": make(1), "runs": [{"last": make(2)}]}, root)
    live = make(0)
    state = {"best": live, "runs": [{"last": live}]}
    assert lists(tk.restore(state, root)) == {}
    assert_same(state, stored)
    assert state["best"] is live


@pytest.mark.parametrize("name", MAKERS)
def test_one_that_was_stored_in_two_places_stays_one(root, name):
    tk.save(stored := dict.fromkeys("ab", MAKERS[name](1)), root)
    live = MAKERS[name](0)
    tk.restore(state := dict.fromkeys("ab", live), root)
    assert_same(state, stored)
    assert state["a"] is state["b"] is live


def test_lists_that_have_parted_are_all_apart_even_where_they_are_equal(root):
    tk.save(stored := {"losses": {"a": [1], "b": [1], "c": [2]}}, root)
    tk.restore(state := {"losses": dict.fromkeys("abc", [])}, root)  # noqa: RUF024
    assert state == stored
    assert len(set(map(id, state["losses"].values()))) == 3


def test_one_generator_in_two_places_becomes_two(root):
    tk.save(stored := {name: torch.Generator().manual_seed(seed) for seed, name in enumerate("ab")}, root)
    tk.restore(state := dict.fromkeys("ab", torch.Generator()), root)
    assert_same(*([torch.rand(2, generator=g) for g in side.values()] for side in (state, stored)))


OBJECTS = {
    "plain state": Holder,
    "tensor state": lambda n: Holder(torch.full((2,), n)),
    "in a dict": lambda n: {"held": Holder(0), "step": n},
    "parameter": lambda n: {"p": torch.nn.Parameter(torch.full((2,), n / 1))},
}


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_in_two_places_takes_equal_values_and_refuses_others(tmp_path, name):
    make = OBJECTS[name]
    for folder, last in (("equal", 1), ("other", 2), ("start", 0)):
        tk.save({"a": make(min(last, 1)), "b": make(last)}, tmp_path / folder)
    state = dict.fromkeys("ab", make(0))

    def assert_is(folder):
        tk.save(state, tmp_path / "now")
        assert_same(tk.load(tmp_path / "now"), tk.load(tmp_path / folder))

    with pytest.raises(tk.MismatchError, match=r'stored with other values\nPass skip=\[?"b[/"]'):
        tk.restore(state, tmp_path / "other")
    assert_is("start")
    tk.restore(state, tmp_path / "other", skip="b")
    assert_is("equal")
    assert lists(tk.restore(state, tmp_path / "equal")) == {}


@pytest.mark.parametrize("make", [Holder, lambda n: {"in": Holder(n)}, lambda n: net("a")])
@pytest.mark.parametrize("values", [(1, 2), (1, 1)])
def test_a_list_of_objects_that_has_grown_is_refused(root, make, values):
    tk.save({"x": Holder([make(n) for n in values])}, root)
    with pytest.raises(tk.MismatchError, match=r"x/value +stored a list of 2, wanted a list of 1"):
        tk.restore({"x": Holder([make(0)])}, root)


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_what_takes_gradients_in_a_state_dict_goes_on_taking_them(root, make):
    tk.save({"x": Holder(make(torch.ones(2)))}, root)
    tk.restore({"x": (holder := Holder(before := make(torch.zeros(2))))}, root)
    holder.value.square().sum().backward()
    assert (type(holder.value), holder.value.grad.tolist()) == (type(before), [2.0, 2.0])


@pytest.mark.filterwarnings("ignore:.*(quantize|Sparse)")
@pytest.mark.parametrize("make", [torch.Tensor.to_sparse, lambda t: torch.quantize_per_tensor(t, 1.0, 0, torch.qint8)])
def test_one_sparse_or_quantized_tensor_does_not_take_two_values(tmp_path, make):
    tk.save({"a": make(torch.eye(2)), "b": make(2 * torch.eye(2))}, tmp_path / "two")
    tk.save({"a": make(torch.eye(2)), "b": make(torch.eye(2))}, tmp_path / "equal")
    state = dict.fromkeys("ab", make(torch.ones(2, 2)))
    with pytest.raises(tk.MismatchError, match=r"b +is tied to a"):
        tk.restore(state, tmp_path / "two")
    tk.restore(state, tmp_path / "equal")
    assert torch.equal(state["b"].dequantize() if state["b"].is_quantized else state["b"].to_dense(), torch.eye(2))
