"""A folder without a manifest: one that has lost it is named, and what saves and deletions leave is not."""

import os
import shutil

import pytest

import tensorkeep as tk
from tensorkeep.run import folder, history
from tensorkeep.storage.local import LocalStore
from tests.roots import contents, file_of, fill, resumed, steps, weights

SAYS = "checkpoint_20 has its data but no manifest.json"


@pytest.fixture
def orphan(root):
    fill(root, [{"step": step, "tag": "last", "metrics": {"loss": -step}} for step in (30, 20)])
    (root / "checkpoint_20/manifest.json").unlink()
    return root / "checkpoint_20"


@pytest.mark.parametrize("which", [None, "last", tk.Best("loss", "max")])
def test_a_restore_that_may_have_wanted_it_names_it(root, orphan, which):
    with pytest.warns(match=SAYS):
        assert resumed(root, which) == 30


def test_a_listing_and_a_restore_of_its_step_name_it(root, orphan):
    with pytest.warns(match=SAYS):
        assert steps(root) == [30]
    with pytest.raises(tk.NotFoundError, match=SAYS):
        resumed(root, 20)


def test_a_fresh_start_beside_it_names_it(root, orphan):
    shutil.rmtree(root / "checkpoint_30")
    with pytest.warns(match=SAYS):
        assert not tk.Checkpointer(root, weights()).restore()
    with pytest.warns(match=SAYS), pytest.raises(tk.NotFoundError):
        tk.open(root)


def test_no_run_deletes_it(root, orphan):
    before = contents(orphan)
    for keep in (None, 1):
        with tk.Checkpointer(root, weights(), start_over=True, keep=keep) as ckpt:
            ckpt.save()
    assert contents(orphan) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stage", ["data", "one rank of two", "draft"])
def test_a_first_save_that_was_killed_is_a_quiet_fresh_start(root, stage):
    saved = fill(root, [1]) / "checkpoint_1"
    index = file_of(saved, "*.index")
    (saved / "manifest.json").unlink()
    if stage == "data":
        index.unlink()
    else:
        (saved / (index.name[:16] + (".draft" if stage == "draft" else "-1-0.safetensors"))).touch()

    assert not tk.Checkpointer(root, weights()).restore()


@pytest.mark.filterwarnings("error")
def test_a_deletion_that_stops_at_any_file_alarms_nobody(root, monkeypatch):
    unlink = os.unlink

    def look_and_unlink(path):
        unlink(path)
        seen.append(steps(root))

    seen, store = [], LocalStore(fill(root, [20, 10]) / "checkpoint_20")
    monkeypatch.setattr(os, "unlink", look_and_unlink)
    folder.delete(store)

    assert seen == [[10]] * 4 and os.listdir(root) == ["checkpoint_10"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_reader_beside_a_commit_that_is_held_up_is_not_alarmed(root, tmp_path, monkeypatch, mirrored):
    commit, seen = LocalStore.commit, []

    def look_and_commit(store, *arguments, **options):
        seen.append((len(list(store.path.glob("*.index"))), history.survey(LocalStore(store.path.parent)).orphans))
        commit(store, *arguments, **options)

    monkeypatch.setattr(LocalStore, "commit", look_and_commit)
    fill(root, [1], mirror=tmp_path / "mirror" if mirrored else None)

    assert seen == [(1, {})] * (1 + mirrored)
    assert not list(tmp_path.rglob("*.draft"))


@pytest.mark.filterwarnings("error")
def test_a_rank_that_is_done_before_rank_0_has_begun_is_no_orphan(root):
    saved = fill(root, [1]) / "checkpoint_1"
    (saved / "manifest.json").unlink()
    for file in list(saved.iterdir()):
        file.rename(saved / file.name.replace("-0", "-1", 1))

    assert steps(root) == []


def test_steps_are_counted_on_from_the_checkpoint_that_is_restored(root):
    (fill(root, [0, 1]) / "checkpoint_1/manifest.json").unlink()
    with tk.Checkpointer(root, weights()) as ckpt:
        with pytest.warns(match="checkpoint_1 has its data"):
            assert ckpt.restore().step == 0
        assert ckpt.save().result().step == 1
