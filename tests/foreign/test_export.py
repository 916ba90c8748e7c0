"""Each format, read back by its own reader."""

import json
import zipfile
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorkeep as tk
from tensorkeep.foreign.export import output, prefetch
from tests.foreign import nets
from tests.foreign.nets import command
from tests.training import assert_same, flip, frozen

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Left out")
TARGETS = ["safetensors", "hf", "torch", "dcp"]


@pytest.fixture
def original(root):
    state = nets.train(nets.make())
    tk.save(state, root)
    return state


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_safely_and_training_goes_on(mmap, original, root, out):
    command("export", root, out, "--to", "torch")

    values, state = torch.load(out, weights_only=True, mmap=mmap), nets.make(1)

    assert_same(values, frozen(original))
    assert values["model"]["out.weight"].data_ptr() == values["model"]["words.weight"].data_ptr()
    assert values["model"]["up.bias"].data_ptr() % 64 == 0 and zipfile.ZipFile(out).testzip() is None
    for key, entry in state.items():
        entry.load_state_dict(values[key])
    nets.assert_goes_on_alike(state, original)


def test_dcp_loads_it_and_training_goes_on(original, root, out):
    tk.export(root, out, to="dcp")
    state = nets.make(1)
    model, optimizer = get_state_dict(state["model"], state["optimizer"])

    dcp.load(values := {"model": model, "optimizer": optimizer}, checkpoint_id=out)
    set_state_dict(
        state["model"], state["optimizer"], model_state_dict=values["model"], optim_state_dict=values["optimizer"]
    )

    state["scheduler"].load_state_dict(original["scheduler"].state_dict())
    nets.assert_goes_on_alike(state, original)


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_what_is_exported_restores_again(to, original, root, out):
    tk.restore(state := nets.make(1), tk.export(root, out, to=to))
    nets.assert_goes_on_alike(state, original)


def test_safetensors_has_one_modules_own_names_or_else_paths(original, root, out):
    weights = dict(original["model"].state_dict())
    assert_same(load_file(tk.export(root, out, to="safetensors", only="model")), weights)
    with pytest.warns(UserWarning, match="Left out.*optimizer/param_groups"):
        everything = load_file(tk.export(root, out, to="safetensors", force=True))
    assert_same(everything["model/up.bias"], weights["up.bias"])
    assert_same(everything["optimizer/state/model.gate/exp_avg"], frozen(original)["optimizer"]["state"][0]["exp_avg"])


@pytest.mark.parametrize("spelling", ["bf16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_dtype_casts_the_weights_and_not_integers_or_the_optimizer(spelling, original, root, out):
    values = torch.load(tk.export(root, out, to="torch", dtype=spelling, skip="scheduler"))
    assert_same(values["optimizer"], original["optimizer"].state_dict())
    assert_same(values["model"], original["model"].bfloat16().state_dict())
    assert list(values) == ["model", "optimizer"]


@pytest.mark.parametrize("scale", ["weight_scale_inv", "weight_scale", "scales"])
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.int8])
def test_dtype_leaves_quantized_weights_and_their_scales_alone(narrow, scale, root, out):
    quantized = {"fc.weight": torch.ones(2, 2).to(narrow), f"fc.{scale}": torch.tensor([1.0001e-4])}
    others = {"fc.bias": torch.ones(2), "norm.scale": torch.ones(2)}
    tk.save({"model": quantized | others}, root)
    with pytest.warns(tk.CheckpointWarning, match=f"Not cast.*model/fc.{scale}"):
        tk.export(root, out, to="safetensors", only="model", dtype="bfloat16")
    assert_same(load_file(out), quantized | {name: tensor.bfloat16() for name, tensor in others.items()})


@pytest.mark.parametrize("dtype", ["u2", "u4", ">u4", "u8"])
def test_unsigned_arrays_load_safely(dtype, root, out):
    tk.save({"keys": np.array([1, 60_000], dtype)}, root)
    with pytest.warns(tk.CheckpointWarning, match="plainer"):
        loaded = torch.load(tk.export(root, out, to="torch"), weights_only=True)["keys"]
    assert (loaded.tolist(), loaded.itemsize) == ([1, 60_000], int(dtype[-1]))


@pytest.mark.parametrize("to", ["safetensors", "torch"])
def test_tensors_of_every_size_cross_the_batches(to, root, out, monkeypatch):
    monkeypatch.setattr(prefetch, "_BATCH", 256)
    monkeypatch.setattr(output, "_SYNC_EVERY", 4096)
    kinds = [torch.uint8, torch.double, torch.bfloat16, torch.bool, torch.float8_e5m2, torch.cfloat]
    shapes = [(), (0, 2), (3,), (7, 11, 5), (256,)]
    weights = {f"{kind} {shape}": (torch.rand(shape) * 9).to(kind) for kind in kinds for shape in shapes}
    tk.save({"model": weights}, root)
    tk.export(root, out, to=to)
    assert_same(torch.load(out)["model"] if to == "torch" else load_file(out), weights)


def test_types_that_torch_refuses_become_plainer_ones_with_a_warning(root, out):
    values = [
        np.arange(3),
        np.float32(0.5),
        Path("a"),
        deque([1]),
        defaultdict(int, a=1),
        b"",
        torch.eye(2).to_sparse(),
    ]
    tk.save({"values": values, "loader": torch.Generator().manual_seed(1)}, root)
    with pytest.warns(UserWarning, match=r"values/0 \(ndarray\)"):
        loaded = torch.load(tk.export(root, out, to="torch"), weights_only=True)
    assert_same(loaded["values"], [torch.arange(3), 0.5, "a", [1], {"a": 1}, bytearray(), values[-1]])
    assert_same(loaded["loader"], torch.Generator().manual_seed(1).get_state())


def test_hf_shards_stay_under_the_limit_and_force_leaves_no_old_one(original, root, out):
    command("export", root, out, "--to", "hf", "--max-shard-size", "0.25 kB")
    places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {name: load_file(out / name) for name in set(places.values())}
    weights = {name: value for name, value in original["model"].state_dict().items() if name != "out.weight"}
    assert_same({name: shards[file][name] for name, file in places.items()}, weights)
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 250 for shard in shards.values())

    (out / "tokenizer.json").write_text("mine")
    tk.export(root, out, to="hf", force=True)
    assert sorted(path.name for path in out.parent.rglob("*")) == ["model.safetensors", "out", "tokenizer.json"]


def test_the_config_decides_on_ties_and_learns_of_the_dtype(original, root, out, tmp_path):
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false, "dtype": "float32"}', "utf-8-sig")
    tk.export(root, out, to="hf", config=tmp_path, dtype="fp16")
    assert json.loads((out / "config.json").read_text()) == {"tie_word_embeddings": False, "dtype": "float16"}
    assert_same(load_file(out / "model.safetensors"), dict(original["model"].half().state_dict()))


@pytest.mark.parametrize("to", TARGETS)
def test_nothing_is_replaced_without_force_or_by_an_export_that_fails(to, original, root, out):
    tk.export(root, out, to=to)
    before = {path: path.read_bytes() for path in out.parent.rglob("*") if path.is_file()}
    with pytest.raises(tk.StorageError, match="--force"):
        tk.export(root, out, to=to)
    for file in root.glob("*.safetensors"):
        flip(file)
        flip(file, 8 + int.from_bytes(file.read_bytes()[:8], "little"))
    for path in (out, out.with_name("other")):
        with pytest.raises(tk.CorruptError):
            tk.export(root, path, to=to, force=True)
    assert {path: path.read_bytes() for path in out.parent.rglob("*") if path.is_file()} == before
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("to", TARGETS)
def test_force_never_takes_a_checkpoint_of_ours(to, original, root):
    with pytest.raises(tk.StorageError):
        tk.export(root, root, to=to, force=True)
    assert_same(tk.load(root)["model"], original["model"].state_dict())


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"to": "onnx"}, "one of safetensors, hf"),
        ({"to": "hf", "dtype": "int8"}, "one of float16"),
        ({"to": "hf", "max_shard_size": "lots"}, "5GB"),
        ({"to": "hf", "config": "nowhere.json"}, "nowhere.json"),
        ({"to": "torch", "max_shard_size": 5}, "for the format hf"),
        ({"to": "torch", "only": "modle"}, "matches nothing"),
        ({"to": "hf"}, "student, teacher"),
    ],
)
def test_misuse_says_what_is_wrong_and_writes_nothing(options, why, root, out):
    tk.save({"student": nets.Net(), "teacher": nets.Net()}, root)
    with pytest.raises(ValueError, match=why):
        tk.export(root, out, **options)
    assert not out.parent.exists()
