import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.state.nets import lists, step
from tests.training import assert_same, frozen

pytorch_optimizer = pytest.importorskip("pytorch_optimizer")


def run(seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 48), nn.Linear(48, 32))
    return step({"model": model, "optim": pytorch_optimizer.SOAP(model.parameters(), precondition_frequency=2)}, steps)


def strides(state):
    return [[q.stride() for q in moments["Q"] if len(q)] for moments in state["optim"].state.values()]


@pytest.mark.parametrize("steps_before", [0, 3])
def test_column_major_matrices_come_back_so(root, steps_before):
    old, new = run(0, 3), run(1, steps_before)
    assert (1, 48) in strides(old)[0]
    tk.save(old, root)
    assert lists(tk.restore(new, root)) == {}
    assert strides(new) == strides(old)
    assert_same(frozen(step(new, 4)), frozen(step(old, 4)))
