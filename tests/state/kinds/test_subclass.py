import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep import cli
from tests.state.nets import lists
from tests.state.subclasses import Opaque, Scaled, inside, scaled
from tests.training import assert_same


def holding(**tensors):
    return nn.ParameterDict({name: nn.Parameter(tensor, False) for name, tensor in tensors.items()})


def command(*words):
    return json.loads(CliRunner().invoke(cli.app, [*map(str, words), "--json"]).stdout)


@pytest.mark.parametrize("options", [{}, {"compress": True}])
def test_the_inner_tensors_are_filled_in_place(root, options):
    tk.save({"model": holding(w=scaled(1)), "bare": scaled(2)}, root, **options)
    state = {"model": holding(w=scaled(0)), "bare": scaled(0)}
    held = inside([state["model"]["w"], state["bare"]])
    assert lists(tk.restore(state, root)) == {}
    assert_same(held, inside([scaled(1), scaled(2)]))


def test_a_subclass_within_a_subclass_comes_back(root):
    tk.save({"w": Scaled(scaled(1), torch.ones(1))}, root)
    tk.restore({"w": (live := Scaled(scaled(0), torch.zeros(1)))}, root)
    for found in (live, tk.load(root)["w"]):
        assert (type(found), type(found.codes)) == (Scaled, Scaled)
        assert_same(inside(found), {"codes": inside(scaled(1)), "scale": torch.ones(1)})


def test_a_number_in_the_context_is_restored_and_another_setting_is_refused(root):
    tk.save({"w": scaled(1, offset=7)}, root)
    tk.restore({"w": (live := scaled(0))}, root)
    assert live.offset == 7
    assert_same(inside(live), inside(scaled(1)))
    with pytest.raises(tk.MismatchError, match="stored a Scaled with other settings"):
        tk.restore({"w": (live := scaled(0, rounding="down"))}, root)
    assert_same(inside(live), inside(scaled(0)))


def test_one_on_the_meta_device_gets_memory(root):
    tk.save({"model": holding(w=scaled(1))}, root)
    model = holding(w=scaled(0).with_each(lambda part: part.to("meta")))
    weight = model["w"]
    tk.restore({"model": model}, root)
    assert model["w"] is weight
    assert weight.device.type == "cpu"
    assert_same(inside(weight), inside(scaled(1)))


def test_ties_are_kept_and_cannot_take_two_values(tmp_path):
    tk.save(dict.fromkeys("ab", scaled(1)), tmp_path / "tied")
    tk.restore(state := dict.fromkeys("ab", scaled(0)), tmp_path / "tied")
    assert state["a"] is state["b"]
    assert_same(inside(state["a"]), inside(scaled(1)))
    for other in (scaled(3), scaled(2, offset=1)):
        tk.save({"a": scaled(2), "b": other}, tmp_path / "two")
        with pytest.raises(tk.MismatchError, match="is tied to"):
            tk.restore(state, tmp_path / "two")
        assert_same(inside(state["a"]), inside(scaled(1)))


def test_any_other_subclass_is_refused_before_anything_is_touched(tmp_path):
    state = {"first": torch.zeros(2), "model": holding(w=Opaque(torch.zeros(4, 3)))}
    with pytest.raises(tk.UnsupportedError, match=r"model/w is a Opaque.*__tensor_flatten__"):
        tk.save(state, tmp_path / "never")
    assert not (tmp_path / "never").exists()
    tk.save({"first": torch.ones(2), "model": holding(w=torch.ones(4, 3))}, tmp_path / "plain")
    with pytest.raises(tk.UnsupportedError, match="model/w is a Opaque"):
        tk.restore(state, tmp_path / "plain")
    assert state["first"].tolist() == [0, 0]


def test_only_a_checkpoint_with_a_subclass_has_the_newer_version(tmp_path):
    for version, value in enumerate([holding(w=torch.ones(2, 3).t()), holding(w=scaled(1))], 1):
        tk.save({"model": value}, tmp_path / "saved")
        assert json.loads((tmp_path / "saved/manifest.json").read_text())["version"] == version


def test_show_and_diff_treat_it_as_one_tensor(tmp_path):
    tk.save({"a": scaled(1), "b": scaled(1), "c": scaled(1)}, tmp_path / "old")
    tk.save({"a": scaled(1), "b": scaled(2), "c": scaled(1, offset=1)}, tmp_path / "new")
    shown = {"path": "a", "dtype": "Scaled int8", "shape": [4, 3], "size": 28}
    assert command("show", tmp_path / "old")["leaves"][0] == shown
    assert [change["path"] for change in command("diff", tmp_path / "old", tmp_path / "new")["changes"]] == ["b", "c"]
