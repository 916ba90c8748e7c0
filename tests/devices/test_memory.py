import pytest
import torch

import tensorkeep as tk
from tensorkeep.devices import memory, samples
from tensorkeep.wire import serialize_torch_tensor


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, *shape):
        return torch.Tensor._make_wrapper_subclass(cls, shape)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def cut_short(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


UNREACHABLE = {
    "wrapper": lambda: Wrapper(300, 200),
    "freed": lambda: cut_short(torch.ones(300, 200), 0),
    "freed, with an offset": lambda: cut_short(torch.ones(301, 200)[1:], 0),
    "one element short": lambda: cut_short(torch.ones(301, 200)[1:], 301 * 200 * 4 - 4),
    "strided and one element short": lambda: cut_short(torch.ones(200, 300).T, 300 * 200 * 4 - 4),
    "freed, of another dtype": lambda: cut_short(torch.ones(300, 200, dtype=torch.float64), 0),
}


@pytest.mark.parametrize("case", UNREACHABLE)
def test_a_tensor_without_its_bytes_is_refused_wherever_it_goes(case, root, tmp_path):
    tk.save({"w": torch.zeros(300, 200)}, root)
    with pytest.raises(tk.CheckpointError, match=r"\bw\b"):
        tk.restore({"w": UNREACHABLE[case]()}, root)
    with pytest.raises(tk.UnsupportedError, match=r"\bw\b"):
        tk.save({"w": UNREACHABLE[case]()}, tmp_path / "other")
    with pytest.raises(tk.UnsupportedError):
        serialize_torch_tensor(UNREACHABLE[case]())
    with pytest.raises(tk.UnsupportedError):
        samples.spread(UNREACHABLE[case]())


def test_the_bytes_of_a_flat_tensor_are_its_own_and_no_more():
    whole = torch.zeros(6, dtype=torch.int16)
    memory.bytes_of(whole[2:4])[:] = b"\x01" * 4
    assert whole.tolist() == [0, 0, 257, 257, 0, 0]


def test_a_tensor_that_is_not_flat_has_no_bytes_to_hand_out():
    waves = torch.ones(4, dtype=torch.complex64)
    for tensor in (torch.ones(2, 3).T, torch.ones(1).expand(9), waves.conj(), torch.ones(2, device="meta")):
        assert memory.bytes_of(tensor) is None


def test_a_python_without_the_name_for_huge_pages_saves_and_loads(monkeypatch, root):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    weight = torch.randn(memory.HUGE_PAGE)
    tk.save({"weight": weight}, root)
    assert torch.equal(tk.load(root)["weight"], weight)
