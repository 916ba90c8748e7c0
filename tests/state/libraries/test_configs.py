import enum
import sys
from dataclasses import dataclass, field

import attrs
import pydantic
import pydantic.v1
import pytest
import torch
from omegaconf import OmegaConf
from transformers import CLIPConfig, GenerationConfig, GPT2Config

import tensorkeep as tk
from tests.state.nets import lists
from tests.state.stored import Holder, differing, exported, shown, version

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


class Phase(enum.Enum):
    WARM = 0
    MAIN = 1


@attrs.define
class Slotted:
    n: int
    phase: Phase


@attrs.frozen
class Frozen:
    n: int


@attrs.define(slots=False)
class Derived:
    n: int

    def __attrs_post_init__(self):
        self.twice = 2 * self.n


class Inner(pydantic.BaseModel, frozen=True):
    phase: Phase


class Outer(pydantic.BaseModel, extra="allow", validate_assignment=True):
    n: int = pydantic.Field(0, alias="N")
    inner: Inner
    _seen: list = pydantic.PrivateAttr(default_factory=list)


def outer(n):
    made = Outer(inner=Inner(phase=Phase(n)), **({"N": n, "more": "yes"} if n else {}))
    made._seen += [n] * n
    return made


class Old(pydantic.v1.BaseModel):
    n: int


@dataclass
class Schema:
    n: int = 0
    phase: Phase = Phase.WARM
    sizes: list[int] = field(default_factory=list)


def unresolved(n):
    later = {"home": "${oc.env:NO_SUCH_VARIABLE}", "out": "???", "odd": "${no_resolver:1}", "text": [r"\???", r"\\???"]}
    return OmegaConf.create({"n": n, "model": {"width": "${n}", "layers": [{"n": n}] * (n + 1)}, **later})


def gpt2(n):
    return GPT2Config(n_layer=n + 1, **({"id2label": {0: "cat"}, "label2id": {"cat": 0}, "own": 5} if n else {}))


MAKERS = {
    "attrs": (lambda n: Slotted(n, Phase(n)), "x/n"),
    "frozen attrs": (Frozen, "x/n"),
    "attrs with more": (Derived, "x/twice"),
    "pydantic": (outer, "x/inner/phase"),
    "pydantic 1": (lambda n: Old(n=n), "x/n"),
    "omegaconf": (unresolved, "x/n"),
    "omegaconf with a schema": (lambda n: OmegaConf.structured(Schema(n, Phase(n), [n] * n)), "x/phase"),
    "omegaconf list": (lambda n: OmegaConf.create([{"n": n}, *"a" * n]), "x/value/0/n"),
    "model config": (gpt2, "x/n_layer"),
    "nested model config": (lambda n: CLIPConfig(text_config={"own": n}), "x/text_config/own"),
    "generation config": (lambda n: GenerationConfig(max_new_tokens=n + 1), "x/max_new_tokens"),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_live_one_gets_all_that_was_stored(root, name):
    make = MAKERS[name][0]
    tk.save({"x": make(1), "held": Holder(make(1)), "list": [make(1), make(1)]}, root)
    live = make(0)
    state = {"x": live, "held": Holder(make(0)), "list": [make(0)]}

    assert lists(tk.restore(state, root)) == {}

    for restored in (state["x"], state["held"].value, *state["list"]):
        assert (type(restored), repr(restored)) == (type(live), repr(make(1)))
        assert name == "omegaconf" or restored == make(1)
    assert (state["x"] is live) == (name != "frozen attrs")


@pytest.mark.parametrize("name", MAKERS)
def test_the_commands_and_config_see_its_fields(tmp_path, name):
    make, path = MAKERS[name]
    old, new = tmp_path / "old", tmp_path / "new"
    tk.save({"x": make(0)}, old)
    tk.save({"x": make(1)}, new)

    assert version(old) == 2 and shown(old)[path] != shown(new)[path] and path in differing(old, new)
    loaded = tk.load(new)["x"]
    assert OmegaConf.is_config(loaded) if "omegaconf" in name else type(loaded) is dict
    assert type(exported(new)["x"]) is (list if "list" in name else dict)
    assert tk.restore({"x": tk.Config(make(1))}, new).changed == []
    with pytest.warns(tk.CheckpointWarning):
        assert any(map(path.startswith, tk.restore({"x": tk.Config(make(0))}, new).changed))


def test_pydantic_still_knows_which_fields_were_given(root):
    tk.save({"x": outer(1)}, root)
    tk.restore({"x": (live := outer(0))}, root)
    assert (live.model_dump(exclude_unset=True), live._seen) == (outer(1).model_dump(exclude_unset=True), [1])


def test_tensors_in_them_are_filled_in_place(root):
    tk.save({"x": Slotted(torch.ones(2), Phase.MAIN)}, root)
    tk.restore({"x": Slotted(live := torch.zeros(2), Phase.WARM)}, root)
    assert live.tolist() == [1, 1]


def test_another_class_of_record_is_inexact(root):
    tk.save({"x": Frozen(1)}, root)
    with pytest.warns(tk.CheckpointWarning, match="Frozen, restored as a Old"):
        assert tk.restore({"x": Old(n=0)}, root).inexact == ["x"]


def test_omegaconf_is_loaded_with_its_flags_and_with_what_its_interpolations_refer_to(root):
    config = unresolved(3)
    OmegaConf.set_struct(config, True)
    tk.save({"all": config, "part": config.model}, root)
    loaded = tk.load(root)
    assert OmegaConf.to_yaml(loaded["all"]) == OmegaConf.to_yaml(config)
    assert OmegaConf.is_struct(loaded["all"]) and OmegaConf.is_missing(loaded["all"], "out")
    assert (loaded["all"].text, loaded["part"].width) == (config.text, 3)
    assert OmegaConf.is_interpolation(loaded["part"], "width")


def test_a_locked_omegaconf_is_restored_in_place_and_stays_locked(root):
    tk.save({"x": OmegaConf.merge(unresolved(2), {"model": {"added": 1}})}, root)
    live = unresolved(0)
    model = live.model
    for lock in (OmegaConf.set_struct, OmegaConf.set_readonly):
        lock(live, True)
    tk.restore({"x": live}, root)
    assert (model.width, model.added, OmegaConf.is_readonly(model), OmegaConf.is_struct(model)) == (2, 1, True, True)


def test_a_value_that_the_schema_refuses_is_an_error_before_anything_changes(root):
    tk.save({"step": 5, "x": {"n": 7, "phase": 1, "sizes": ["many"]}}, root)
    state = {"step": 0, "x": OmegaConf.structured(Schema)}
    with pytest.raises(tk.MismatchError, match="many"):
        tk.restore(state, root)
    assert state == {"step": 0, "x": OmegaConf.structured(Schema)}


def test_a_program_without_omegaconf_gets_plain_data_and_does_not_import_it(root, monkeypatch):
    tk.save({"x": OmegaConf.create({"a": "${b}", "b": ["???"]})}, root)
    monkeypatch.delitem(sys.modules, "omegaconf")
    assert repr(tk.load(root)) == repr({"x": {"a": "${b}", "b": ["???"]}})
    assert "omegaconf" not in sys.modules
