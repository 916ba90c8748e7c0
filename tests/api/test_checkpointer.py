"""A run's checkpoints over time: their numbers, which stay, and which one a restore takes."""

import logging
import os
import shutil
import threading

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.roots import contents, fill, held_up, resumed, steps, weights
from tests.training import assert_same, frozen, make_state, train

NAN = float("nan")


def test_a_fresh_run_starts_at_step_0_and_creates_nothing(root):
    with tk.Checkpointer(root, weights()) as ckpt:
        restored = ckpt.restore()
        with pytest.raises(tk.NotFoundError, match="step 3"):
            ckpt.restore(3)
    assert (bool(restored), restored.step, root.exists(), tk.checkpoints(root)) == (False, 0, False, [])
    assert tk.Checkpointer(fill(root, [0]), weights()).restore()


@pytest.mark.parametrize("read", [tk.load, tk.open, lambda path: tk.restore(weights(), path)])
def test_the_functions_do_not_take_nothing_for_a_fresh_start(read, root):
    with pytest.raises(FileNotFoundError, match=str(root)):
        read(root)


def test_a_save_without_a_step_takes_the_next_number(root):
    with tk.Checkpointer(root, weights()) as ckpt:
        assert [ckpt.save().result().step for _ in range(6)] == [0, 1, 2, 3, 4, 5]
    with tk.Checkpointer(root, weights(), keep=1) as ckpt:
        ckpt.restore()
        assert [ckpt.save(step).result().step for step in (None, np.int64(8), torch.tensor(9), None)] == [6, 8, 9, 10]


def test_a_failed_restore_does_not_let_the_run_start_over(root):
    with tk.Checkpointer(fill(root, [5]), weights(size=3), keep=1) as ckpt:
        with pytest.raises(tk.MismatchError):
            ckpt.restore()
        with pytest.raises(tk.CheckpointError, match="start_over=True"):
            ckpt.save(0)
    assert resumed(root) == 5


def test_an_earlier_run_is_pruned_only_with_start_over(root):
    before = contents(fill(root, [100, 200]))
    with tk.Checkpointer(root, weights(1), keep=2) as ckpt, pytest.raises(tk.CheckpointError, match="start_over=True"):
        ckpt.save(1)
    assert contents(root) == before
    with tk.Checkpointer(root, weights(1), keep=2, start_over=True) as ckpt:
        ckpt.save(1)
    assert (steps(root), resumed(root)) == ([200, 1], 1)


def test_the_same_step_again_replaces_it_and_keeps_its_tag(root):
    fill(root, [{"step": 1, "tag": "first", "weight": 9}, 2, 1], keep=1)
    assert [(c.step, c.tag) for c in tk.checkpoints(root)] == [(1, "first")]
    assert resumed(root) == 1
    assert len(os.listdir(root / "checkpoint_1")) == 3


LOSSES = [3, 1, NAN, 0.5, 0.5, float("inf"), 2]


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (None, [0, 1, 2, 3, 4, 5, 6]),
        (2, [5, 6]),
        (np.int64(1), [6]),
        (tk.Last(3), [4, 5, 6]),
        (tk.Best("loss", "min"), [3, 6]),
        (tk.Best("loss", "min", 3), [1, 3, 4, 6]),
        (tk.Best("loss", "max", n=2), [0, 5, 6]),
        (tk.MultipleOf(4), [0, 4, 6]),
        ([2, tk.Best("loss", "min"), tk.MultipleOf(4)], [0, 3, 4, 5, 6]),
    ],
    ids=str,
)
def test_the_union_of_the_policies_stays_across_restarts(keep, kept, root):
    saves = [{"step": step, "metrics": {"loss": loss}} for step, loss in enumerate(LOSSES)]
    fill(fill(root, saves[:4], keep=keep), saves[4:], keep=keep)
    assert steps(root) == kept
    assert sorted(os.listdir(root)) == [f"checkpoint_{step}" for step in kept]


def test_a_misspelt_best_metric_warns(root):
    with pytest.warns(UserWarning, match="no checkpoint has that metric.*val_loss"):
        fill(root, [{"step": 1, "metrics": {"val_loss": 1}}], keep=tk.Best("loss", "min"))


def test_a_checkpoint_is_found_by_step_tag_or_metric(root):
    losses = [{"step": step, "metrics": {"loss": loss}} for step, loss in [(2, 0.1), (3, 0.7)]]
    fill(root, [{"step": 1, "tag": "3"}, *losses, 4])
    wishes = [None, 3, "3", tk.Best("loss", "min"), tk.Best("loss", "max")]
    assert [resumed(root, which) for which in wishes] == [4, 3, 1, 2, 3]
    for which in (5, "final", tk.Best("accuracy", "max")):
        with pytest.raises(tk.NotFoundError, match="It has steps 4, 3, 2, 1"):
            resumed(root, which)


def test_metrics_are_plain_numbers_whatever_they_were(root):
    given = {"a": torch.tensor([0.5], requires_grad=True), "b": np.float32(2), "c": 2**62 + 1, "d/é": -np.inf, "e": NAN}
    fill(root, [{"step": 1, "metrics": given}])
    assert_same(tk.open(root).metrics, {"a": 0.5, "b": 2.0, "c": 2**62 + 1, "d/é": -np.inf, "e": NAN})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"step": -1}, "whole number"),
        ({"step": 1.5}, "whole number"),
        ({"step": True}, "whole number"),
        ({"step": 2**63}, "whole number"),
        ({"step": "best"}, "tag="),
        ({"tag": ""}, "tag"),
        ({"tag": "\udcff"}, "tag"),
        ({"metrics": 0.5}, "dict"),
        ({"metrics": {"loss": "low"}}, "loss"),
        ({"metrics": {"loss": torch.ones(2)}}, "loss"),
        ({"metrics": {"loss": 10**400}}, "loss"),
        ({"metrics": {1: 1}}, "name"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_label_is_refused_and_the_next_save_works(arguments, says, root):
    with tk.Checkpointer(root, weights()) as ckpt:
        with pytest.raises((TypeError, ValueError), match=says):
            ckpt.save(**arguments)
        ckpt.save(1)
    assert steps(root) == [1]


@pytest.mark.parametrize(
    ("option", "value"),
    [("keep", bad) for bad in (0, -1, True, 1.5, "3", [], [None])]
    + [("overlap", "some"), ("overlap", True), ("staging_limit", 0), ("staging_limit", "1GB")],
)
def test_a_bad_option_is_refused_by_name_at_once(option, value, root):
    with pytest.raises(ValueError, match=option):
        tk.Checkpointer(root, weights(), **{option: value})


def test_a_bad_policy_is_refused():
    for kind, arguments in [(tk.Last, [0]), (tk.MultipleOf, [0]), (tk.Best, ["loss", "low"]), (tk.Best, [1, "min"])]:
        with pytest.raises(ValueError):
            kind(*arguments)


def test_the_last_healthy_checkpoint_outlives_those_with_nan_and_is_the_one_restored(root):
    fill(root, [1], keep=3)
    with pytest.warns(UserWarning, match="has NaN") as caught:
        fill(root, [{"step": step, "weight": NAN} for step in (2, 3, 4, 5)], keep=3)
    assert "checkpoint_2" in str(caught[0].message)
    assert steps(root) == [1, 3, 4, 5]
    with pytest.warns(UserWarning, match="checkpoint_5 has NaN.*checkpoint_4.*checkpoint_3"):
        assert resumed(root) == 1
    state = weights()
    with pytest.warns(UserWarning, match="checkpoint_4 has NaN"):
        assert tk.Checkpointer(root, state).restore(4).step == 4
    assert state["w"].isnan().all()


def test_a_checkpoint_with_nan_is_not_the_best_whatever_its_metric(root):
    saves = [{"step": 1, "metrics": {"loss": 2}}, {"step": 2, "weight": NAN, "metrics": {"loss": 1}}, 3]
    with pytest.warns(UserWarning, match="has NaN"):
        assert steps(fill(root, saves, keep=tk.Best("loss", "min"))) == [1, 3]


def test_a_mismatch_lists_every_problem_touches_nothing_and_tries_no_older_checkpoint(root):
    with tk.Checkpointer(root, train(make_state(width=8))) as ckpt:
        ckpt.save(1)
    with tk.Checkpointer(root, train(make_state()), start_over=True) as ckpt:
        ckpt.save(2)
    live = train(make_state(1, width=8)) | {"ema": torch.ones(2)}
    before, generator = frozen(live), torch.get_rng_state()
    with pytest.raises(tk.MismatchError) as caught:
        tk.Checkpointer(root, live).restore()
    assert all(text in str(caught.value) for text in ("checkpoint_2", "model/0.weight", "[16, 8]", "[8, 8]"))
    assert_same((frozen(live), torch.get_rng_state()), (before, generator))


def test_registered_entries_are_saved_and_restored_by_reference(root):
    with tk.Checkpointer(root, weights(1)) as ckpt:
        ckpt.register(seen=[1, 2], progress={"epoch": 3})
        with pytest.raises(ValueError, match="seen"):
            ckpt.register(seen=[])
        ckpt.save(1)
    seen, progress = [], {"epoch": 0}
    with tk.Checkpointer(root, weights()) as ckpt:
        ckpt.register(seen=seen, progress=progress)
        ckpt.restore()
    assert (seen, progress) == ([1, 2], {"epoch": 3})
    with pytest.raises(tk.CheckpointError, match="closed"):
        ckpt.save(2)


def test_entries_that_the_state_does_not_name_are_skipped(root):
    state, model = train(make_state()), make_state(1)["model"]
    tk.save(state, root)
    assert tk.restore({"model": model}, root).skipped == ["optim", "sched"]
    assert_same(model.state_dict(), state["model"].state_dict())


def test_each_save_and_restore_logs_one_line(root, caplog):
    with caplog.at_level(logging.INFO, "tensorkeep"):
        resumed(fill(root, [1]))
    saved, restored = caplog.messages
    assert all(word in saved for word in ("checkpoint_1", "kB", "blocked", "durable"))
    assert all(word in restored for word in ("checkpoint_1", "32 B", "blocked"))


@pytest.mark.parametrize(
    "spelling", ["runs/a", "é ü/[x] *?", "a/", "./a/../a", "~/a", "a~", "link", "a:b", "\udcff"], ids=ascii
)
def test_a_root_may_be_spelt_any_way_and_stays_put_when_the_process_moves(spelling, tmp_path, monkeypatch):
    for name in ("start", "elsewhere", "disk"):
        (tmp_path / name).mkdir()
    (tmp_path / "start/link").symlink_to(tmp_path / "disk")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "start")
    where = os.path.realpath(os.path.expanduser(spelling))
    with tk.Checkpointer(spelling, weights(2), keep=1) as ckpt:
        os.chdir(tmp_path / "elsewhere")
        ckpt.save(1)
        ckpt.save(2)
        assert ckpt.restore().step == 2
    assert (os.listdir(where), os.listdir()) == (["checkpoint_2"], [])
    assert resumed(where) == 2


def test_a_root_that_is_a_link_to_nowhere_or_a_file_is_no_fresh_start(root, tmp_path):
    root.symlink_to(tmp_path / "unmounted")
    (tmp_path / "model.pt").write_text("mine")
    for path in (root, tmp_path / "model.pt"):
        with pytest.raises(tk.CheckpointError, match=path.name):
            tk.Checkpointer(path, weights()).restore()


def test_a_run_resumes_from_what_a_background_save_is_still_writing_into_its_root(root):
    fill(root, [1])
    state = weights()
    with held_up() as gate:
        tk.save(weights(2), root / "checkpoint_2", blocking=False)
        threading.Timer(0.3, gate.set).start()
        assert tk.Checkpointer(root, state, rng=False).restore().step == 2
    assert_same(state, weights(2))


def test_one_save_replaces_a_checkpoint_and_refuses_anything_else(tmp_path):
    tk.save(weights(1), tmp_path / "one")
    assert tk.save({"only": 2}, tmp_path / "one", blocking=False).result() == tk.open(tmp_path / "one")
    assert tk.load(tmp_path / "one") == {"only": 2}
    fill(tmp_path / "root", [1])
    (tmp_path / "file").write_text("mine")
    for name in ("notes.txt", "manifest.json"):
        (tmp_path / f"with {name}").mkdir()
        shutil.copy(tmp_path / "file", tmp_path / f"with {name}" / name)
    before = contents(tmp_path)
    for name in ("root", "file", "file/below", "with notes.txt", "with manifest.json"):
        with pytest.raises(tk.StorageError, match=name):
            tk.save(weights(), tmp_path / name)
    with pytest.raises(tk.StorageError, match="not a root"):
        tk.Checkpointer(tmp_path / "one", weights(), start_over=True).save(1)
    assert contents(tmp_path) == before


def test_a_bare_loader_is_told_how_to_become_resumable(root):
    with pytest.raises(tk.UnsupportedError, match=r"data is a DataLoader.*tk\.resumable"):
        tk.save({"data": torch.utils.data.DataLoader([1, 2])}, root)


@pytest.mark.parametrize("save", [tk.save, lambda state, path: tk.Checkpointer(path, state).save()])
def test_a_file_in_the_place_of_a_folder_is_named_and_left_alone(save, tmp_path):
    (old := tmp_path / "model.pt").write_bytes(b"old")
    with pytest.raises(tk.StorageError, match=r"model\.pt is a file"):
        save({"a": torch.ones(1)}, old)
    assert old.read_bytes() == b"old"
