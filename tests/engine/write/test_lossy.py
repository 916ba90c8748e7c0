import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.format.codecs import CODECS
from tensorkeep.format.codecs.codec import Codec
from tests.engine.sizes import data_files, findings, noise, share_written, size
from tests.training import assert_same, flip, frozen, make_state, train

each_codec = pytest.mark.parametrize("codec", CODECS)


def restore(state, root):
    with pytest.warns(match="lossy codec"):
        return tk.restore(state, root)


@pytest.mark.parametrize("options", [{}, {"compress": True, "staging_limit": 1 << 17}])
@pytest.mark.parametrize(
    ("codec", "error", "room"),
    [("float16", 5e-8, 0.51), ("meanstd_float16", 5e-8, 0.51), ("quantile_8bit", 8e-4, 0.26)],
)
def test_a_million_normal_values_keep_to_the_bound(root, codec, error, room, options):
    values = 20 * noise(1000, 1000)
    saved = tk.save({"w": values}, root, codecs={"w": codec}, **options)
    back = tk.load(root)["w"]
    assert back.dtype == values.dtype
    assert 0 < (back - values).square().mean() < error
    assert size(root) < room * values.nbytes
    assert findings(saved) == []


@pytest.mark.parametrize("shape", [(301, 333), (100_003,), (3, 70_001), (7, 11, 1301)])
def test_rows_are_normalised_wherever_chunks_cut_them(root, shape):
    offsets = 1e4 * noise(*shape[:-1], 1, seed=1)
    state = {"first": noise(1001), "w": (noise(*shape) + offsets).double()}
    tk.save(state, root, codecs={"*": "meanstd_float16"}, staging_limit=1 << 17)
    assert 0 < (tk.load(root)["w"] - state["w"]).abs().max() < 2e-4


@each_codec
def test_what_a_codec_cannot_shrink_or_must_not_round_is_exact(root, codec):
    state = {
        "step": torch.tensor(100_001.0),
        "counts": torch.arange(10_000),
        "empty": torch.empty(0, 4),
        "complex": torch.complex(noise(2000), noise(2000)),
    }
    tk.save(state, root, codecs={"*": codec})
    live = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    assert tk.restore(live, root).inexact == []
    assert_same(live, state)


@each_codec
def test_constants_nan_and_infinities_come_back_and_nan_is_reported(root, codec):
    odd = noise(40, 100)
    odd[3, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    with pytest.warns(match="NaN"):
        tk.save({"odd": nn.Parameter(odd), "constant": torch.full((40, 100), 2.5)}, root, codecs={"*": codec})
        back = tk.load(root)
    torch.testing.assert_close(back["odd"], odd, atol=0.05, rtol=0, equal_nan=True)
    assert_same(back["constant"], torch.full((40, 100), 2.5))


def test_only_what_was_asked_for_is_lossy_and_a_restore_says_which(root):
    state = train(make_state(width=64))
    tk.save(state, root, codecs={"model/3.weight": "quantile_8bit", "model/3.*": "float16"})
    live = make_state(1, width=64)
    assert restore(live, root).inexact == ["model/3.weight", "model/3.bias"]
    got, wanted = frozen(live), frozen(state)
    assert len(got["model"].pop("3.weight").unique()) <= 256 < len(wanted["model"].pop("3.weight").unique())
    wanted["model"]["3.bias"] = wanted["model"]["3.bias"].half().float()
    assert_same(got, wanted)
    assert tk.restore({"model": live["model"]}, root, skip="model/3.*").inexact == []


def test_tied_and_sparse_tensors_are_listed_under_every_path(root):
    def make():
        return {"a": (tied := noise(50, 50)), "b": tied, "sparse": noise(50, 50).to_sparse()}

    tk.save(make(), root, codecs={"a": "float16", "sparse": "float16"})
    assert restore(make(), root).inexact == ["a", "b", "sparse"]


def test_show_names_the_codec_and_diff_and_verify_see_through_it(tmp_path):
    state, run = {"w": noise(50, 50), "x": noise(50, 50)}, CliRunner().invoke
    exact = tk.save(state, tmp_path / "exact").path
    rough = tk.save(state, tmp_path / "rough", codecs={"w": "float16"}, compress=True).path
    assert run(app, ["show", rough]).stdout.count("lossy: float16") == 1
    leaves = json.loads(run(app, ["show", "--json", rough]).stdout)["leaves"]
    assert [leaf.get("codec") for leaf in leaves] == ["float16", None]
    changes = run(app, ["diff", "--json", exact, rough]).stdout
    assert '"w"' in changes and '"x"' not in changes
    assert run(app, ["verify", rough]).exit_code == 0
    flip(data_files(rough)[0])
    assert run(app, ["verify", rough]).exit_code == 1


@pytest.mark.parametrize(("scale", "why"), [(1e-9, "wiped out"), (1e7, "the limit is 65504")])
@pytest.mark.parametrize("limit", [None, 1 << 17])
def test_a_codec_that_would_ruin_a_tensor_fails_the_save_and_loses_nothing(root, scale, why, limit):
    state = {"w": noise(200_000)}
    with tk.Checkpointer(root, state, keep=1, codecs={"w": "float16"}, staging_limit=limit) as ckpt:
        ckpt.save(1)
        state["w"] *= scale
        with pytest.raises(tk.UnsupportedError, match=f"w cannot be stored as float16: .*{why}"):
            ckpt.save(2)
            ckpt.wait()
    assert [folder.name for folder in root.iterdir()] == ["checkpoint_1"]


def test_losses_are_judged_by_the_tensor_and_not_by_a_chunk(root):
    values = noise(200_000)
    values[:70_000] *= 1e-9
    tk.save({"w": values}, root, codecs={"w": "float16"})
    assert_same(tk.load(root)["w"], values.half().float())


@pytest.mark.parametrize(
    ("codecs", "error", "text"),
    [
        ({"model/*": "float8"}, ValueError, "no codec 'float8'"),
        ("float16", TypeError, "a dict from pattern to codec"),
        ({3: "float16"}, TypeError, "a pattern is text"),
        ({"model/*": "float16", "modle/*": "float16"}, tk.MismatchError, r"'modle/\*' matches no tensor"),
    ],
)
def test_a_mistake_in_codecs_is_an_error_at_the_call(root, codecs, error, text):
    with pytest.raises(error, match=text):
        tk.Checkpointer(root, make_state(), codecs=codecs).save()
    assert tk.checkpoints(root) == []


@pytest.mark.parametrize("pattern", ["optim", "optim/*/exp_avg", "optim/state/model.3.weight/exp_avg"])
def test_a_pattern_may_wait_for_the_optimizers_first_step(root, pattern):
    state = make_state(width=64)
    with tk.Checkpointer(root, state, codecs={pattern: "meanstd_float16"}) as ckpt:
        ckpt.save(0)
        train(state)
        ckpt.save(1)
    assert "optim/state/model.3.weight/exp_avg" in restore(make_state(width=64), root).inexact


def test_a_lossy_frozen_tensor_is_encoded_once(root):
    with tk.Checkpointer(root, {"w": noise(1000, 1000)}, rng=False, codecs={"w": "quantile_8bit"}) as ckpt:
        first, second = ckpt.save().result(), ckpt.save().result()
    assert share_written(second, first) < 0.03
    assert_same(tk.load(second), tk.load(first))


@pytest.mark.parametrize("compress", [False, True])
def test_a_new_codec_is_one_entry_in_the_table(compress, root, monkeypatch):
    codec = Codec(
        dtype=torch.bfloat16,
        parts=lambda shape, dtype: {"values": (shape, torch.bfloat16)},
        encode=lambda tensor, bounds: {"values": tensor.bfloat16()},
        decode=lambda parts, dtype: parts["values"].to(dtype),
        largest=torch.finfo(torch.bfloat16).max,
    )
    monkeypatch.setitem(CODECS, "bfloat16", codec)
    weights = noise(700, 300)
    saved = tk.save({"w": weights}, root, codecs={"w": "bfloat16"}, compress=compress)
    assert size(saved) < 0.51 * weights.nbytes
    assert torch.equal(tk.load(root)["w"], weights.bfloat16().float())
