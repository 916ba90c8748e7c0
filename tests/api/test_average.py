"""`tk.average` and `tensorkeep average`."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tensorkeep as tk
from tensorkeep.engine.read import mean
from tests.cli.test_commands import run  # noqa: F401
from tests.roots import contents, file_of, fill
from tests.training import assert_same, flip, frozen, make_state, train

# ruff: noqa: F811

pytestmark = [
    pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning"),
    pytest.mark.filterwarnings("ignore:.*(experimental|deprecated)"),
]


@pytest.fixture
def saved(tmp_path):
    return lambda *states, **options: [tk.save(s, tmp_path / f"saved-{at}", **options) for at, s in enumerate(states)]


def expected(values):
    last = values[-1]
    if isinstance(last, dict):
        return type(last)({key: expected([value[key] for value in values]) for key in last})
    if not isinstance(last, torch.Tensor) or not (last.is_floating_point() or last.is_complex()):
        return last
    wide = torch.complex128 if last.is_complex() else torch.float64
    return torch.stack([value.to(wide) for value in values]).mean(0).to(last.dtype)


@pytest.fixture
def trained(root):
    state, seen = make_state(), []
    with tk.Checkpointer(root, state) as ckpt:
        for step in range(1, 6):
            seen.append(frozen(train(state)))
            ckpt.save(step, metrics={"loss": 1 / step})
    return seen


def test_floats_are_averaged_and_all_else_is_the_lasts(trained, root):
    got = tk.average(tk.checkpoints(root)[-3:])
    assert_same(got["model"], expected([state["model"] for state in trained[-3:]]))
    assert got["model"]["1.num_batches_tracked"] == 5 and got["sched"] == trained[-1]["sched"]
    moments = [state["optim"]["state"][0]["exp_avg"] for state in trained[-3:]]
    assert_same(got["optim"]["state"]["model.0.weight"]["exp_avg"], expected(moments))
    make_state(1)["model"].load_state_dict(got["model"])
    assert list(tk.average(iter(tk.checkpoints(root)), only="model")) == ["model"]
    assert_same(tk.average([root]), tk.load(root))


@pytest.mark.parametrize(
    "name", ["bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "complex32", "complex64"]
)
def test_each_dtype_is_rounded_once(name, saved):
    torch.manual_seed(0)
    dtype = getattr(torch, name)
    kind = torch.complex64 if dtype.is_complex else torch.float32
    shapes = {"matrix": (30, 7), "scalar": (), "empty": (0, 3)}
    states = [{key: (9 * torch.randn(size, dtype=kind)).to(dtype) for key, size in shapes.items()} for _ in range(7)]
    assert_same(tk.average(saved(*states)), expected(states))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_what_never_changed_keeps_its_bits_and_no_sum_overflows(dtype, saved):
    limits = torch.finfo(dtype)
    edges = torch.tensor([limits.max, limits.min, limits.tiny / 4, -0.0, -torch.inf, 0.1], dtype=dtype)
    steady = torch.cat([edges, torch.randn(100).to(dtype) / 3])
    large = [torch.tensor([share * limits.max], dtype=dtype) for share in (1, 1, 0.5)]
    got = tk.average(saved(*({"steady": steady, "large": one} for one in large)))
    assert_same(got["steady"], steady)
    assert got["large"].item() == pytest.approx(limits.max / 6 * 5, rel=2 * limits.eps)


def test_float64_keeps_its_precision(saved):
    states = [{"w": 1 + torch.rand(50, dtype=torch.float64) * 1e-9} for _ in range(5)]
    exact = [float(sum(Fraction(state["w"][at].item()) for state in states) / 5) for at in range(50)]
    assert tk.average(saved(*states))["w"].tolist() == pytest.approx(exact, rel=1e-15, abs=0)


def test_tensors_larger_than_a_batch_with_any_strides_compressed_or_not(tmp_path, monkeypatch, run):
    monkeypatch.setattr(mean, "_FEWEST", 1001)
    states = [
        {"big": torch.randn(70, 33, 41), "turned": torch.randn(50, 70).T, "small": torch.randn(3).half()}
        for _ in range(3)
    ]
    places = [tk.save(state, tmp_path / str(at), compress=at == 1).path for at, state in enumerate(states)]
    assert file_of(tmp_path / "1", "*.packed")
    got = tk.average(places)
    assert_same(got, expected(states))
    assert got["turned"].stride() == (1, 70)
    assert run("average", *places, tmp_path / "mean").code == 0
    assert_same(tk.load(tmp_path / "mean"), got)


def test_reused_files_count_in_each_checkpoint(root):
    state = {"base": nn.Parameter(torch.randn(1 << 20), requires_grad=False), "w": nn.Parameter(torch.zeros(4))}
    with tk.Checkpointer(root, state) as ckpt:
        for step in range(3):
            state["w"].data.fill_(step)
            ckpt.save(step)
    assert max(file.stat().st_nlink for file in (root / "checkpoint_2").iterdir()) > 1
    assert_same(tk.average(tk.checkpoints(root)), {"base": state["base"], "w": torch.ones(4)})


def test_paths_are_tied_if_they_are_in_every_checkpoint(saved, run, tmp_path):
    one, two, three = (torch.full((4,), value) for value in (1.0, 2.0, 3.0))
    places = saved({"a": one, "b": one, "c": two}, {"a": three, "b": three, "c": three})
    assert run("average", *(place.path for place in places), tmp_path / "mean").code == 0
    for got in (tk.average(places), tk.load(tmp_path / "mean")):
        assert got["a"] is got["b"] and (got["a"][0], got["c"][0]) == (2, 2.5)


def test_plain_values_and_arrays_may_differ_in_any_way(saved):
    first = {"w": torch.zeros(2), "losses": [1.0], "seen": np.zeros(1), "old": 1, "items": [torch.ones(1), "a"]}
    last = {"w": torch.ones(2), "losses": [1.0, 3.0], "seen": np.ones(2), "new": 2.5, "items": [torch.zeros(1), "b"]}
    assert_same(
        tk.average(saved(first, last)), last | {"w": torch.full((2,), 0.5), "items": [torch.tensor([0.5]), "b"]}
    )


def test_other_tools_checkpoints_go_with_ours(tmp_path, run):
    states = [make_state(seed)["model"].state_dict() for seed in range(3)]
    torch.save(states[0], tmp_path / "a.pt")
    tk.save({"model": states[1]}, tmp_path / "b")
    save_file(states[2], tmp_path / "c.safetensors")
    places = [tmp_path / name for name in ("a.pt", "b", "c.safetensors")]
    assert_same(dict(tk.average(places)["model"]), dict(expected(states)))
    assert run("average", *places, tmp_path / "mean").code == 0
    tk.restore({"model": (model := make_state(9)["model"])}, tmp_path / "mean")
    assert_same(model.state_dict(), expected(states))


def test_every_difference_in_form_is_listed_and_the_advice_works(saved):
    same = {"model": {"w": torch.ones(2)}}
    first = same | {"shape": torch.ones(2), "dtype": torch.ones(2), "gone": torch.ones(1), "kind": 3}
    last = same | {"shape": torch.ones(3), "dtype": torch.ones(2).half(), "new": torch.ones(1), "kind": torch.ones(())}
    places = saved(first, last, last)
    with pytest.raises(tk.MismatchError, match="5 problems") as caught:
        tk.average(places)
    lines = {line.split()[0]: line for line in str(caught.value).splitlines()[1:-1]}
    assert lines.keys() == {"shape", "dtype", "gone", "new", "kind"}
    assert f"float32 [2] in {places[0].path}; float32 [3] in {places[1].path}, {places[2].path}" in lines["shape"]
    assert_same(tk.average(places, only="model"), same)


def test_adapters_on_other_bases_are_refused(saved, run, tmp_path):
    def adapted(seed, value):
        model = make_state(seed)["model"].requires_grad_(False)
        nn.init.constant_(model[4].bias.requires_grad_(), value)
        return {"nested": {"model": tk.Trainable(model)}}

    first, second, other = saved(adapted(0, 1), adapted(0, 2), adapted(1, 3))
    with pytest.raises(tk.MismatchError, match="nested/model   has other frozen weights"):
        tk.average([first, other])
    assert run("average", first.path, second.path, tmp_path / "mean").code == 0
    tk.restore({"nested": {"model": (model := make_state(0)["model"])}}, tmp_path / "mean")
    assert model[4].bias.tolist() == [1.5, 1.5]
    with pytest.raises(tk.MismatchError):
        tk.restore(adapted(1, 0), tmp_path / "mean")


def codes(dtype):
    return torch.randint(1, 100, (4, 4)).to(dtype)


QUANTIZED = {
    "float8": lambda: {"fc.weight": codes(torch.float8_e4m3fn), "fc.weight_scale_inv": torch.rand(1)},
    "int8": lambda: {"fc.weight": codes(torch.int8), "fc.SCB": torch.rand(4)},
    "packed as floats": lambda: {"fc.weight": codes(torch.bfloat16), "fc.weight.absmax": torch.rand(4)},
    "gptq": lambda: {"fc.qweight": codes(torch.int32), "fc.scales": torch.rand(4)},
    "fake": lambda: {"fc.zero_point": codes(torch.int32)[0], "fc.scale": torch.rand(4)},
    "apart": lambda: {"codes": {"fc": codes(torch.float8_e5m2)}, "scales": {"fc": torch.rand(1)}},
    "sparse": lambda: {"fc.weight": torch.rand(3, 3).to_sparse()},
}


@pytest.mark.parametrize("make", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_values_come_whole_from_the_last_with_a_warning_if_they_changed(make, saved, tmp_path):
    torch.manual_seed(0)
    first, last = make(), make()
    floats = [{"fc.bias": torch.full((4,), value), "norm.scale": torch.full((4,), value)} for value in (1.0, 3.0, 2.0)]
    places = saved(first | floats[0], last | floats[1])
    with pytest.warns(tk.CheckpointWarning, match="not averaged") as caught:
        assert_same(tk.average(places), last | floats[2])
    assert all(key in str(caught[0].message) for key in last)
    with pytest.warns(tk.CheckpointWarning, match="not averaged"):
        assert_same(tk.average(places, only=(key := next(iter(last)))), {key: last[key]})
    # Compressed, it has other checksums, and so has to be compared.
    unchanged = tk.save(last | floats[0], tmp_path / "unchanged", compress=True)
    assert_same(tk.average([unchanged, places[1]]), last | floats[2])


def test_torchs_quantized_tensor_with_only_another_scale_counts_as_changed(saved):
    states = [{"w": torch.quantize_per_tensor(torch.ones(3) * scale, scale, 0, torch.qint8)} for scale in (1.0, 2.0)]
    with pytest.warns(tk.CheckpointWarning, match="not averaged"):
        assert tk.average(saved(*states))["w"].dequantize().tolist() == [2, 2, 2]


def test_a_diverged_checkpoint_is_named(root):
    with pytest.warns(tk.CheckpointWarning):
        fill(root, [1, {"step": 2, "weight": torch.nan}, 3])
    with pytest.warns(tk.CheckpointWarning, match="Leave out .*checkpoint_2"):
        assert tk.average(tk.checkpoints(root))["w"].isnan().all()


def test_bad_arguments_say_what_is_wanted(root):
    fill(root, [1])
    for one in (root, str(root), tk.open(root), None):
        with pytest.raises(TypeError, match="list of checkpoints"):
            tk.average(one)
    with pytest.raises(ValueError, match="empty"):
        tk.average([])
    with pytest.raises(tk.NotFoundError, match="nowhere"):
        tk.average([root, root / "nowhere"])
    with pytest.raises(tk.MismatchError, match="matches nothing"):
        tk.average([root], only="modle")


def test_damage_is_an_error_and_leaves_no_checkpoint(root, run, tmp_path):
    fill(root, [1, 2])
    flip(file_of(root / "checkpoint_1", "*.safetensors"))
    with pytest.raises(tk.CorruptError, match="checkpoint_1"):
        tk.average(tk.checkpoints(root))
    result = run("average", root / "checkpoint_1", root / "checkpoint_2", tmp_path / "mean")
    assert result.code == 1 and "checkpoint_1" in result.err and not (tmp_path / "mean").exists()


def test_the_commands_result_restores_verifies_and_exports(trained, root, run, tmp_path):
    places, target = [root / f"checkpoint_{step}" for step in (3, 4, 5)], tmp_path / "mean"
    result = run("average", *places, target, "--json")
    assert result.code == 0 and [json.loads(result.out)[key] for key in ("path", "count", "step")] == [
        str(target),
        3,
        5,
    ]
    wanted, state = expected([state["model"] for state in trained[-3:]]), make_state(1)
    restored = tk.restore(state, target)
    assert (restored.step, restored.checkpoint.metrics, run("verify", target).code) == (5, {}, 0)
    assert_same(state["model"].state_dict(), wanted)
    train(state)
    exported = tk.export(target, tmp_path / "mean.safetensors", to="safetensors", only="model")
    assert_same(load_file(exported), dict(wanted))


def test_the_mean_knows_which_parameters_were_trained(saved, run, tmp_path):
    def tuned(value):
        model = make_state(0)["model"].requires_grad_(False)
        nn.init.constant_(model[4].bias.requires_grad_(), value)
        return model

    places = saved({"model": tuned(1)}, {"model": tuned(2)})
    assert run("average", *(place.path for place in places), tmp_path / "mean").code == 0
    # A `Trainable` skips the weights that are frozen in it, unless they were trained.
    model = tuned(0).requires_grad_(False)
    with pytest.warns(tk.CheckpointWarning, match="requires_grad_"):
        tk.restore({"model": tk.Trainable(model)}, tmp_path / "mean")
    assert model[4].bias.tolist() == [1.5, 1.5]


def test_a_checkpoint_that_is_named_twice_counts_twice_with_a_warning(root):
    fill(root, [1, 4])
    with pytest.warns(tk.CheckpointWarning, match="more than once.*checkpoint_4"):
        assert tk.average([*tk.checkpoints(root), root])["w"].tolist() == [3] * 8


def test_the_command_replaces_nothing_without_force(root, run, tmp_path):
    first, second, third = (fill(root, [1, 2, 3]) / f"checkpoint_{step}" for step in (1, 2, 3))
    other = tk.save(tk.load(third), tmp_path / "other").path
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    before = contents(tmp_path)
    forgotten = run("average", first, second, other)
    assert forgotten.code == 1 and "--force" in forgotten.err
    for target in (root, tmp_path / "notes", tmp_path / "notes/a.txt"):
        assert run("average", first, second, target, "--force").code == 1
    assert contents(tmp_path) == before
    assert run("average", first, other, other, "--force").code == 0
    assert tk.load(other)["w"].tolist() == [2] * 8
    assert "The only SRC" in run("average", root, tmp_path / "one").err


def test_a_mean_is_never_resumed_from_or_pruned_as_part_of_a_run(root, run, tmp_path):
    first, second = (fill(root, [1, 2]) / f"checkpoint_{step}" for step in (1, 2))
    other = tk.save(tk.load(second), tmp_path / "other").path
    before = contents(tmp_path)
    for target in (root / "checkpoint_3", f"{root}/checkpoint_3/", second, second / "mean", f"{other}/mean"):
        for force in ([], ["--force"]):
            result = run("average", first, other, target, *force)
            assert result.code == 2 and "Choose another" in result.err
    assert contents(tmp_path) == before
    state = {"w": torch.zeros(8)}
    with tk.Checkpointer(root, state, keep=1) as ckpt:
        assert run("average", first, second, root / "mean").code == 0
        assert ckpt.restore().checkpoint.path == str(second)
        ckpt.save(3)
    assert not first.exists() and tk.load(root / "mean")["w"].tolist() == [1.5] * 8
