"""The command line on s3:// roots, with credentials from the environment."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.session.schemes import place_at
from tests.minio import ACCESS_KEY
from tests.storage.drive import ATTEMPT


def run(*words, code=0):
    result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


@pytest.fixture
def root(s3_root):
    state = {"weight": torch.zeros(1000)}
    with tk.Checkpointer(s3_root, state) as ckpt:
        for step in (1, 2, 3):
            state["weight"] += 1
            ckpt.save(step)
    return s3_root


def test_ls_and_show_tell_what_is_there(root):
    assert [line["path"] for line in run("ls", root)] == [f"{root}/checkpoint_{n}" for n in (1, 2, 3)]
    shown = run("show", root)
    assert shown["step"] == 3 and [leaf["path"] for leaf in shown["leaves"]] == ["weight"]


def test_diff_compares_within_a_bucket_and_with_a_folder(root, tmp_path):
    tk.save({"weight": torch.full((1000,), 3.0)}, tmp_path)

    assert run("diff", root, str(tmp_path))["changes"] == []
    assert [change["path"] for change in run("diff", f"{root}/checkpoint_1", root, code=1)["changes"]] == ["weight"]


def test_verify_finds_a_flipped_bit(root):
    assert [line["ok"] for line in run("verify", root)] == [True] * 3
    store = place_at(root).store.child("checkpoint_2")
    (name,) = [name for name in store.list().files if name.endswith(".safetensors")]
    data = bytearray(store.get(name, 1 << 20))
    data[-1] ^= 1
    store.put(name, bytes(data))

    assert [line["ok"] for line in run("verify", root, code=1)] == [True, False, True]


def test_prune_deletes_old_checkpoints_and_spares_what_may_be_a_save_in_flight(root):
    store = place_at(root).store
    store.child("checkpoint_4").put(f"{ATTEMPT}-0-0.safetensors", b"data")

    assert [line["step"] for line in run("prune", root, "--keep", "1")] == [1, 2]

    assert store.list().folders == ["checkpoint_3", "checkpoint_4"]


def test_a_wrong_key_is_one_line_without_the_key(root, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")

    done = subprocess.run([Path(sys.executable).with_name("tensorkeep"), "ls", root], capture_output=True, text=True)

    assert done.returncode == 1 and done.stdout == ""
    assert "403 SignatureDoesNotMatch" in done.stderr and len(done.stderr.splitlines()) == 1
    assert ACCESS_KEY not in done.stderr and "mistaken" not in done.stderr
