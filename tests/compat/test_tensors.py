import torch

from tensorkeep.compat.tensors import version, versions


def test_torch_still_counts_writes_in_place_through_an_alias():
    tensor = torch.zeros(2)
    alias = tensor.detach()
    before = version(alias)
    tensor.add_(1)
    assert version(alias) == before + 1
    assert versions([alias, tensor]) == [before + 1] * 2
