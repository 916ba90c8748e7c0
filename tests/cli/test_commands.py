"""`ls`, `show`, `verify`, `diff` and `prune`."""

import json
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep import cli
from tensorkeep.engine.read.native import NativeSource
from tests.engine.test_tensors import DTYPES, forms, sparse
from tests.format.test_values import PLAIN
from tests.roots import contents, file_of, fill, steps, weights
from tests.run.nodes import stalled_writer
from tests.training import flip, make_state, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta state|invariant)")


@pytest.fixture
def run(capsys, monkeypatch):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["tensorkeep", *map(str, words)])
        capsys.readouterr()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as caught:
            cli.main()
        out, err = capsys.readouterr()
        data = json.loads(out, parse_constant=pytest.fail) if "--json" in words and out else None
        return SimpleNamespace(code=caught.value.code, out=out, err=err, data=data)

    return command


@pytest.fixture
def history(root):
    losses = [{"step": step, "metrics": {"val:loss": loss}} for step, loss in [(20, 0.25), (30, float("nan")), (40, 1)]]
    return fill(root, [{"step": 10, "tag": "warm"}, *losses, 5])


def test_ls_lists_oldest_first(run, history):
    shown, listed = run("ls", history), run("ls", history, "--json")
    lines = shown.out.splitlines()[1:]
    assert [line.split()[0] for line in lines] == [f"checkpoint_{step}" for step in (10, 20, 30, 40, 5)]
    assert "warm" in lines[0] and "val:loss=0.25" in lines[1]
    assert (shown.code, listed.code) == (0, 0)
    assert [(c["step"], c["tag"], c["metrics"]) for c in listed.data[:3]] == [
        (10, "warm", {}),
        (20, None, {"val:loss": 0.25}),
        (30, None, {"val:loss": None}),
    ]
    assert [c["step"] for c in run("ls", listed.data[1]["path"], "--json").data] == [20]


def test_ls_names_a_damaged_manifest_and_lists_the_rest(run, history):
    flip(history / "checkpoint_20/manifest.json")
    result = run("ls", history, "--json")
    assert (result.code, len(result.data)) == (1, 4)
    assert "checkpoint_20/manifest.json" in result.err


def test_a_checkpoint_that_has_lost_its_manifest_is_named(run, history, tmp_path):
    (history / "checkpoint_20/manifest.json").unlink()
    listed, copied, verified = run("ls", history), run("copy", history, tmp_path / "copy"), run("verify", history)
    assert (listed.code, copied.code, verified.code) == (0, 0, 1)
    assert all("checkpoint_20 has its data" in text for text in (listed.err, copied.err, verified.out))


def test_ls_of_an_empty_folder_is_no_error(run, tmp_path):
    result = run("ls", tmp_path, "--json")
    assert (result.code, result.data) == (0, [])


@pytest.mark.parametrize(
    "words", [["ls", "{}"], ["--help"], ["prune", "{}", "--keep", "1"]], ids=lambda words: words[0]
)
def test_the_quick_commands_import_neither_torch_nor_numpy(words, history):
    command = [sys.executable, "-X", "importtime", "-m", "tensorkeep", *(word.format(history) for word in words)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tensorkeep.cli" in imported and not imported & {"torch", "numpy"}


@pytest.mark.parametrize("command", ["ls", "show", "verify", "diff", "prune"])
def test_a_path_that_leads_nowhere_is_misuse_and_is_not_created(command, run, root):
    result = run(command, root, *{"diff": [root], "prune": ["--keep", 1]}.get(command, []))
    assert (result.code, result.out, root.exists()) == (2, "", False)
    assert f"no checkpoint at {root}" in result.err


@pytest.mark.parametrize("words", ["ls {}", "verify {}", "prune {} --keep 1", "copy {} {}.copy"])
def test_another_tools_file_is_misuse_that_names_the_way_out(words, run, tmp_path):
    torch.save({"w": torch.ones(2)}, file := tmp_path / "model.pt")
    refused = run(*(word.format(file) for word in words.split()))
    assert refused.code == 2 and "`tensorkeep import`" in refused.err


def test_show_gives_shapes_dtypes_and_sizes_without_reading_tensors(run, root):
    tk.save(train(make_state()) | {"epoch": 3}, root, step=7)
    file_of(root, "*.safetensors").unlink()
    shown = run("show", root)
    assert shown.code == 0 and "step 7" in shown.out
    assert any(
        line.split()[-6:] == ["0.weight", "512", "B", "float32", "[16,", "8]"] for line in shown.out.splitlines()
    )
    assert run("show", root, "--json", "--only", "model/0.w*", "--only", "epoch").data["leaves"] == [
        {"path": "model/0.weight", "dtype": "float32", "shape": [16, 8], "size": 512},
        {"path": "epoch", "value": "3"},
    ]
    assert run("show", root, "--only", "modle").code == 2


def everything():
    return {
        "plain": PLAIN,
        "sparse": sparse(),
        "dense": {dtype: forms(dtype) for dtype in DTYPES},
        "g": torch.Generator(),
    }


def test_show_and_diff_take_every_kind_of_value(run, tmp_path):
    first, second = (tk.save(everything(), tmp_path / name).path for name in "ab")
    assert [run("show", first).code, run("diff", first, first).code, run("diff", first, second).code] == [0, 0, 1]
    assert [leaf["path"] for leaf in run("show", first, "--json").data["leaves"]] == tk.open(first).keys()
    changed = {change["path"] for change in run("diff", first, second, "--json").data["changes"]}
    assert {f"dense/{dtype}/plain" for dtype in DTYPES} | {"sparse/csr"} <= changed
    assert not [path for path in changed if path.startswith("plain")]


def test_verify_names_the_file_and_the_tensor(run, history):
    assert run("verify", history).code == 0
    flip(file := file_of(history / "checkpoint_20", "*.safetensors"))
    flip(file_of(history / "checkpoint_30", "*.index"))
    flip(history / "checkpoint_40/manifest.json")
    shown, listed = run("verify", history), run("verify", history, "--json")
    assert (shown.code, listed.code) == (1, 1)
    assert f"{file} is damaged: w has the wrong checksum" in shown.out
    verdicts = {int(found["path"].rpartition("_")[2]): found["ok"] for found in listed.data}
    assert verdicts == {10: True, 20: False, 30: False, 40: False, 5: True}
    assert [run("verify", history / f"checkpoint_{step}").code for step in (10, 20, 30, 40)] == [0, 1, 1, 1]


def test_diff_says_what_changed_and_by_how_much(run, tmp_path):
    old = {"w": torch.tensor([3.0, 4, 0, 0]), "same": torch.tensor(np.nan), "grown": torch.ones(2), "n": 1, "gone": 0}
    new = old | {"w": torch.tensor([3.0, 4, 0, -1]), "grown": torch.ones(3), "n": 1.0, "new": np.ones(2)}
    del new["gone"]
    first, second = tk.save(old, tmp_path / "old").path, tk.save(new, tmp_path / "new").path
    result = run("diff", first, second, "--json")
    changes = {change["path"]: change for change in result.data["changes"]}
    assert (result.code, result.data["same"]) == (1, 1)
    kinds = {"w": "changed", "grown": "changed", "n": "changed", "gone": "removed", "new": "added"}
    assert {path: change["change"] for path, change in changes.items()} == kinds
    assert [changes["w"][key] for key in ("fraction", "max_abs", "relative")] == [0.25, 1, pytest.approx(0.2)]
    assert "float32 [2] -> float32 [3]" in run("diff", first, second).out
    assert run("diff", first, second, "--only", "same").code == 0


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--keep", 1], [10, 5]),
        (["--keep", 2, "--best", "val:loss:min"], [10, 20, 40, 5]),
        (["--best", "val:loss:MAX:1"], [10, 40, 5]),
        (["--multiple-of", 15], [10, 30, 5]),
    ],
)
def test_prune_deletes_just_what_its_dry_run_names(options, kept, run, history):
    before = contents(history)
    planned = run("prune", history, *options, "--dry-run", "--json")
    assert contents(history) == before
    done = run("prune", history, *options, "--json")
    assert (done.code, done.data, steps(history)) == (0, planned.data, kept)
    assert {c["step"] for c in done.data} == {10, 20, 30, 40, 5} - set(kept)


@pytest.mark.parametrize(
    "options",
    ["", "--keep 0", "--keep x", "--best val:loss", "--best val:loss:min:0", "--best loss:min", "--multiple-of 0"],
)
def test_prune_deletes_nothing_on_misuse(options, run, history):
    result = run("prune", history, *options.split())
    assert (result.code, len(steps(history))) == (2, 5) and result.err


def test_prune_leaves_a_root_to_its_writer(run, history):
    with tk.Checkpointer(history, weights(), start_over=True) as ckpt:
        ckpt.save(6).result()
        result = run("prune", history, "--keep", 1)
        assert run("prune", history, "--keep", 1, "--dry-run").code == 0
    assert (result.code, len(steps(history))) == (1, 6) and "another writer" in result.err


def test_control_characters_in_names_are_shown_and_not_obeyed(run, tmp_path):
    name = "[red]\x1b[2J\x9b\x07\r\u202e"
    root, state = tmp_path / f"{name}\udcff", {name: torch.zeros(1), "text": name}
    with tk.Checkpointer(root, state) as ckpt:
        old = ckpt.save(1).result().path
        state[name] += 1
        new = ckpt.save(2, tag=name, metrics={name: 1}).result().path
    assert run("ls", root, "--json").data[1]["tag"] == name
    commands = [["ls", root], ["show", root], ["diff", old, new], ["prune", root, "--keep", 1, "--dry-run"]]
    results = [run(*words, *form) for words in commands for form in ([], ["--json"])]
    flip(file_of(root / "checkpoint_1", "*.safetensors"))
    results += [run("verify", root), run("verify", root, "--json"), run("diff", old, new), run("ls", root / "x")]
    assert [result.code for result in results] == [0, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 2]
    for result in results:
        text = result.out + result.err
        assert "[red]" in text and text.replace("\n", "").isprintable()


def test_prune_keeps_the_checkpoint_that_a_newer_name_only_links_to(run, root):
    (fill(root, [10, 20]) / "checkpoint_999").symlink_to("checkpoint_20")
    assert run("prune", root, "--keep", 1).code == 0
    assert steps(root) == [20] and tk.load(root)["w"][0] == 20


@pytest.mark.parametrize("flags", [["--dry-run"], []])
def test_prune_says_that_a_folder_without_its_manifest_stays(flags, run, root):
    (fill(root, [10, 20]) / "checkpoint_10/manifest.json").unlink()
    before, done = contents(root), run("prune", root, "--keep", 1, *flags)
    assert "checkpoint_10 has its data but no manifest.json. It stays." in done.err and "0 of 1" in done.out
    assert contents(root) == before


def test_prune_names_what_a_killed_save_has_left_and_then_deletes_it(run, root):
    with stalled_writer(fill(root, [1]), 2):
        pass
    for flags, verb, left in [(["--dry-run"], "Would delete", True), ([], "Deleted", False)]:
        said = run("prune", root, "--keep", 1, *flags).out
        assert f"{verb} what a killed save or deletion has left in {root / 'checkpoint_2'}" in said
        assert (root / "checkpoint_2").exists() == left


def test_verify_says_so_when_its_checkpoint_is_pruned_meanwhile(run, root, monkeypatch):
    verify = NativeSource.verify
    monkeypatch.setattr(NativeSource, "verify", lambda *both: (fill(root, [2], keep=1), verify(*both))[1])
    done = run("verify", fill(root, [1]) / "checkpoint_1")
    assert (done.code, done.out) == (1, "") and "checkpoint_1 is not verified, since it was pruned" in done.err
