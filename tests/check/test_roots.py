"""The user's roots and mirrors stay as they are, and the script does not see their checkpoints."""

import os
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.format import manifest
from tests.check.scripts import check, contents, write
from tests.minio import minio, s3_root  # noqa: F401

pytestmark = pytest.mark.usefixtures("forked")

OPEN, SAVE = '    with tk.Checkpointer("run"', "ckpt.maybe_save(step)"


def fill(root):
    """With checkpoints that fit no script here, and that a `keep` would delete."""
    with tk.Checkpointer(root, {"other": torch.ones(3)}) as ckpt:
        for step in (2, 7, 500):
            ckpt.save(step)


def assert_passes_and_spares(*folders):
    before = [contents(folder) for folder in folders]
    result = check("--steps", 5)
    assert (result["verdict"], result["stop"], result["steps"]) == ("exact", 7, 5), result
    assert [contents(folder) for folder in folders] == before


def test_a_root_and_its_mirror():
    fill("run"), fill("mirror")
    write(('every="10min", keep=2', 'every=2, keep=1, mirror=os.path.abspath("mirror")'))
    assert_passes_and_spares(".")


def test_a_root_that_is_the_current_folder():
    fill(".")
    write(('"run"', '"."'), ('"10min"', "2"))
    assert_passes_and_spares(".")


def test_a_bucket(s3_root):  # noqa: F811
    fill(f"{s3_root}/run"), fill(f"{s3_root}/mirror")
    write(('"run"', f'"{s3_root}/run"'), ('every="10min", keep=2', f'every=2, keep=1, mirror="{s3_root}/mirror"'))
    assert_passes_and_spares(".")
    for root in ("run", "mirror"):
        assert [(c.step, list(c.keys())) for c in tk.checkpoints(f"{s3_root}/{root}")] == [
            (step, ["other"]) for step in (2, 7, 500)
        ]


def test_what_the_script_itself_writes_and_deletes_in_its_root():
    fill("run")
    for name in ("config.json", "log.txt", "stale.txt", "best.pt", "scale.txt", "moved.txt"):
        Path("run", name).write_text("1")
    before = """\
    open("run/config.json", "w").write("new")
    assert open("run/config.json").read() == "new" and open("run/scale.txt").read() == "1"
    os.remove("run/stale.txt")
    os.replace("run/moved.txt", "run/config.json")
"""
    during = """\
open("run/log.txt", "a").write("more")
                assert open("run/log.txt").read().startswith("1more")
                os.makedirs("run/export", exist_ok=True)
                torch.save(model.state_dict(), "run/best.pt")
                save_file(model.state_dict(), "run/export/model.safetensors")
                assert os.listdir("run/export") == ["model.safetensors"]
                shutil.rmtree("run/checkpoint_2", ignore_errors=True)
                """
    imports = ("import tensorkeep", "from safetensors.torch import save_file\nimport tensorkeep")
    write((OPEN, before + OPEN), (SAVE, during + SAVE), imports)
    assert_passes_and_spares(".")


@pytest.mark.parametrize(
    "clearing",
    [
        'shutil.rmtree("runs")',
        'rmtree("runs/a/b")',
        'shutil.move("runs/a", "runs/old")',
        'os.remove("runs/a/b/checkpoint_7/MANIFEST")',
    ],
)
def test_a_script_that_clears_the_way_before_it_opens_its_root(clearing):
    fill("runs/a/b")
    imports = "import torch\n", "from shutil import rmtree\nimport torch\n"
    clearing = clearing.replace("MANIFEST", manifest.NAME)
    write((OPEN, f"    try: {clearing}\n    except OSError: pass\n{OPEN}"), ('"run"', '"runs/a/b"'), imports)
    before = contents("runs/a")
    assert check("--steps", 1)["stop"] == 7
    assert contents("runs/a") == before


def test_a_script_that_finds_and_prunes_checkpoints_by_itself_and_starts_from_another_runs():
    tk.save({"weight": torch.full((4,), 3.0)}, "pretrained")
    tk.save({"other": 1}, "out/step_900")
    script = """\
import glob, shutil, torch, tensorkeep as tk
state = {"weight": tk.load("pretrained")["weight"], "step": 0}
assert state["weight"][0] == 3
def saved():
    return sorted(glob.glob("out/step_*"), key=lambda path: int(path.rpartition("_")[2]))
if saved():
    state |= tk.load(saved()[-1])
for step in range(state["step"] + 1, 1000):
    state |= {"weight": state["weight"] * 1.01, "step": step}
    tk.save(state, f"out/step_{step}", step=step)
    for old in saved()[:-1]:
        shutil.rmtree(old)
"""
    write(script=script)
    assert_passes_and_spares(".")
    assert os.listdir("out") == ["step_900"]
