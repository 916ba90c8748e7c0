import math

import pytest
import torch

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.format.codecs import CODECS, decode, encode, is_lossy, part_specs

pytestmark = pytest.mark.filterwarnings("error")
every_codec = pytest.mark.parametrize("codec", CODECS)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def round_trip(tensor, codec):
    parts = encode(tensor, codec)
    found = [(name, (part.shape, part.dtype)) for name, part in parts.items()]
    assert found == list(part_specs(codec, tensor.shape, tensor.dtype).items())
    assert all(part.is_contiguous() for part in parts.values())
    back = decode(codec, parts, tensor.dtype)
    assert (back.shape, back.dtype) == (tensor.shape, tensor.dtype)
    return back


@pytest.mark.parametrize("shape", [(1_000_000,), (1000, 1000)])
@pytest.mark.parametrize(
    ("codec", "error", "share"),
    [("float16", 5e-8, 0.5), ("meanstd_float16", 5e-8, 0.503), ("quantile_8bit", 4.5e-4, 0.251)],
)
def test_a_million_normal_values_stay_within_the_error_and_size(codec, error, share, shape):
    tensor = normal(*shape)
    assert 0 < (round_trip(tensor, codec) - tensor).square().mean() < error
    assert sum(part.nbytes for part in encode(tensor, codec).values()) <= share * tensor.nbytes


@every_codec
def test_what_is_not_a_real_float_passes_untouched(codec):
    counts = torch.arange(5000)
    for tensor in (counts + 2**60, counts.to(torch.uint8), counts % 2 == 0, normal(5000) * 1j):
        assert not is_lossy(codec, tensor.shape, tensor.dtype)
        assert torch.equal(round_trip(tensor, codec), tensor)


@every_codec
@pytest.mark.parametrize("dtype", FLOATS)
def test_scalar_empty_and_constant_tensors_come_back_equal(codec, dtype):
    for shape in [(), (1,), (0,), (0, 9), (9, 0), (3000, 1), (40, 70)]:
        for value in (0.0, -2.5):
            tensor = torch.full(shape, value, dtype=dtype)
            assert torch.equal(round_trip(tensor, codec), tensor)


@every_codec
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinities_stay_in_place_and_spoil_no_neighbour(codec, dtype):
    tensor = normal(50, 200).clamp(-2, 2).to(dtype)
    tensor[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    tensor[1], tensor[2], tensor[3] = math.nan, math.inf, 1.0
    tensor[3, 0] = -math.inf
    for case in (tensor, torch.full_like(tensor, math.nan)):
        atol = 0.1 if codec == "quantile_8bit" else 0.004
        torch.testing.assert_close(round_trip(case, codec), case, atol=atol, rtol=0, equal_nan=True)


@every_codec
def test_a_strided_parameter_is_encoded_like_its_copy_and_nothing_else_changes(codec):
    tensor = normal(70, 90).requires_grad_()
    generator = torch.get_rng_state()
    assert torch.equal(round_trip(tensor.T, codec), round_trip(tensor.T.contiguous(), codec))
    assert torch.equal(tensor, normal(70, 90))
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_value_past_the_range_of_a_codec_is_refused():
    with pytest.raises(UnsupportedError, match=r"model/w cannot be stored as float16.* 70000"):
        encode(torch.tensor([1.0, math.inf, -7e4]), "float16", "model/w")
    for codec in CODECS:
        with pytest.raises(UnsupportedError, match="limit"):
            encode(normal(5000).double() * 1e300, codec)


@pytest.mark.parametrize("codec", list(CODECS)[1:])
@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e30, torch.finfo(torch.float32).max])
def test_the_scaled_codecs_keep_any_magnitude_finite_and_close(codec, scale):
    unit = normal(20, 500).clamp(-1, 1)
    assert (round_trip(unit * scale, codec).double() / scale - unit).abs().max() < 0.02


def test_a_codec_that_would_wipe_out_second_moments_is_refused():
    moments = (normal(100, 100) * 1e-4).square()
    with pytest.raises(UnsupportedError, match=r"9\d% of its nonzero values would be wiped out"):
        encode(moments, "float16")
    for codec in list(CODECS)[1:]:
        assert round_trip(moments, codec).min() > 0
    moments[:, 0] = 1
    with pytest.raises(UnsupportedError, match="wiped out"):
        encode(moments, "meanstd_float16")


def test_a_bucket_stands_for_its_mean_and_zeros_and_few_values_are_exact():
    tensor = normal(20_000).relu()
    parts, back = encode(tensor, "quantile_8bit"), round_trip(tensor, "quantile_8bit")
    assert torch.equal(back == 0, tensor == 0)
    for code in range(256):
        torch.testing.assert_close(parts["codebook"][code], tensor[parts["codes"] == code].mean())
    few = (normal(20_000) * 10).round() / 7
    assert torch.equal(round_trip(few, "quantile_8bit"), few)


@every_codec
def test_parts_that_do_not_fit_are_damage(codec):
    parts = encode(normal(30, 100), codec)
    for name, part in parts.items():
        for damaged in ({k: v for k, v in parts.items() if k != name}, parts | {name: part.long()}):
            with pytest.raises(CorruptError):
                decode(codec, damaged, torch.float32)


def test_an_unknown_codec_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="quantile_8bit"):
        encode(torch.arange(3), "fp16")


SPREADS = {
    "normal": lambda values: values,
    "over many magnitudes": lambda values: (values * 4).exp(),
    "wider than float32 can subtract": lambda values: values.clamp(-1, 1) * 3.4e38,
    "narrower than float32 can divide by": lambda values: values * 1e-43,
}


@pytest.mark.parametrize("spread", SPREADS)
def test_buckets_are_intervals_however_the_values_are_spread(spread):
    tensor = SPREADS[spread](normal(20_000))
    parts, order = encode(tensor, "quantile_8bit"), tensor[tensor != 0].argsort()
    codes = parts["codes"][tensor != 0][order].long()
    assert set(codes.diff().tolist()) == {0, 1}
    for code in codes.unique():
        members = tensor[parts["codes"] == code]
        assert members.min() <= parts["codebook"][code] <= members.max()
