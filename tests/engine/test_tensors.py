"""Every kind of tensor, through real files."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorkeep as tk
from tensorkeep.format import dtypes
from tests.format.test_values import seeded
from tests.training import assert_same, bits

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta state|deprecated|invariant)")

DTYPES = [dtype for dtype, name in dtypes.NAMES.items() if not name.startswith("q")]


def noise(dtype, *shape):
    """Any bits at all, signalling NaNs among them."""
    data = torch.randint(2 if dtype is torch.bool else 256, (torch.Size(shape).numel() * dtype.itemsize,))
    return data.byte().view(dtype).view(shape)


def forms(dtype):
    return {
        "plain": noise(dtype, 3, 5),
        "scalar": noise(dtype),
        "empty": noise(dtype, 1, 3)[:0],
        "transposed": noise(dtype, 3, 5).t(),
        "sliced": noise(dtype, 4, 6)[1:, ::2],
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=dtypes.NAMES.get)
def test_every_dtype_keeps_its_bits_in_every_form(dtype, root):
    torch.manual_seed(0)
    state, live = forms(dtype), forms(dtype)
    held = dict(live)
    tk.save(state, root)
    assert_same(tk.load(root), state)
    tk.restore(live, root)
    assert_same(held, state)


@settings(seeded, max_examples=25)
@given(
    st.lists(st.sampled_from([1, 2, 7, 61]), min_size=1, max_size=3).flatmap(st.permutations),
    st.sampled_from([torch.uint8, torch.bfloat16, torch.complex128]),
    st.data(),
)
def test_any_strides_survive_blocks_that_cut_through_rows(tmp_path_factory, shape, dtype, data):
    shape = [*shape, 70_001 // torch.Size(shape).numel() + 1]

    def strided():
        order, step = data.draw(st.permutations(range(len(shape)))), data.draw(st.integers(1, 2))
        base = noise(dtype, *(shape[axis] for axis in order), step)[..., 0]
        return base.permute([order.index(axis) for axis in range(len(shape))])

    state, live, path = {"t": strided()}, strided(), tmp_path_factory.mktemp("strides")
    tk.save(state, path, staging_limit=1)
    tk.restore({"t": live}, path)
    assert bits(live) == bits(state["t"])


def views():
    with torch.inference_mode():
        inference = torch.randn(3)
    return {
        "conjugated": torch.randn(4, dtype=torch.complex64).conj(),
        "negated": torch.randn(4, dtype=torch.complex64).conj().imag,
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "needs a gradient": torch.randn(3, requires_grad=True),
        "has a history": torch.randn(3, requires_grad=True) * 2,
        "inference": inference,
        "expanded": torch.randn(3, 1).expand(3, 4),
        "shared memory": torch.randn(3).share_memory_(),
    }


@pytest.mark.parametrize("name", views())
def test_views_are_stored_by_value_and_restored_in_place(name, root):
    saved, live = views()[name], views()[name]
    tk.save({"t": saved}, root)
    assert_same(tk.load(root)["t"], saved)
    tk.restore({"t": live}, root)
    assert_same(live, saved)


def test_a_small_view_does_not_store_its_whole_storage(root):
    tk.save({"t": torch.zeros(1 << 20)[:2]}, root)
    assert sum(file.stat().st_size for file in root.iterdir()) < 10_000


def test_tied_tensors_are_stored_once_and_come_back_tied(root):
    weight = torch.randn(300, 300)
    state = {"a": weight, "b": weight.detach(), "row": weight[0], "other": weight.view(torch.int32)[0]}
    tk.save(state, root)
    assert sum(file.stat().st_size for file in root.iterdir()) < 1.1 * weight.nbytes
    loaded = tk.load(root)
    assert_same(loaded, state)
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


def sparse():
    dense = torch.randn(4, 6).relu()
    return {
        "coo": dense.to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1, 0]], torch.randn(3), (5,)),
        "hybrid": dense.to_sparse(1),
        "no elements": torch.zeros(3, 3).to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "bsc": dense.to_sparse_bsc((2, 3)),
        "parameter": nn.Parameter(dense.to_sparse()),
    }


def test_sparse_layouts_are_loaded_and_restored(root):
    torch.manual_seed(0)
    state, live = sparse(), sparse()
    tk.save(state, root)
    loaded = tk.load(root)
    assert_same(loaded, state)
    assert not loaded["uncoalesced"].is_coalesced() and loaded["coo"].is_coalesced()
    tk.restore(live, root)
    assert_same(live, state)


def test_quantized_tensors_keep_their_scales(root):
    dense, scales = torch.randn(3, 4), torch.tensor([0.1, 0.2, 0.3])
    state = {
        "tensor": torch.quantize_per_tensor(dense, 0.1, 3, torch.qint8),
        "wide": torch.quantize_per_tensor(dense, 0.001, 0, torch.qint32),
        "channel": torch.quantize_per_channel(dense, scales, torch.tensor([1, 2, 3]), 0, torch.quint8),
        "float offsets": torch.quantize_per_channel(dense, scales, scales * 9, 0, torch.quint8),
    }
    tk.save(state, root)
    for name, loaded in tk.load(root).items():
        assert (loaded.dtype, loaded.qscheme()) == (state[name].dtype, state[name].qscheme())
        assert_same(loaded.dequantize(), state[name].dequantize())


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex32, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "value", [float("nan"), -float("nan"), float("inf"), -float("inf")], ids=["nan", "-nan", *"+-"]
)
def test_one_nan_or_infinity_in_a_parameter_is_noticed(dtype, value, root):
    data = torch.ones(5001)
    data[4001] = value
    state = {"w": nn.Parameter(data.to(dtype)), "not a parameter": torch.tensor(float("nan"), dtype=dtype)}
    with warnings.catch_warnings(record=True, action="always") as caught, tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1)
    assert ["NaN" in str(warning.message) for warning in caught] == [True]


def test_torch_defaults_do_not_change_what_is_saved_or_loaded(root):
    state = {"t": torch.randn(3, 70).t(), "count": torch.tensor(3)}
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        tk.save(state, root)
        loaded = tk.load(root)
    assert_same(loaded, state)


def test_views_that_begin_at_one_address_are_tied_only_where_they_are_equal(root):
    base = torch.arange(9.0).view(3, 3)
    state = {"whole": base, "row": base[0], "turned": base.t(), "row again": base[0], "whole again": base[:]}
    tk.save(state, root)
    loaded = tk.load(root)
    assert_same(loaded, state)
    assert loaded["row again"] is loaded["row"] and loaded["whole again"] is loaded["whole"]
    assert len({tensor.data_ptr() for tensor in loaded.values()}) == 3
