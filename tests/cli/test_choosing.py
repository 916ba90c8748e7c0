"""`which`, folders of any name, and what a listing tells of a checkpoint."""

import json
import shutil
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tensorkeep as tk
from tensorkeep.integrations import dcp
from tests.roots import contents, file_of, fill, steps, weights
from tests.run.mirrors import largest, lora
from tests.training import flip

SAVES = [
    {"step": 10, "tag": "warm", "metrics": {"val:loss": 0.5}},
    {"step": 20, "metrics": {"val:loss": 0.25}},
    {"step": 30, "tag": "40", "metrics": {"val:loss": 0.75}},
    40,
]
CHOICES = [
    (20, "20", 20),
    ("warm", "warm", 10),
    ("40", "tag:40", 30),
    (tk.Best("val:loss", "min"), "val:loss:min", 20),
    (tk.Best("val:loss", "max"), "val:loss:MAX", 30),
]


@pytest.fixture(params=["disk", "peer", pytest.param("bucket", marks=pytest.mark.server)])
def place(request, root, serve):
    """Where to save, and where to read that."""
    if request.param == "bucket":
        return (request.getfixturevalue("s3_root"),) * 2
    return str(root), serve(root).url if request.param == "peer" else str(root)


def test_every_reader_takes_the_checkpoint_that_which_names(run, place, tmp_path):
    fill(place[0], SAVES)
    source = place[1]
    for number, (which, text, step) in enumerate(CHOICES):
        assert tk.load(source, which=which)["w"].tolist() == [step] * 8
        assert tk.open(source, which=which)["w"].tolist() == [step] * 8
        exported = tk.export(source, tmp_path / f"{number}.pt", to="torch", which=which)
        assert torch.load(exported)["w"].tolist() == [step] * 8

        file, copy = tmp_path / f"{number}.safetensors", tmp_path / f"copy-{number}"
        assert run("export", source, file, "--to", "safetensors", "--which", text).code == 0
        assert load_file(file)["w"].tolist() == [step] * 8
        assert run("copy", source, copy, "--which", text).code == 0 and steps(copy) == [step]
        verified = run("verify", source, "--which", text, "--json").data
        assert verified == [{"path": f"{source}/checkpoint_{step}", "ok": True, "problems": []}]


def test_diff_takes_one_which_for_both_or_one_for_each(run, root, tmp_path):
    fill(root, SAVES), fill(other := tmp_path / "other", [20, 50])
    both = run("diff", root, other, "--which", 20, "--json")
    assert (both.code, both.data["new"]) == (0, f"{other}/checkpoint_20")
    each = run("diff", root, root, "--which", "warm", "--which", 40, "--json").data
    assert (each["old"], each["new"]) == (f"{root}/checkpoint_10", f"{root}/checkpoint_40")
    assert "twice" in run("diff", root, root, "--which", 20).err
    assert run("diff", root, root, *["--which", 20] * 3).code == 2


def test_which_picks_among_another_tools_numbered_files(run, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    for step in (1, 2):
        torch.save({"w": torch.full((2,), step), "step": step}, theirs / f"step_{step}.pt")
    assert run("import", theirs, tmp_path / "ours", "--which", 1).code == 0
    assert tk.load(tmp_path / "ours")["w"].tolist() == tk.load(theirs, which=1)["w"].tolist() == [1, 1]
    opened = tk.open(theirs, which=1)
    assert (opened["w"].tolist(), opened.size, opened.created) == ([1, 1], None, None)


def test_a_checkpoint_that_was_asked_for_is_never_swapped_for_another(run, root, tmp_path):
    fill(root, SAVES)
    flip(file_of(root, "checkpoint_20/*.safetensors"))
    with pytest.raises(tk.CorruptError, match="checkpoint_20"):
        tk.load(root, which=tk.Best("val:loss", "min"))
    with pytest.raises(tk.NotFoundError, match="It has steps 40, 30"):
        tk.open(root, which=25)
    with pytest.raises(tk.NotFoundError, match="no checkpoint with step 10"):
        tk.load(root / "checkpoint_40", which=10)
    assert (run("verify", root, "--which", 20).code, run("verify", root, "--which", 10).code) == (1, 0)
    refused = run("export", root, tmp_path / "out.pt", "--to", "torch", "--which", "best")
    assert refused.code == 2 and "METRIC:min" in refused.err and not (tmp_path / "out.pt").exists()
    assert run("copy", root, tmp_path / "copy", "--which", 10, "--newest").code == 2


def test_size_and_created_are_those_of_the_files_and_of_ls(run, root):
    before = datetime.now(UTC)
    saved = tk.save(weights(), root)
    (listed,) = run("ls", root, "--json").data
    assert saved.size == tk.open(root).size == listed["size"] == sum(f.stat().st_size for f in root.glob("*-0*"))
    assert before <= saved.created == tk.open(root).created <= datetime.now(UTC)
    assert saved.created.isoformat(timespec="seconds") == listed["created"]


@pytest.mark.parametrize("reuse", [True, False])
def test_ls_tells_shared_bytes_from_written_ones(run, root, reuse):
    list(lora(root, 2, reuse=reuse))
    base = largest(root / "checkpoint_2").stat()
    assert base.st_nlink == 1 + reuse
    first, second = run("ls", root, "--json").data
    assert (first["written"], first["shared"]) == (first["size"], 0)
    assert (second["written"], second["shared"]) == (second["size"] - base.st_size * reuse, base.st_size * reuse)
    assert run("ls", root).out.splitlines()[2].split()[8:10] == (["2.1", "MB"] if reuse else ["0", "B"])


def test_ls_does_not_guess_what_an_older_checkpoint_shares(run):
    sample = next((Path(__file__).parents[1] / "released/version-1").rglob("manifest.json")).parent
    (listed,) = run("ls", sample, "--json").data
    assert (listed["written"], listed["shared"]) == (None, None)


def test_checkpoints_of_any_name_are_listed_in_the_order_of_their_times(run, place):
    names = ["epoch=9-step=900.ckpt", "checkpoint-500", "best model"]
    for step, name in enumerate(names):
        tk.save(weights(step), f"{place[0]}/{name}", step=step, metrics={"loss": abs(step - 1)})
    paths = [f"{place[1]}/{name}" for name in names]
    assert [(c.path, c["w"][0].item()) for c in tk.checkpoints(place[1])] == list(zip(paths, range(3), strict=True))
    assert [line["path"] for line in run("ls", place[1], "--json").data] == paths
    assert [(line["path"], line["ok"]) for line in run("verify", place[1], "--json").data] == [(p, True) for p in paths]
    assert tk.load(place[1], which=tk.Best("loss", "min"))["w"].tolist() == [1] * 8
    assert tk.open(place[1], which=2).path == paths[2]


def test_dcps_folders_are_picked_by_the_number_in_their_names(run, root):
    for step in (100, 20):
        dcp.save({"w": torch.full((2,), step)}, checkpoint_id=root / f"step-{step}")
    assert [Path(line["path"]).name for line in run("ls", root, "--json").data] == ["step-100", "step-20"]
    assert tk.load(root, which=100)["w"].tolist() == [100, 100]
    dcp.save({"w": torch.zeros(2)}, checkpoint_id=root / "ema-100")
    with pytest.raises(tk.MismatchError, match="step-100, ema-100"):
        tk.load(root, which=100)


def test_damage_under_any_name_is_found_and_other_folders_are_left_out(run, root):
    for name in ("good", "bytes", "manifest", "orphan"):
        tk.save(weights(), root / name)
    flip(file_of(root, "bytes/*.safetensors")), flip(root / "manifest/manifest.json")
    (root / "orphan/manifest.json").unlink()
    (root / "last.ckpt").symlink_to("good")
    (root / "empty").mkdir(), (root / "site").mkdir()
    (root / "site/manifest.json").write_text(json.dumps({"name": "mine"}))
    verified = run("verify", root, "--json")
    found = {Path(line["path"]).name: line["ok"] for line in verified.data}
    assert (verified.code, found) == (1, {"good": True, "bytes": False, "manifest": False, "orphan": False})


def test_other_names_are_hidden_beside_numbered_ones(run, root, serve):
    fill(root, [1]), tk.save(weights(), root / "final")
    url = serve(root).url
    assert steps(root) == steps(url) == [line["step"] for line in run("ls", root, "--json").data] == [1]
    with pytest.raises(tk.NotFoundError):
        tk.load(f"{url}/final")


def test_nothing_deletes_or_resumes_from_checkpoints_of_any_name(run, root, tmp_path):
    fill(tmp_path / "earlier", [1, 2])
    for step in (1, 2):
        shutil.copytree(tmp_path / f"earlier/checkpoint_{step}", root / f"step-{step}")
    before = contents(root)
    assert run("prune", root, "--keep", 1).code == 0
    with pytest.warns(tk.CheckpointWarning, match="only if renamed"):
        fill(root, [3, 4], keep=1)
    assert before.items() <= contents(root).items() and steps(root) == [4]


def test_version_is_the_installed_one(run):
    shown = run("--version")
    assert (shown.code, shown.out) == (0, f"tensorkeep {version('tensorkeep')}\n")
