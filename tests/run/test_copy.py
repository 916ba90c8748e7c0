"""`tensorkeep copy` between folders."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.run.copying import _FolderCopy
from tensorkeep.storage.files import LocalWriter
from tests.roots import contents, file_of, fill, resumed, steps, weights
from tests.run.mirrors import copy, largest, lora
from tests.training import assert_same, flip


@pytest.fixture
def there(tmp_path):
    return tmp_path / "there"


def outcomes(lines):
    return [(line["step"], line["outcome"]) for line in lines]


def test_a_root_arrives_byte_for_byte_in_its_order_and_a_second_copy_sends_nothing(root, there):
    fill(root, [5, {"step": 9, "tag": "nine"}, 7])
    (root / "notes.txt").write_text("the user's")

    assert outcomes(copy(root, there)) == [(5, "copied"), (9, "copied"), (7, "copied")]
    assert contents(there) | {"notes.txt": b"the user's"} == contents(root)
    assert steps(there) == [5, 9, 7]
    assert [(line["outcome"], line["sent"]) for line in copy(root, there)] == [("present", 0)] * 3


def test_what_lies_beside_a_checkpoint_is_named_until_it_has_been_copied_too(root, there):
    tk.save(weights(), root)
    (root / "trainer_state.json").write_text("{}")
    (root / "adapter").mkdir()

    assert "also holds adapter, trainer_state.json." in CliRunner().invoke(app, ["copy", str(root), str(there)]).stderr

    shutil.copytree(root, there, dirs_exist_ok=True)
    again = CliRunner().invoke(app, ["copy", str(root), str(there)])
    assert (again.exit_code, again.stderr) == (0, "")


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"codecs": {"*": "float16"}}], ids=str)
def test_a_large_checkpoint_arrives_in_any_encoding(root, there, options):
    torch.manual_seed(0)
    tk.save({"big": torch.randn(10_000_001), "odd": torch.randn(77), "none": torch.zeros(0)}, root, **options)

    copy(root, there)

    assert contents(there) == contents(root)


def test_one_checkpoint_becomes_the_folder_or_joins_the_root_there(root, there, tmp_path):
    fill(root, [1, 2, 3])

    copy(root / "checkpoint_1", tmp_path / "alone")
    copy(root, there, "--newest")
    result = CliRunner().invoke(app, ["copy", str(tmp_path / "alone"), str(there)])

    assert contents(tmp_path / "alone") == contents(root / "checkpoint_1")
    assert steps(there) == [1, 3]
    assert result.stdout.startswith(f"copied   {there}/checkpoint_1\n") and "is checkpoint_3" in result.stderr


@pytest.mark.parametrize("file", ["*.safetensors", "*.index", "manifest.json"])
@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: os.truncate(path, 9)], ids=["flip", "gone", "cut"])
def test_a_damaged_checkpoint_is_named_and_left_out_and_the_others_arrive(root, there, file, harm):
    fill(root, [1, 2, 3])
    harm(victim := file_of(root, f"checkpoint_2/{file}"))
    is_no_checkpoint = file == "manifest.json" and harm is os.unlink

    problems = [line["problem"] for line in copy(root, there, code=int(not is_no_checkpoint)) if line["problem"]]

    assert [str(victim) in problem for problem in problems] == [True] * (not is_no_checkpoint)
    assert sorted(os.listdir(there)) == ["checkpoint_1", "checkpoint_3"]


def test_a_copy_that_stops_at_any_step_commits_nothing_and_goes_on_from_there(root, tmp_path):
    (_, state), *_ = lora(root, 1)
    size = sum(file.stat().st_size for file in root.glob("*/*-*"))
    points = [(LocalWriter, "write"), (_FolderCopy, "put"), (os, "replace")]
    resent = []
    for owner, name in points:
        there = tmp_path / name
        with mock.patch.object(owner, name, side_effect=OSError(5, "stopped")), suppress(OSError):
            copy(root, there)
        assert steps(there) == []

        resent.append(copy(root, there)[0]["sent"])

        assert contents(there) == contents(root)
        assert_same(tk.load(there)["base"], state["base"].data)
    assert resent == [size, file_of(root, "*/*.index").stat().st_size, 0]


def test_copying_again_mends_a_damaged_copy(root, there):
    copy(fill(root, [1, 2, 3]), there)
    for step, file in enumerate(["*.safetensors", "*.index", "manifest.json"], 1):
        flip(file_of(there, f"checkpoint_{step}/{file}"))

    assert {line["outcome"] for line in copy(root, there)} == {"copied"}
    assert contents(there) == contents(root)


def test_a_frozen_base_is_sent_once_and_is_never_linked_to_the_source(root, there, tmp_path):
    list(lora(root, 2))
    first = copy(root, there)
    list(lora(root, 1))
    later = copy(root, there, "--newest")
    copy(root, tmp_path / "apart", "--no-reuse")

    assert [line["sent"] > 1 << 21 for line in first + later] == [True, False, False]
    assert not largest(there / "checkpoint_3").samefile(largest(root / "checkpoint_3"))
    assert largest(tmp_path / "apart" / "checkpoint_3").stat().st_nlink == 1
    assert contents(there) == contents(root)


@pytest.mark.parametrize("folder", ["", "checkpoint_2"])
def test_another_checkpoint_is_replaced_only_by_force(root, there, folder):
    fill(root, [1, 2])
    before = contents(fill(there, [{"step": 2, "weight": 8}]))

    with pytest.raises(tk.StorageError, match="--force"):
        copy(root / folder, there / folder)
    assert contents(there) == before

    copy(root / folder, there / folder, "--force")
    assert contents(there / folder) == contents(root / folder) and resumed(there) == 2


def test_what_makes_no_sense_is_refused_with_the_way_out_and_nothing_is_touched(root, there, tmp_path):
    fill(root, [1])
    tk.save(weights(), tmp_path / "single")
    torch.save({}, tmp_path / "model.pt")
    there.mkdir()
    (there / "manifest.json").write_text(json.dumps({"mine": 1}))
    before = contents(tmp_path)

    for source, destination, message in [
        (root, f"{root}/.", "both"),
        (tmp_path / "nothing", there, "no checkpoint"),
        (tmp_path / "model.pt", there, "tensorkeep import"),
        (root, tmp_path / "single", "one checkpoint, not a root"),
        (tmp_path / "single", root, "has no step"),
        (tmp_path / "single", there, "not empty"),
        (root, tmp_path / "model.pt", "model.pt"),
    ]:
        with pytest.raises((tk.CheckpointError, ValueError), match=message):
            copy(source, destination, "--force")
    assert contents(tmp_path) == before


def test_a_live_run_can_be_copied_from_but_not_into(root, there):
    with tk.Checkpointer(root, weights(1)) as ckpt:
        ckpt.save(1).result()
        copy(root, there)
        with pytest.raises(tk.StorageError, match="locked"):
            copy(there, root)

    assert resumed(there) == 1


def test_copying_needs_no_torch(root, there):
    program = "import sys; sys.modules['torch'] = None; from tensorkeep.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "copy", fill(root, [1]), there], check=True)

    assert resumed(there) == 1


@pytest.mark.parametrize("way", ["its own root", "a link", "a damaged copy"])
def test_a_damaged_file_is_not_deleted_unless_the_source_can_mend_it(root, tmp_path, way):
    list(lora(root, 1))
    destination = root if way == "its own root" else tmp_path / "other"
    flip(largest(root / "checkpoint_1"))
    if way == "a link":
        destination.mkdir()
        (destination / "checkpoint_1").symlink_to(root / "checkpoint_1")
    elif way == "a damaged copy":
        shutil.copytree(root, destination)
    before = contents(root / "checkpoint_1")

    (line,) = copy(root / "checkpoint_1", destination, code=1)

    assert line["outcome"] == "damaged"
    assert contents(root / "checkpoint_1") == contents(destination / "checkpoint_1") == before
