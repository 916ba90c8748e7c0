import torch

from tensorkeep.compat import composites


def test_an_uncoalesced_tensor_still_gives_its_parts():
    parts = composites.coo_parts(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True))

    assert {name: part.tolist() for name, part in parts.items()} == {"indices": [[1, 1]], "values": [2, 3]}


def test_quantized_tensors_can_still_be_made_from_their_integers():
    values = torch.tensor([2, 4], dtype=torch.int8)
    scales, zeros = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0, 1])

    assert composites.per_tensor_quantized(values, 0.5, 2).dequantize().tolist() == [0, 1]
    assert composites.per_channel_quantized(values, scales, zeros, 0).dequantize().tolist() == [2, 6]


def test_a_subclass_can_still_give_plain_results():
    class Marked(torch.Tensor):
        __torch_function__ = composites.NO_TORCH_FUNCTION

    assert type(torch.ones(1).as_subclass(Marked) + 1) is torch.Tensor
