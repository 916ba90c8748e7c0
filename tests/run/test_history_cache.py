"""A root with many checkpoints: what a save costs there, and what it must still notice."""

import random
import shutil
from collections import Counter

import msgspec
import pytest

import tensorkeep as tk
from tensorkeep.format import manifest
from tensorkeep.run import history, history_cache, keep
from tensorkeep.run.label import label
from tensorkeep.run.writer import RootWriter
from tensorkeep.storage.local import LocalStore
from tests.roots import fill, resumed, steps, weights


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def all_roots_are_large(monkeypatch):
    """A root is listed at the first save and hardly again, and its writer remembers three old checkpoints."""
    monkeypatch.setattr(history_cache, "_NAMES_PER_REFRESH", 0)
    monkeypatch.setattr(history_cache, "_FEW", 3)


def save(writer, step, tag=None, metrics=None, nan=False):
    """A checkpoint of a manifest and an empty index."""
    name, draft = writer.begin(label(step, tag, metrics))
    writer._root.child(name).put(manifest.index_name(draft.attempt, 0), b"")
    writer.commit(msgspec.structs.replace(draft, nan=nan, indexes=[manifest.seal(b"")]))
    writer.end()


@pytest.mark.parametrize("rules", [None, [tk.Last(2), tk.MultipleOf(2), tk.Best("loss", "min")]], ids=["all", "some"])
def test_the_work_and_the_memory_of_a_save_do_not_grow_with_the_root(root, rules, monkeypatch):
    writer, work = RootWriter(LocalStore(root), rules, False), Counter()
    for step in range(600):
        save(writer, 2 * step, metrics={"loss": step})
    real_list, real_get = LocalStore.list, LocalStore.get

    def listing(store):
        work["names"] += sum(map(len, found := real_list(store)))
        return found

    def get(*arguments):
        work["reads"] += 1
        return real_get(*arguments)

    monkeypatch.setattr(LocalStore, "list", listing)
    monkeypatch.setattr(LocalStore, "get", get)
    for _ in range(50):
        save(writer, None)

    assert work["names"] < 50 * 450 and work["reads"] < 50 * 10
    assert len(writer.cache.found.records) < 100
    assert steps(root)[-3:] == [1246, 1247, 1248]


@pytest.mark.usefixtures("all_roots_are_large")
@pytest.mark.parametrize("seed", range(4))
def test_a_writer_that_remembers_little_prunes_what_one_that_knows_all_would(root, seed):
    dice, store = random.Random(seed), LocalStore(root)
    rules = [tk.Last(dice.randint(1, 4)), tk.Best("loss", "min", 2), tk.MultipleOf(3)]
    writer, expected = RootWriter(store, rules, False), []
    for step in range(80):
        save(writer, step, "tag" if dice.random() < 0.2 else None, {"loss": dice.random()}, dice.random() < 0.3)
        expected.append((found := history.scan(store).records)[-1])
        expected = [record for record in expected if record not in keep.expired(expected, rules)]
        assert found == expected
    assert len(writer.cache.permanent) > 20


LOSSES = {
    "removed": shutil.rmtree,
    "moved away": lambda folder: folder.rename(folder.parent.parent / "archive"),
    "without its manifest": lambda folder: (folder / "manifest.json").unlink(),
    "swapped": lambda folder: (shutil.rmtree(folder), (folder.parent / "checkpoint_0").rename(folder)),
}


@pytest.mark.usefixtures("all_roots_are_large")
@pytest.mark.parametrize("how", LOSSES)
def test_pruning_does_not_count_on_a_checkpoint_that_has_gone_since_the_last_listing(root, how):
    fill(root, [{"step": 0, "tag": "first"}, 1, 2])
    with tk.Checkpointer(root, weights(), keep=3, start_over=True) as ckpt:
        ckpt.save(3).result()
        LOSSES[how](root / "checkpoint_3")
        ckpt.save(4)

    assert history.read(LocalStore(root), ["checkpoint_1"]).records


@pytest.mark.usefixtures("all_roots_are_large")
def test_pruning_does_not_count_on_a_missing_one_among_too_many_to_read(root):
    with tk.Checkpointer(fill(root, range(5)), weights(), keep=6, start_over=True) as ckpt:
        ckpt.save(5).result()
        shutil.rmtree(root / "checkpoint_1")
        ckpt.save(6)

    assert steps(root) == [0, 2, 3, 4, 5, 6]


@pytest.mark.usefixtures("all_roots_are_large")
def test_a_tagged_checkpoint_that_was_moved_in_unseen_is_neither_pruned_nor_saved_over(root, tmp_path):
    other = fill(tmp_path / "other", [{"step": step, "tag": "theirs"} for step in (2, 4)])
    with tk.Checkpointer(fill(root, [0, 1]), weights(), keep=1, start_over=True) as ckpt:
        ckpt.save(2).result()
        shutil.rmtree(root / "checkpoint_2")
        (other / "checkpoint_2").rename(root / "checkpoint_2")
        ckpt.save(3).result()
        (other / "checkpoint_4").rename(root / "checkpoint_4")
        assert ckpt.save().result().step == 5

    assert steps(root) == [2, 4, 5]


@pytest.mark.usefixtures("all_roots_are_large")
def test_a_mirror_gets_the_tagged_checkpoints_that_the_writer_no_longer_remembers(root, tmp_path):
    fill(root, [{"step": step, "tag": "kept"} for step in range(12)], keep=1, mirror=tmp_path / "mirror")

    assert steps(tmp_path / "mirror") == list(range(12))


@pytest.mark.filterwarnings("ignore:.*(has NaN|passed over)")
def test_damage_to_one_copy_does_not_keep_pruning_from_counting_on_the_other(root):
    fill(root, [3])
    shutil.copytree(root / "checkpoint_3", root / "checkpoint_9")
    next(root.glob("checkpoint_9/*.safetensors")).unlink()
    fill(root, [{"step": 4, "weight": float("nan")}], keep=1)

    assert resumed(root) == 3
