"""Roots as people keep them: with links, renamed and half-moved folders, patched checkpoints and their own files."""

import os
import shutil

import pytest

import tensorkeep as tk
from tests.children import in_child
from tests.roots import contents, entries, file_of, fill, held_up, resumed, steps, weights
from tests.run.mirrors import copy


def test_a_checkpoint_that_is_patched_and_saved_back_is_still_the_newest(root):
    folder = fill(root, [10, 20, {"step": 30, "weight": -1, "metrics": {"loss": 0.5}}]) / "checkpoint_30"
    patched = tk.load(folder)
    patched["w"].data.fill_(30)
    tk.save(patched, folder)

    with pytest.warns(tk.CheckpointWarning, match="stores no generators"):
        assert tk.Checkpointer(root, weights()).restore().inexact == ["rng"]
        assert resumed(root) == 30 and tk.open(folder).metrics == {"loss": 0.5}
        assert steps(fill(root, [40], keep=2)) == [30, 40]


@pytest.mark.parametrize(("step", "order"), [(0, [0, 10, 20]), (10, [10, 20]), (21, [10, 20, 21])])
def test_a_save_by_its_own_path_never_takes_the_run_back(root, step, order):
    tk.save(weights(step), fill(root, [10, 20]) / f"checkpoint_{step}", step=step)
    assert steps(root) == order


@pytest.mark.filterwarnings("ignore:.*stores no generators")
def test_a_save_by_its_own_path_beside_a_live_run_is_whole_and_does_not_stop_the_run(root):
    with tk.Checkpointer(root, weights(2), keep=3) as ckpt:
        ckpt.save(1).result()
        with held_up():
            aside = tk.save(weights(9000), root / "checkpoint_9000", blocking=False)
            ckpt.save(2)
        aside.result()
        ckpt.save(3)
    assert steps(root)[-1] == 3 and resumed(root, 9000) == 9000


@pytest.mark.parametrize("order", [sorted, lambda names: sorted(names, reverse=True)], ids=["data", "manifest"])
@pytest.mark.parametrize("age", [0, 10**8], ids=["new", "old"])
def test_a_checkpoint_that_is_moved_into_a_live_root_file_by_file_arrives_whole(root, tmp_path, order, age):
    source = fill(tmp_path / "other", [{"step": 500, "tag": "base"}]) / "checkpoint_500"
    with tk.Checkpointer(root, weights(), keep=1) as ckpt:
        ckpt.save(1).result()
        (root / source.name).mkdir()
        for step, name in enumerate(order(os.listdir(source)), 2):
            os.utime(source / name, (time := (source / name).stat().st_mtime - age, time))
            (source / name).rename(root / source.name / name)
            ckpt.save(step).result()
    assert resumed(root, "base") == 500


def test_one_that_no_rule_would_keep_stays_while_its_files_are_arriving(root, tmp_path):
    source = fill(tmp_path / "other", [500]) / "checkpoint_500"
    with tk.Checkpointer(fill(root, [1, 2]), weights(), keep=1, start_over=True) as ckpt:
        ckpt.save(3).result()
        arriving = shutil.copytree(source, root / source.name, ignore=shutil.ignore_patterns("*.safetensors"))
        for file in arriving.iterdir():
            os.utime(file, (0, 0))
        before = contents(arriving)
        ckpt.save(4).result()
    assert contents(arriving) == before and entries(root) == ["checkpoint_4", "checkpoint_500"]


@pytest.mark.filterwarnings("ignore:.*stores no generators")
@pytest.mark.parametrize("way", ["a run", "its path", "a copy"])
def test_a_save_where_a_link_to_another_run_is_replaces_only_the_link(root, tmp_path, way):
    before = contents(other := fill(tmp_path / "other", [{"step": 1000, "weight": -1}]))
    (fill(root, [999]) / "checkpoint_1000").symlink_to(other / "checkpoint_1000")
    if way == "a run":
        fill(root, [1000], keep=1)
    elif way == "its path":
        tk.save(weights(1000), root / "checkpoint_1000")
    else:
        copy(fill(tmp_path / "third", [1000]), root, "--force")

    assert contents(other) == before and resumed(root, 1000) == 1000
    assert not any(path.is_symlink() for path in root.iterdir())


def test_a_failed_save_where_a_link_is_puts_the_link_back(root, tmp_path, monkeypatch):
    root.mkdir()
    (root / "checkpoint_1000").symlink_to(fill(tmp_path / "other", [1000]) / "checkpoint_1000")
    with monkeypatch.context() as patch, pytest.raises(tk.StorageError, match="No space left"):
        patch.setattr(os, "replace", lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
        fill(root, [{"step": 1000, "weight": 0}])
    assert entries(root) == ["checkpoint_1000"] and resumed(root) == 1000


def test_a_link_to_a_checkpoint_of_the_same_root_is_no_second_checkpoint(root):
    (fill(root, [10, 20]) / "checkpoint_999").symlink_to("checkpoint_20")
    assert steps(root) == [10, 20]
    assert steps(fill(root, [30], keep=2)) == [20, 30] and resumed(root, 20) == 20


def test_folders_that_are_renamed_with_leading_zeros_are_found_and_never_pruned(root):
    for step in steps(fill(root, [10, 20])):
        (root / f"checkpoint_{step}").rename(root / f"checkpoint_{step:06}")
    assert resumed(root) == 20
    assert steps(fill(root, [30, 40], keep=1)) == [10, 20, 40]


@pytest.mark.parametrize("name", ["step-20", "checkpoint_20.bak", "best"])
def test_a_fresh_start_beside_a_checkpoint_of_another_name_says_how_to_go_on(root, name):
    (fill(root, [20]) / "checkpoint_20").rename(root / name)
    with pytest.warns(tk.CheckpointWarning, match=f"{name} is a checkpoint.* renamed to checkpoint_20"):
        assert not tk.Checkpointer(root, weights()).restore()
    (root / name).rename(root / "checkpoint_20")
    assert resumed(root) == 20


def test_a_fresh_start_beside_a_link_that_leads_nowhere_names_it(root, tmp_path):
    root.mkdir()
    (root / "checkpoint_20").symlink_to(tmp_path / "unmounted")
    with pytest.warns(tk.CheckpointWarning, match="checkpoint_20 is a link to a folder that is not there"):
        assert not tk.Checkpointer(root, weights()).restore()


@pytest.mark.parametrize("metrics", [None, {"speed": 3}])
def test_the_best_step_stays_the_best_when_it_is_saved_again(root, metrics):
    first = [{"step": 1, "metrics": {"loss": 0.5}}, {"step": 2, "metrics": {"loss": 0.25}}]
    fill(root, [*first, {"step": 2, "metrics": metrics}, 3], keep=[1, best := tk.Best("loss", "min")])
    assert steps(root) == [2, 3] and resumed(root, best) == 2


def test_a_new_root_may_hold_a_manifest_of_the_users_own(root):
    root.mkdir()
    (root / "manifest.json").write_text('{"dataset": "c4"}')
    assert resumed(fill(root, [1, 2], keep=1)) == 2
    assert (root / "manifest.json").read_text() == '{"dataset": "c4"}'


def test_an_absolute_root_needs_no_working_directory(root, tmp_path):
    def work():
        (tmp_path / "gone").mkdir()
        os.chdir(tmp_path / "gone")
        os.rmdir(tmp_path / "gone")
        with pytest.raises(tk.StorageError, match="working directory has been deleted"):
            tk.save(weights(), "relative")
        return resumed(fill(root, [1]))

    assert in_child(work) == 1


def test_pruning_keeps_the_one_before_while_a_checkpoint_that_stays_lacks_a_file(root):
    file_of(fill(root, [1, 2]) / "checkpoint_2", "*.safetensors").unlink()
    with tk.Checkpointer(root, weights(3), keep=2, start_over=True) as ckpt:
        ckpt.save(3)
    assert steps(root) == [1, 2, 3] and resumed(root, 1) == 1
