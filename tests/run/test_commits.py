"""A commit checks its own files first, and a sweep deletes only what it knows to be dead."""

import os
import time
from functools import partial

import pytest

import tensorkeep as tk
from tensorkeep.engine.write import job
from tensorkeep.run import drafts, folder, history
from tensorkeep.run.drafts import LONG_SILENCE
from tensorkeep.storage.local import LocalStore
from tests.children import in_child, receive
from tests.roots import contents, entries, file_of, fill, resumed, steps, weights
from tests.run.nodes import become, before_commit, on_node, stalled_writer


@pytest.mark.parametrize(
    ("files", "harm"),
    [(files, os.unlink) for files in ("*.safetensors", "*.index", "*.draft", "*")]
    + [(files, partial(os.truncate, length=10)) for files in ("*.safetensors", "*.index")],
)
def test_a_save_that_has_lost_a_file_is_not_committed_and_prunes_nothing(root, files, harm):
    fill(root, [1])
    with (
        before_commit(lambda: [harm(file) for file in sorted(root.glob(f"checkpoint_2/{files}"))]),
        pytest.raises(tk.StorageError) as caught,
    ):
        fill(root, [2], keep=1)
    assert "deleted" in str(caught.value) and entries(root) == ["checkpoint_1"] and resumed(root) == 1


def test_an_index_that_could_not_be_read_back_is_refused_before_the_commit(root, monkeypatch):
    fill(root, [1])
    monkeypatch.setattr(job, "METADATA_LIMIT", 1 << 16)
    with (
        pytest.raises(tk.UnsupportedError, match=r"could not be read back.*Put large data in tensors"),
        tk.Checkpointer(root, {"log": os.urandom(1 << 16)}, keep=1, start_over=True) as ckpt,
    ):
        ckpt.save(2)
    assert entries(root) == ["checkpoint_1"] and resumed(root) == 1


@pytest.mark.parametrize("step", [2, 3], ids=["the same step", "a later step"])
def test_a_job_that_its_successor_has_overtaken_stops_and_names_it(root, step):
    with stalled_writer(fill(root, [1]), 2, "old-node") as (_, pipe):
        pid = on_node("new-node", lambda: fill(root, [step], keep=1))
        pipe.send("go on")
        assert f"process {pid} on new-node" in receive(pipe)
    assert entries(root) == [f"checkpoint_{step}"] and resumed(root) == step


def test_a_second_writer_that_saves_an_older_step_again_is_noticed(root):
    def work():
        become("old-node")
        with tk.Checkpointer(root, weights(), keep=5) as ckpt:
            for step in (1, 2, 3, 4):
                ckpt.save(step).result()
            pid = on_node("new-node", lambda: fill(root, [1]))
            with pytest.raises(tk.StorageError, match=f"process {pid} on new-node"):
                ckpt.save(5).result()

    in_child(work)
    assert resumed(root) == 1


@pytest.mark.parametrize("host", [None, "other-node"])
def test_what_a_killed_job_has_left_goes_with_the_next_save_under_a_lock_that_all_see(root, host):
    with stalled_writer(fill(root, [1]), 2, host):
        pass
    assert entries(root) == ["checkpoint_1", "checkpoint_2"]
    fill(root, [3])
    assert sorted(os.listdir(root)) == ["checkpoint_1", "checkpoint_3"]


def test_without_such_a_lock_it_stays_until_it_has_long_been_silent_and_keeps_nobody_out(root):
    with stalled_writer(fill(root, [1]), 2, "old-node"):
        left = contents(root / "checkpoint_2")
    on_node("new-node", lambda: fill(root, [3], keep=1))
    assert contents(root / "checkpoint_2") == left and resumed(root) == 3

    for file in (root / "checkpoint_2").iterdir():
        os.utime(file, (then := time.time() - LONG_SILENCE - 60, then))
    on_node("new-node", lambda: fill(root, [4], keep=1))
    assert entries(root) == ["checkpoint_4"]


def test_files_that_no_draft_explains_stay_however_old_they_are(root):
    folder = fill(root, [1, 2]) / "checkpoint_2"
    for kind in ("*.json", "*.index"):
        file_of(folder, kind).unlink()
    os.utime(data := file_of(folder, "*.safetensors"), (0, 0))
    assert steps(fill(root, [2, 3], keep=1)) == [3] and list(folder.iterdir()) == [data]


def test_a_reader_does_not_settle_for_an_older_checkpoint_when_the_newest_is_pruned_under_it(root, monkeypatch):
    fill(root, [{"step": 1, "tag": "kept"}, 2])
    read = history.read

    def read_after_a_save(*arguments, **options):
        monkeypatch.setattr(history, "read", read)
        fill(root, [3], keep=1)
        return read(*arguments, **options)

    monkeypatch.setattr(history, "read", read_after_a_save)
    assert resumed(root) == 3 and steps(root) == [1, 3]


def test_a_sweep_leaves_the_draft_of_a_save_that_has_only_its_spare_manifest(root):
    store = LocalStore(fill(root, [1]) / "checkpoint_1")
    saved = history.read_manifest(store).attempt
    (store.path / "manifest.json").rename(store.path / f"{saved}.manifest")
    draft = drafts.begin("save", [saved], saved)
    store.announce(draft.file, draft.encode())
    folder.sweep(store)
    drafts.end(draft)
    assert (store.path / draft.file).exists()
