"""Which checkpoint a path means."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tensorkeep as tk
from tests.foreign import nets
from tests.minio import minio  # noqa: F401
from tests.training import assert_same, frozen


def fill(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"name": name}, root / name)
    return root


@pytest.mark.parametrize(
    "names",
    [
        ("ckpt_10.pt", "ckpt_9.pt", "vocab.pt"),
        ("step_10/state.ckpt", "step_9/state.ckpt"),
        ("last.ckpt", "epoch=3-step=40.ckpt"),
        ("epoch=10-val_loss=0.20.ckpt", "epoch=9-val_loss=0.31.ckpt"),
        ("checkpoints/epoch=1.ckpt", "checkpoints/epoch=0.ckpt"),
        ("model.pt",),
    ],
)
def test_a_folder_of_checkpoints_means_the_newest_by_number(names, root):
    assert tk.load(fill(root, *reversed(names)))["name"] == names[0]


@pytest.mark.parametrize("names", [("best.pt", "checkpoint.pt"), ("ckpt_rank0.pt", "ckpt_rank1.pt")])
def test_names_that_do_not_say_which_is_newest_are_an_error_and_no_fresh_start(names, root):
    fill(root, *names)
    with (
        tk.Checkpointer(root, {"name": ""}) as ckpt,
        pytest.raises(tk.MismatchError, match=", ".join(names)),
    ):
        ckpt.restore()


def test_a_step_picks_by_name_or_by_what_was_recorded(root):
    fill(root, "ckpt_9.pt", "ckpt_10.pt")
    torch.save({"name": "own", "step": np.int64(5)}, root / "own")
    state = {"name": ""}
    assert tk.restore(state, root, which=9) and state == {"name": "ckpt_9.pt"}
    assert tk.restore(state, root / "own", which=5).step == 5
    for path, which in [(root, 8), (root / "own", 4), (root / "own", "a tag"), (root, "a tag")]:
        with pytest.raises(tk.NotFoundError):
            tk.restore(state, path, which=which)


def test_a_run_goes_on_from_another_tools_checkpoint_and_then_from_its_own(root):
    original = nets.train(nets.make())
    root.mkdir()
    torch.save(frozen(original) | {"step": 2}, root / "checkpoint.pt")

    with tk.Checkpointer(root, state := nets.make(1), keep=1) as ckpt:
        with pytest.warns(UserWarning, match="generators"):
            restored = ckpt.restore()
        assert (restored.step, restored.inexact) == (2, ["rng"])
        nets.assert_goes_on_alike(state, original)
        ckpt.save(4)

    assert tk.open(root).step == 4 and (root / "checkpoint.pt").exists()


def test_the_users_own_files_and_a_killed_save_leave_a_root_fresh(root):
    fill(root, "vocab.pt", "checkpoint_old/model.pt", "seed1/model.pt", "checkpoint_5/0123456789abcdef-0-0.safetensors")
    with tk.Checkpointer(root, {"name": ""}) as ckpt:
        assert not ckpt.restore()


def test_an_unfinished_newest_is_an_error_and_no_fresh_start(root):
    fill(root, "step_5/__0_0.distcp")
    with tk.Checkpointer(root, {"name": ""}) as ckpt, pytest.raises(tk.CorruptError, match=r"step_5/\.metadata"):
        ckpt.restore()


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors", ".."])
def test_no_name_in_a_file_leads_out_of_its_folder(name, root, tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "outside.safetensors")
    (root / "tag").mkdir(parents=True)
    for file, text in [("model.safetensors.index.json", json.dumps({"weight_map": {"w": name}})), ("latest", name)]:
        (root / file).write_text(text)
        with pytest.raises(tk.CorruptError, match="not in the folder"):
            tk.load(root)


def test_text_files_from_windows_are_read(root):
    root.mkdir()
    save_file({"w": torch.ones(1)}, root / "a.safetensors")
    index = json.dumps({"weight_map": {"w": "a.safetensors"}}, indent=1)
    (root / "model.safetensors.index.json").write_text(index, "utf-8-sig", newline="\r\n")
    (root / "trainer_state.json").write_text('{"global_step": 7.0, "best_metric": NaN}', "utf-8-sig")
    (root / "manifest.json").write_text("{}")
    assert (tk.open(root).step, tk.open(root).keys()) == (7, ["model/w"])


def test_import_replaces_only_when_forced_and_leaves_nothing_when_it_fails(root, tmp_path):
    fill(tmp_path, "a.pt", "b.pt")
    nets.command("import", tmp_path / "a.pt", root)
    with pytest.raises(tk.StorageError, match="--force"):
        nets.command("import", tmp_path / "b.pt", root)
    with pytest.raises(ValueError, match="already"):
        nets.command("import", root, tmp_path / "other")
    assert tk.load(root) == {"name": "a.pt"} and not (tmp_path / "other").exists()
    nets.command("import", tmp_path / "b.pt", root, "--force")
    assert tk.load(root) == {"name": "b.pt"}


def test_a_file_and_a_folder_on_s3_are_read(minio, tmp_path):  # noqa: F811
    from tensorkeep.session.schemes import place_at

    url, values = minio.new_root(), frozen(nets.train(nets.make()))
    torch.save(values, tmp_path / "f.pt")
    place_at(url, minio.options).store.put("checkpoint.pt", (tmp_path / "f.pt").read_bytes())
    for path in (url, f"{url}/checkpoint.pt"):
        assert_same(tk.load(path, storage_options=minio.options), values)


def test_looking_for_them_and_asking_for_help_import_no_torch(root):
    code = (
        "import sys, tensorkeep.api.listing, tensorkeep.cli as cli\n"
        "for words in (['import', '--help'], ['export', '--help'], ['ls', sys.argv[1]]):\n"
        "    cli.app(words, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, fill(root, "ckpt_1.pt")], capture_output=True, text=True)
    assert done.returncode == 0 and "--max-shard-size" in done.stdout, done.stderr


def test_an_empty_latest_is_said_to_be_empty(root):
    root.mkdir()
    (root / "latest").write_text("\n")
    with pytest.raises(tk.CorruptError, match="latest is damaged: it is empty"):
        tk.load(root)
