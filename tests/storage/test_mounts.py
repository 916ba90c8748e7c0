"""Roots on mounts that lack a rename or hard links, say `ESTALE`, or have locks that are local to a node."""

import builtins
import errno
import os
import subprocess
import sys

import pytest
import torch

import tensorkeep as tk
from tests.children import receive
from tests.roots import fill, resumed, steps, weights
from tests.run.nodes import before_commit, stalled_writer


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture
def like_mountpoint(monkeypatch):
    """As Mountpoint for S3 is by default: nothing is renamed or linked, and a file is written only once."""
    real = os.open

    def open_once(path, flags, *rest, **options):
        if flags & os.O_TRUNC and os.path.exists(path):
            refusing(errno.EPERM)()
        return real(path, flags, *rest, **options)

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, refusing(errno.ENOSYS))
    monkeypatch.setattr(os, "open", open_once)


def test_a_run_needs_no_rename_no_link_and_no_second_write(root, like_mountpoint):
    state = weights() | {"frozen": torch.nn.Linear(600, 600).requires_grad_(False)}
    with tk.Checkpointer(root, state, keep=2) as ckpt:
        for step in (1, 2, 3, 3):
            ckpt.save(step)
    assert steps(root) == [2, 3] and torch.equal(tk.open(root)["frozen/weight"], state["frozen"].weight)
    assert {path.suffix for path in root.glob("*/*")} == {".json", ".index", ".safetensors"}


@pytest.mark.filterwarnings("error")
def test_without_a_rename_a_step_that_is_saved_again_loads_at_every_moment(root, like_mountpoint, monkeypatch):
    seen, real = [], builtins.open

    def open_and_look(*arguments, **options):
        """A file that has just been made is empty."""
        file = real(*arguments, **options)
        if isinstance(arguments[0], int):
            seen.append((tk.open(root)["w"][0].item(), (root / "checkpoint_1/manifest.json").stat().st_size))
        return file

    fill(root, [1])
    monkeypatch.setattr(builtins, "open", open_and_look)
    fill(root, [{"step": 1, "weight": 2}])
    assert seen[0][0] == 1 and seen[-1] == (2, 0)


def test_a_checkpoint_that_another_node_prunes_meanwhile_may_answer_estale(root, monkeypatch):
    def stale_if_gone(real):
        def call(path, *rest, **options):
            if "checkpoint_" in str(path) and not os.access(path, os.F_OK):
                refusing(errno.ESTALE)()
            return real(path, *rest, **options)

        return call

    def prune():
        for file in (root / "checkpoint_1").iterdir():
            file.unlink()
        (root / "checkpoint_1").rmdir()

    fill(root, [1, 2])
    for name in ("scandir", "unlink", "rmdir", "stat"):
        monkeypatch.setattr(os, name, stale_if_gone(getattr(os, name)))
    with before_commit(prune):
        fill(root, [3], keep=1)
    assert os.listdir(root) == ["checkpoint_3"] and resumed(root) == 3


def test_a_root_that_is_stale_as_a_whole_is_no_fresh_start(root, monkeypatch):
    fill(root, [1])
    monkeypatch.setattr(os, "scandir", refusing(errno.ESTALE))
    with pytest.raises(tk.StorageError, match="Stale file handle"):
        tk.Checkpointer(root, weights()).restore()


def test_nor_is_one_that_is_listed_as_empty_for_a_moment(root, monkeypatch):
    fill(root, [1])
    (empty := root.parent / "empty").mkdir()
    scandir, lies = os.scandir, [empty, empty]
    monkeypatch.setattr(os, "scandir", lambda path: scandir(lies.pop() if lies else path))
    assert resumed(root) == 1 and not lies


@pytest.mark.server
@pytest.mark.parametrize("keep", [1, 5])
def test_pruning_from_another_mount_leaves_a_save_in_flight_whole(s3fs_mounts, keep):
    here, there = s3fs_mounts
    with stalled_writer(fill(here, [1]), 2, "first-node") as (_, pipe):
        assert any((there / "checkpoint_2").glob("*.safetensors"))
        subprocess.run([sys.executable, "-m", "tensorkeep", "prune", there, "--keep", str(keep)], check=True)
        pipe.send("go on")
        assert receive(pipe) is None
    assert resumed(here) == resumed(there) == 2 and os.listdir(here) == ["checkpoint_2"]
