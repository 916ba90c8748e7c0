"""`torch.save` files, against what torch itself put in them."""

import argparse
import datetime as dt
import io
import pickle
import random
import sys
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

import tensorkeep as tk
from tensorkeep.foreign import tensors
from tests.foreign import nets
from tests.foreign.nets import command, quietly
from tests.training import assert_same, frozen

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def save(value, path, is_zip=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


def odd_tensors():
    base = torch.arange(120.0).view(4, 5, 6)
    kinds = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.half, torch.bfloat16, torch.double, torch.cfloat]
    return {
        **{str(kind): base[0].to(kind) for kind in kinds},
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3:],
        "expanded": base[0, :1].expand(3, 6),
        "channels_last": base[None].contiguous(memory_format=torch.channels_last),
        "scalar": base[1, 2, 3],
        "empty": torch.empty(0, 3),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negative": torch.tensor([1 + 2j, 3j]).conj().imag,
        "sparse": torch.eye(3).to_sparse(),
    }


def odd_values():
    return {
        "numbers": [None, True, -(2**70), 1.5, float("inf"), 1j, range(1, 9, 2)],
        "text": ("é\n☃", b"", b"\0\xff", bytearray(b"ab"), Path("a/b"), dt.date(2020, 2, 3), dt.timedelta(1)),
        "collections": [{1, 2}, frozenset("a"), deque([1], 3), Counter({30: 1}), OrderedDict(b=1, a=2), {(1, 2): {}}],
        "default": defaultdict(list, a=[1]),
        "torch": [torch.Size([2, 3]), torch.half, torch.device("cuda:1")],
        "numpy": [np.float64(0.1), np.bool_(True), np.arange(6, dtype=">i2").reshape(2, 3).T, np.empty(0)],
        "generators": [np.random.RandomState(0).get_state(), random.Random(0).getstate()],
    }


@both_formats
@pytest.mark.parametrize("protocol", [0, 1, 2, 5])
def test_values_come_back_with_their_types_directly_and_imported(is_zip, protocol, tmp_path):
    values = {"tensors": odd_tensors(), "values": odd_values()}
    if is_zip:
        values["newer"] = [torch.arange(6.0).to(kind)[1:] for kind in (torch.float8_e4m3fn, torch.uint16)]
    path = save(values, tmp_path / "any name", is_zip, pickle_protocol=protocol)
    command("import", path, tmp_path / "imported")

    assert_same(tk.load(path), values)
    assert_same(tk.load(tmp_path / "imported"), values)


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_compressed_sparse_tensors_come_back(tmp_path):
    dense = torch.rand(2, 3)
    values = {
        "whole": torch.quantize_per_tensor(dense, 0.1, 2, torch.quint8),
        "rows": torch.quantize_per_channel(dense, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8),
        "csc": dense.to_sparse_csc(),
    }
    loaded = tk.load(save(values, tmp_path / "f.pt"))["model"]
    assert torch.equal(loaded["whole"], values["whole"]) and torch.equal(loaded["rows"], values["rows"])
    assert_same(loaded["csc"], values["csc"])


def test_tensors_of_many_blocks_are_read_whatever_their_strides(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK", 64)
    values = {"tensors": odd_tensors(), "step": 1}
    assert_same(tk.load(save(values, tmp_path / "f.pt")), values)


def test_import_cuts_large_tensors_at_any_element(tmp_path):
    values = {"odd": torch.rand(3, 1001, 1003).transpose(0, 2), "after": torch.rand(5), "step": 7}
    command("import", save(values, tmp_path / "f.pt"), tmp_path / "new")
    assert_same(tk.load(tmp_path / "new"), values)
    assert tk.open(tmp_path / "new").step == 7


@both_formats
def test_a_file_saved_on_a_gpu_needs_none(is_zip, tmp_path, monkeypatch):
    original = nets.train(nets.make())
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    path = save(frozen(original), tmp_path / "f.pt", is_zip)
    assert b"cuda:3" in path.read_bytes()

    tk.restore(state := nets.make(1), path)

    nets.assert_goes_on_alike(state, original)


def test_an_archive_that_was_zipped_again_is_read(tmp_path):
    values = {"a": torch.rand(50), "epoch": 1}
    with zipfile.ZipFile(save(values, tmp_path / "f.pt")) as old, zipfile.ZipFile(tmp_path / "g.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(tk.load(tmp_path / "g.pt"), values)


def test_what_has_no_entries_gets_one(tmp_path):
    state = frozen(nets.train(nets.make()))
    for key, value in [("model", state["model"]), ("optimizer", state["optimizer"]), ("value", [torch.ones(2)])]:
        assert_same(tk.load(save(value, tmp_path / "f.pt")), {key: value})


def test_ties_stay_and_nothing_else_is_tied(tmp_path):
    model = nets.make()["model"]
    save_model(model, tmp_path / "f.safetensors")
    for path in (tmp_path / "f.safetensors", save(model.state_dict(), tmp_path / "f.pt")):
        loaded = tk.load(path)["model"]
        assert_same(dict(loaded), dict(model.state_dict()))
        assert len({tensor.data_ptr() for tensor in loaded.values()}) == len(loaded) - 1


@both_formats
def test_a_whole_pickled_module_is_its_state_dict(is_zip, tmp_path):
    model = nn.Sequential(nets.Net(), nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    with pytest.warns(UserWarning, match="Sequential is not imported"):
        assert_same(tk.load(save(model, tmp_path / "f.pt", is_zip)), {"model": model.state_dict()})


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@both_formats
def test_nothing_that_a_file_names_is_called_or_imported(is_zip, tmp_path, monkeypatch):
    (tmp_path / "settings_of_ours.py").write_text("class Settings: pass")
    monkeypatch.syspath_prepend(tmp_path)
    settings = __import__("settings_of_ours").Settings()
    values = {
        "call": Touches(tmp_path / "ran"),
        "own": [settings],
        "args": argparse.Namespace(lr=1),
        "w": torch.ones(1),
    }
    path = save(values, tmp_path / "f.pt", is_zip)
    del sys.modules["settings_of_ours"]

    with pytest.warns(UserWarning, match=r"call .*\.open.*own .*settings_of_ours\.Settings"):
        loaded = tk.load(path)

    assert not (tmp_path / "ran").exists() and "settings_of_ours" not in sys.modules
    assert loaded["own"] == ["<not unpickled: settings_of_ours.Settings>"]
    assert (loaded["args"], loaded["w"]) == ({"lr": 1}, 1)


def test_a_placeholder_never_replaces_a_live_value(tmp_path):
    path = save({"config": Touches("unused"), "epoch": 4}, tmp_path / "f.pt")
    quietly(command, "import", path, tmp_path / "imported")
    for source in (path, tmp_path / "imported"):
        state = {"config": "mine", "epoch": 0}
        assert quietly(tk.restore, state, source, strict=False).missing == ["config"]
        assert state == {"config": "mine", "epoch": 4}


def test_values_without_end_are_refused_or_cut(tmp_path):
    wide, deep, loop = [0], [], []
    for _ in range(60):
        wide, deep = [wide, wide], [[deep]]
    loop.append(loop)
    for value, why in [(wide, "too many times"), (deep, "nested more than")]:
        with pytest.raises(tk.CorruptError, match=why):
            tk.load(save({"value": value}, tmp_path / "f.pt"))
    assert quietly(tk.load, save({"v": loop}, tmp_path / "f.pt")) == {
        "v": ["<not unpickled: a value that contains itself>"]
    }


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_damaged_file_gives_one_of_our_errors_or_values(kind, tmp_path):
    path, chance = tmp_path / "f", random.Random(0)
    values = {"w": torch.rand(3, 2), "n": torch.arange(3)}
    save_file(values, path) if kind == "safetensors" else save({"m": values, "a": np.ones(2)}, path, kind == "zip")
    data = path.read_bytes()
    for length in range(0, len(data), 37):
        path.write_bytes(data[:length])
        with pytest.raises(tk.CorruptError, match=r"cut short|empty"):
            tk.load(path)
    refused = 0
    for _ in range(150):
        changed = bytearray(data)
        changed[chance.randrange(min(len(data), 700))] = chance.randrange(256)
        path.write_bytes(changed)
        try:
            quietly(tk.load, path)
        except tk.CheckpointError:
            refused += 1
    assert refused > 40


def test_a_file_of_another_kind_is_called_what_it_is(tmp_path):
    np.savez(archive := io.BytesIO(), a=np.ones(1))
    for data, what in [
        (pickle.dumps({"some": "values here"}), "a plain pickle"),
        (b"<!DOCTYPE html><html></html>", "a web page"),
        (b"GGUF" + bytes(20), "a GGUF file"),
        (b"notes", "a file of another kind"),
        (archive.getvalue(), "not one that torch.save wrote"),
    ]:
        (tmp_path / "model.pt").write_bytes(data)
        with pytest.raises(tk.UnsupportedError, match=f"model.pt .*{what}"):
            tk.open(tmp_path / "model.pt")


def test_a_file_that_is_saved_over_after_opening_is_not_mixed_up(tmp_path):
    opened = tk.open(save({"w": torch.ones(3)}, tmp_path / "f.pt"))
    save({"w": torch.zeros(300)}, tmp_path / "f.pt")
    with pytest.raises(tk.CorruptError, match="has changed"):
        opened["model/w"]
