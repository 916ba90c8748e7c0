"""Advice in a message is a promise. Each test provokes a message, does as it says, and checks the values."""

import enum
import json
import re
import warnings
import zipfile
from collections import defaultdict
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep import wire
from tensorkeep.cli import app
from tests.roots import fill, held_up, resumed, steps, weights
from tests.state.nets import moments, net, saved, step, with_adam
from tests.state.subclasses import Opaque, inside, scaled
from tests.training import assert_same, flip, frozen, make_state, train

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


@contextmanager
def told(advice):
    """The block ends in an error or a warning that has these words."""
    with pytest.raises((tk.CheckpointError, tk.CheckpointWarning, ValueError, TypeError), match=re.escape(advice)) as e:
        yield e


def loaded(path, **options):
    """Another tool's bare weights load as a model."""
    found = tk.load(path, **options)
    return found.get("model", found)["w"].tolist()[0]


def command(*words):
    done = CliRunner().invoke(app, list(map(str, words)))
    return done.exit_code, done.output + str(done.exception or "")


class Counted:
    def __init__(self, n):
        self.n = n


class Stateful(Counted):
    def state_dict(self):
        return {"n": self.n}

    def load_state_dict(self, state):
        self.n = state["n"]


class Shape(enum.Enum):
    LINE = (1, [2])


def run_once(module):
    module(torch.ones(1, 3))
    return module


def nested():
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])


# The advice, a value that is refused, and what the advice makes of it.
VALUES = {
    "convert it to plain values": (lambda: Counted(3), vars),
    "give it state_dict() and load_state_dict()": (lambda: Counted(3), lambda value: Stateful(value.n)),
    "Use their names": (lambda: {Shape.LINE: 1}, lambda value: {key.name: n for key, n in value.items()}),
    "Use a built-in type as the factory": (lambda: defaultdict(lambda: 0, a=1), lambda value: defaultdict(int, value)),
    "or a plain dict": (lambda: defaultdict(lambda: 0, a=1), dict),
    "Store the list from unbind()": (nested, lambda value: list(value.unbind())),
    "Convert it to a plain tensor": (lambda: Opaque(torch.arange(3)), lambda value: value.codes.float()),
    "Run the lazy module once": (lambda: nn.LazyLinear(2), run_once),
}


@pytest.mark.parametrize("advice", VALUES)
def test_a_refused_value_is_stored_in_the_advised_form(root, advice):
    make, follow = VALUES[advice]
    with told(advice):
        tk.save({"x": make()}, root)
    tk.save(state := {"x": follow(make())}, root)
    assert_same(tk.load(root), frozen(state))


def test_a_subclass_that_can_be_taken_apart_is_stored(root):
    with told("give its class __tensor_flatten__ and __tensor_unflatten__"):
        tk.save({"x": Opaque(scaled(1).codes)}, root)
    tk.restore(state := {"x": scaled(0)}, tk.save({"x": scaled(1)}, root))
    assert_same(inside(state["x"]), inside(scaled(1)))


def test_a_module_that_loads_what_it_hands_out_gets_it_back(root):
    def counting(seen):
        (module := nn.Linear(2, 2)).seen = seen
        module.register_state_dict_post_hook(lambda _, values, *__: values.update(seen=torch.tensor(module.seen)))
        return module

    tk.save({"model": counting(7)}, root)
    with told("make it load the value"):
        tk.restore({"model": (new := counting(0))}, root)
    new.register_load_state_dict_pre_hook(lambda _, values, *__: setattr(new, "seen", values.pop("seen").item()))
    tk.restore({"model": new}, root)
    assert new.seen == 7


def test_large_data_fits_in_an_array(root, monkeypatch):
    monkeypatch.setattr("tensorkeep.state.capture._LIMIT", 1 << 13)
    with told("Put large data in tensors or NumPy arrays"):
        tk.save({"x": (data := [0.5] * 5000)}, root)
    tk.save({"x": np.array(data)}, root)
    assert tk.load(root)["x"].tolist() == data


def test_a_wrapped_loader_goes_on(root):
    with told("Wrap it in tk.resumable(...)"):
        tk.save({"data": DataLoader(range(3))}, root)
    next(iter(old := tk.resumable(DataLoader(range(3)))))
    tk.save({"data": old}, root)
    tk.restore({"data": (new := tk.resumable(DataLoader(range(3))))}, root)
    assert list(map(int, new)) == [1, 2]


@pytest.mark.parametrize(("value", "advice"), [("good", "Put other values in the state"), (10**400, "Put it in the")])
def test_what_is_no_metric_is_kept_in_the_state(root, value, advice):
    with told(advice):
        tk.save(weights(), root, metrics={"m": value})
    assert tk.save(weights() | {"m": value}, root)["m"] == value


def test_an_array_becomes_a_tensor_for_the_wire():
    with told("Use torch.as_tensor()"):
        wire.serialize_torch_tensor(np.arange(3))
    message = wire.serialize_torch_tensor(torch.as_tensor(np.arange(3)))
    assert wire.deserialize_torch_tensor(message).tolist() == [0, 1, 2]


def test_a_tensor_that_a_codec_refuses_is_stored_without(root):
    state = {"w": torch.tensor([1e30, 1.0])}
    with told("Use another codec for it, or none"):
        tk.save(state, root, codecs={"w": "float16"})
    tk.save(state, root)
    assert_same(tk.load(root), state)


def test_each_codec_on_offer_works(root):
    state = {"w": torch.linspace(-1, 1, 64)}
    with told("Choose from: ") as caught:
        tk.save(state, root, codecs={"w": "zip"})
    for codec in re.search(r"Choose from: (.*)\.", str(caught.value))[1].split(", "):
        assert torch.allclose(tk.save(state, root, codecs={"w": codec})["w"], state["w"], atol=0.1)


@pytest.mark.parametrize(("keep", "kept"), [(None, [1, 2]), (1, [2])])
def test_the_values_for_an_empty_keep(root, keep, kept):
    with told("Pass None to keep every checkpoint, or 1 for the newest alone"):
        fill(root, [1, 2], keep=[])
    assert steps(fill(root, [1, 2], keep=keep)) == kept


def test_each_example_of_every_is_understood(root):
    with told('Pass a number of steps (500), a duration ("90s"') as caught:
        tk.Checkpointer(root, weights(), every="often")
    examples = re.findall(r'"([^"]+)"', str(caught.value))
    assert len(examples) == 4
    for every in (*examples, 500):
        with tk.Checkpointer(root / str(every), weights(500), every=every) as ckpt:
            assert bool(ckpt.maybe_save(500)) == (every in (500, "auto"))
    assert resumed(root / "500") == resumed(root / "auto") == 500


def test_maybe_save_saves_with_every(root):
    with told("Pass that to the Checkpointer"), tk.Checkpointer(root, weights(1)) as ckpt:
        ckpt.maybe_save(1)
    with tk.Checkpointer(root, weights(1), every=1) as ckpt:
        ckpt.maybe_save(1)
    assert resumed(root) == 1


def test_an_entry_is_replaced_by_assignment(root):
    with tk.Checkpointer(root, state := weights(1)) as ckpt:
        with told("assign to the dict"):
            ckpt.register(**weights(2))
        state["w"] = weights(2)["w"]
        ckpt.save(2)
    assert resumed(root) == 2


def test_a_save_after_the_step_resumes_exactly(root):
    with tk.Checkpointer(root, old := step(with_adam(net("a")))) as ckpt:
        step(old)["optim"].zero_grad()
        old["model"](torch.ones(4)).sum().backward()
        with told("Save after step()"):
            ckpt.save(2)
        old["optim"].step()
        ckpt.save(3)
    tk.restore(new := with_adam(net("a")), root)
    assert_same(frozen(step(new)), frozen(step(old)))


def test_without_overlap_a_moment_may_change_after_the_save(root):
    def save_and_change(**options):
        with tk.Checkpointer(root, state, **options) as ckpt, held_up():
            ckpt.save(1)
            state["optim"].state[state["model"][3].weight]["exp_avg"].add_(1)

    state = train(make_state(width=128))
    with told('Pass overlap="none"'):
        save_and_change()
    wanted = frozen(state)
    save_and_change(overlap="none")
    tk.restore(state, root)
    assert_same(frozen(state), wanted)


def test_a_closed_checkpointer_is_made_anew(root):
    (ckpt := tk.Checkpointer(root, weights(1))).close()
    with told("Make a new one"):
        ckpt.save(1)
    assert resumed(fill(root, [1])) == 1


@pytest.mark.parametrize("start_over", [False, True])
def test_an_earlier_run_is_gone_on_from_or_started_over(root, start_over):
    with told("Call restore() first to go on from them, or pass start_over=True"):
        tk.Checkpointer(fill(root, [5]), weights()).save(1)
    with tk.Checkpointer(root, state := weights(1), start_over=start_over) as ckpt:
        ckpt.save(1 if start_over else ckpt.restore().step)
    assert resumed(root) == state["w"][0] == (1 if start_over else 5)


def test_a_root_is_free_once_its_writer_is_closed(root):
    with tk.Checkpointer(root, weights(1)) as first:
        first.save(1).result()
        with told("close its Checkpointer"):
            fill(root, [2])
    assert resumed(fill(root, [2])) == 2


def a_file(path):
    path.write_text("mine")


def a_full_folder(path):
    path.mkdir()
    a_file(path / "notes")


def a_run(path):
    with tk.Checkpointer(path, weights(1), start_over=True) as ckpt:
        ckpt.save(1)


# The advice, what is in the way, and the call that it stops.
PLACES = {
    "Pass another path": (a_file, lambda path: tk.save(weights(1), path)),
    "Save to a new folder": (a_full_folder, lambda path: tk.save(weights(1), path)),
    "not a root. Pass another folder": (lambda path: tk.save(weights(), path), a_run),
    "Give another name": (a_full_folder, lambda path: tk.export(fill(path.parent / "from", [1]), path, to="torch")),
}


@pytest.mark.parametrize("advice", PLACES)
def test_another_place_takes_what_one_has_refused(tmp_path, advice):
    occupy, write = PLACES[advice]
    occupy(tmp_path / "taken")
    with told(advice):
        write(tmp_path / "taken")
    write(tmp_path / "other")
    assert loaded(tmp_path / "other") == 1


def test_another_folder_serves_as_the_mirror(root, tmp_path):
    with told("Pass another folder or URL"):
        fill(root, [1], mirror=root)
    fill(root, [1], mirror=tmp_path / "mirror")
    assert resumed(tmp_path / "mirror") == 1


def test_a_dot_is_the_current_folder(tmp_path):
    with chdir(tmp_path):
        with told('Pass "." for the current folder'):
            fill("", [1])
        fill(".", [1])
    assert resumed(tmp_path) == 1


def test_arguments_in_the_right_order_work(root):
    with told("Mind the order: tk.save(state, path)"):
        tk.save(root, weights(1))
    assert loaded(tk.save(weights(1), root)) == 1


def test_a_step_is_an_int(root):
    with told("pass a number for a step"):
        resumed(fill(root, [1, 2]), "1")
    assert (resumed(root, 1), resumed(root)) == (1, 2)


def test_a_folder_or_a_root_has_a_checkpoint(root):
    with told("Pass a checkpoint's folder or a root"):
        tk.load(fill(root, [1, 2]) / "checkpoint_3")
    assert (loaded(root / "checkpoint_1"), loaded(root)) == (1, 2)


def test_none_selects_everything(root):
    with told("Pass None for everything"):
        loaded(fill(root, [1]), only=[])
    assert loaded(root, only=None) == 1


@pytest.mark.parametrize(("rng", "skip"), [(False, None), (True, "rng")])
def test_a_run_does_without_generators_that_are_not_stored(root, rng, skip):
    with told('pass rng=False to do without them\nPass skip="rng"'):
        resumed(fill(root, [1], rng=False))
    assert tk.Checkpointer(root, state := weights(), rng=rng).restore(skip=skip).step == state["w"][0] == 1


def test_another_checkpoint_mends_a_state_that_damage_has_left_undefined(root):
    flip(next((fill(root, [1, 2]) / "checkpoint_2").glob("*.safetensors")))
    with told("restore another checkpoint"):
        tk.restore(state := weights(), root, which=2)
    tk.restore(state, root, which=1)
    assert_same(state, weights(1))


def test_another_name_settles_a_rename_onto_a_value(root):
    tk.save({"a": 1, "b": 2}, root)
    with told("Give one of them another name"):
        tk.restore({"b": 0}, root, rename={"a": "b"})
    tk.restore(state := {"b": 0, "c": 0}, root, rename={"a": "b", "b": "c"})
    assert state == {"b": 1, "c": 2}


def advised(option, caught):
    return {option: json.loads(re.search(f"Pass {option}=(.*) (to leave|if these)", str(caught.value))[1])}


@pytest.mark.parametrize("way", ["skip", "strict"])
@pytest.mark.parametrize("layers", ["ab", "abcd", "abd"])
def test_the_ways_past_other_layers_keep_the_moments_of_the_rest(root, layers, way):
    old, new = saved(step(with_adam(net(*"abc"))), root), with_adam(net(*layers))
    with told("With strict=False, what fits is restored") as caught:
        tk.restore(new, root)
    tk.restore(new, root, **advised("skip", caught) if way == "skip" else {"strict": False})
    assert_same(moments(new), {name: own for name, own in moments(old).items() if name[0] in layers})
    assert_same(new["model"].b.state_dict(), old["model"].b.state_dict())


def blocks(count, has_bias):
    return with_adam(net(**{f"l{at}": net("a", b=nn.LayerNorm(4, bias=has_bias(at))) for at in range(count)}))


@pytest.mark.parametrize(("count", "kept", "errors"), [(50, [], 1), (12, [3], 1), (50, [3], 2)])
def test_the_skips_for_many_scattered_problems_leave_out_nothing_else(root, count, kept, errors):
    old, new, skip = saved(step(blocks(count, lambda at: True)), root), blocks(count, kept.__contains__), []
    for left in reversed(range(errors)):
        with told("Pass skip=") as caught:
            tk.restore(new, root, skip=skip)
        assert ("The next error gives the rest" in str(caught.value)) == bool(left)
        more = advised("skip", caught)["skip"]
        skip += more if isinstance(more, list) else [more]
    tk.restore(new, root, skip=skip)
    wanted = new["model"].state_dict()
    assert_same(moments(new), {n: own for n, own in moments(old).items() if n in wanted})


def test_the_advised_rename_brings_the_moments_along(root):
    old, new = saved(step(with_adam(net("a", "b"))), root), with_adam(net("a", "c"))
    with told("Pass rename=") as caught:
        tk.restore(new, root)
    tk.restore(new, root, **advised("rename", caught))
    assert_same(frozen(step(new))["optim"], frozen(step(old))["optim"])


def test_weights_in_eight_bits_are_multiplied_by_their_scales(root, tmp_path):
    stored = {"weight": torch.full((4, 4), 448.0).to(torch.float8_e4m3fn), "weight_scale_inv": torch.tensor([[1e-4]])}
    tk.save({"model": stored}, root)
    state = {"model": nn.Linear(4, 4, bias=False)}
    for options in ({}, {"strict": False}, {"skip": "*scale_inv"}):
        with told("multiply the two and save the result"):
            tk.restore(state, root, **options)
    weight, scale = tk.load(root)["model"].values()
    tk.restore(state, tk.save({"model": {"weight": weight.float() * scale}}, tmp_path / "plain"))
    assert state["model"].weight.flatten().tolist() == pytest.approx([0.0448] * 16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_state_dict_of_a_torchscript_program_loads(tmp_path):
    torch.jit.save(torch.jit.trace(layer := nn.Linear(2, 2), torch.ones(2)), tmp_path / "program.pt")
    with told("Save its state_dict() with torch.save"):
        tk.load(tmp_path / "program.pt")
    torch.save(torch.jit.load(tmp_path / "program.pt").state_dict(), tmp_path / "weights.pt")
    assert_same(dict(tk.load(tmp_path / "weights.pt")["model"]), dict(layer.state_dict()))


def test_an_unpacked_archive_loads(tmp_path):
    torch.save(weights(1), tmp_path / "inner.pt")
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        archive.write(tmp_path / "inner.pt", "weights.pt")
    with told("Unpack it first"):
        tk.load(tmp_path / "packed.zip")
    with zipfile.ZipFile(tmp_path / "packed.zip") as archive:
        assert loaded(archive.extract("weights.pt", tmp_path)) == 1


def test_one_of_another_tools_files_is_named(tmp_path):
    for value, name in enumerate(["epoch-1.pt", "checkpoint-2.pt"]):
        torch.save(weights(value), tmp_path / name)
    with told("Pass the path of one of them"):
        tk.load(tmp_path)
    with told("Leave out `which`"):
        tk.restore(state := {"model": weights()}, tmp_path / "checkpoint-2.pt", which="best")
    tk.restore(state, tmp_path / "checkpoint-2.pt")
    assert_same(state["model"], weights(1))


@pytest.mark.parametrize("value", [3, torch.ones(2, dtype=torch.complex128)], ids=["no tensor", "another dtype"])
def test_torch_takes_what_safetensors_cannot(root, tmp_path, value):
    with told("Export to torch"):
        tk.export(tk.save({"x": value}, root), tmp_path / "out.safetensors", to="safetensors")
    assert_same(torch.load(tk.export(root, tmp_path / "out.pt", to="torch")), {"x": value})


@pytest.mark.parametrize(
    ("to", "name", "advice"), [("dcp", "a.b", "Skip one"), ("safetensors", "__metadata__", "Leave it out")]
)
def test_an_export_works_without_a_name_that_is_taken(root, tmp_path, to, name, advice):
    tk.save({"a": {"b": torch.ones(2)}, name: torch.zeros(2)}, root)
    with told(advice):
        tk.export(root, tmp_path / "out", to=to)
    found = tk.open(tk.export(root, tmp_path / "out", to=to, skip=name))
    assert [found[path].tolist() for path in found.keys()] == [[1, 1]]  # noqa: SIM118


def test_force_replaces_an_export(root, tmp_path):
    file = tk.export(fill(root, [1]), tmp_path / "out.safetensors", to="safetensors")
    with told("Pass --force (force=True)"):
        tk.export(fill(root, [2]), file, to="safetensors")
    assert load_file(tk.export(root, file, to="safetensors", force=True))["w"][0] == 2


def test_an_export_goes_inside_the_current_folder(root, tmp_path):
    fill(root, [1])
    (tmp_path / "here").mkdir()
    with chdir(tmp_path / "here"):
        with told("Name a folder inside it"):
            tk.export(root, ".", to="dcp")
        assert loaded(tk.export(root, Path("inside"), to="dcp")) == 1


@pytest.mark.parametrize("name", ["copy", "import"])
def test_force_replaces_a_commands_checkpoint(root, tmp_path, name):
    (tk.save if name == "copy" else torch.save)(weights(2), source := tmp_path / "source")
    tk.save(weights(1), root)
    status, printed = command(name, source, root)
    assert status and "Pass --force to replace it" in printed and loaded(root) == 1
    assert command(name, source, root, "--force")[0] == 0 and loaded(root) == 2


def test_copy_takes_what_import_refuses(root, tmp_path):
    tk.save(weights(1), root)
    assert "`tensorkeep copy` copies it" in command("import", root, tmp_path / "other")[1]
    assert command("copy", root, tmp_path / "other")[0] == 0 and loaded(tmp_path / "other") == 1
