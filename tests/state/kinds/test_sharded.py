"""`tk.Sharded` in one process, which may hold any box at a restore."""

import pytest
import torch
from torch import nn

import tensorkeep as tk


def test_any_box_of_a_stored_tensor_is_filled_in_place(root):
    tk.save({"w": (whole := torch.arange(24.0).view(4, 6))}, root)
    state = {"w": (live := tk.Sharded(part := torch.zeros(3, 2).T, whole.shape, [1, 2]))}
    tk.restore(state, root)
    assert state["w"] is live
    assert torch.equal(part, whole[1:3, 2:5])


def test_a_box_on_the_meta_device_gets_memory(root):
    tk.save({"w": torch.arange(4.0)}, root)
    tk.restore({"w": tk.Sharded(part := nn.Parameter(torch.empty(2, device="meta")), (4,), (2,))}, root)
    assert part.tolist() == [2, 3]


def test_another_whole_is_a_mismatch_unless_it_is_resized(root):
    tk.save({"w": torch.arange(4.0)}, root)
    state = {"w": tk.Sharded(part := torch.full((3,), 9.0), (6,), (3,))}
    with pytest.raises(tk.MismatchError, match=r"stored \[4\], wanted \[6\]"):
        tk.restore(state, root)
    with pytest.warns(match="resized"):
        tk.restore(state, root, resize="w")
    assert part.tolist() == [3, 9, 9]


def test_a_box_that_leaves_a_gap_is_not_saved(root):
    with pytest.raises(tk.RankError, match="leave a gap, with 2 of its 4 elements"):
        tk.save({"w": tk.Sharded(torch.ones(2), (4,), (0,))}, root)
    assert not list(root.glob("*.json"))


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([1.0], (1,), (0,)), TypeError, "plain dense tensor, not this list"),
        ((torch.ones(2).to_sparse(), (2,), (0,)), TypeError, "plain dense tensor"),
        ((torch.ones(2), 4, (0,)), TypeError, "shape must have a whole number for each dimension, not 4"),
        ((torch.ones(2), (4,), (0.5,)), TypeError, "offset must have"),
        ((torch.ones(2), (4,), (3,)), ValueError, r"\[2\] at \[3\] does not lie within one of \[4\]"),
        ((torch.ones(2), (4,), (-1,)), ValueError, "does not lie within"),
        ((torch.ones(2), (4, 1), (0, 0)), ValueError, "does not lie within"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        tk.Sharded(*arguments)
