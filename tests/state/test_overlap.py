import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.training import assert_same

VIEWS = {
    "slices": lambda base: (base[:8], base[4:]),
    "whole and part": lambda base: (base, base[3:5]),
    "transposed": lambda base: (base.view(3, 4), base.view(3, 4).t()),
    "other dtype": lambda base: (base, base.view(torch.int16)),
    "array and tensor": lambda base: (base.numpy(), base),
    "arrays": lambda base: (base.numpy()[:8], base.numpy()[::-2]),
    "two storages": lambda base: (base[2:], torch.from_numpy(base.numpy()[:5])),
    "windows": lambda base: (base.unfold(0, 4, 2),),
}


def state(name, base):
    return dict(zip("ab", VIEWS[name](base), strict=False))


@pytest.mark.parametrize("name", VIEWS)
def test_views_that_were_saved_as_such_come_back(root, name):
    tk.save(old := state(name, torch.arange(12.0)), root)
    tk.restore(new := state(name, torch.zeros(12)), root)
    assert_same(new, old)


@pytest.mark.parametrize("name", VIEWS)
def test_values_that_disagree_about_shared_memory_are_refused_untouched(root, name):
    live = state(name, base := torch.zeros(12))
    stored = {}
    for at, (key, view) in enumerate(live.items()):
        numbers = (torch.arange(np.prod(view.shape)) + 100 * at).view(view.shape)
        stored[key] = numbers.to(view.dtype) if isinstance(view, torch.Tensor) else numbers.float().numpy()
    tk.save(stored, root)
    with pytest.raises(tk.MismatchError, match=r"shares? memory.*stored with other values"):
        tk.restore(live, root)
    assert not base.any()


def test_views_that_interleave_take_their_own_values(root):
    tk.save({"even": torch.ones(6), "odd": torch.full((6,), 2.0)}, root)
    base = torch.zeros(12)
    tk.restore({"even": base[::2], "odd": base[1::2]}, root)
    assert base.tolist() == [1, 2] * 6
