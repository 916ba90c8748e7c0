"""`tag` and `rm`, alone and beside a run that saves and prunes."""

import itertools
import json
import os
import shutil
import signal
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import tensorkeep as tk
from tensorkeep.engine.write.reuse import Reuse
from tensorkeep.run import folder, pruning, tagging
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.local import LocalStore
from tests.children import PATIENCE, child, receive
from tests.roots import contents, file_of, fill, resumed, steps, weights
from tests.run.mirrors import arrived, lora, save
from tests.run.nodes import before_commit, stalled_writer
from tests.training import assert_same, flip


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.server)])
def place(request, root):
    return request.getfixturevalue("s3_root") if request.param == "bucket" else str(root)


def tags(root):
    return {checkpoint.step: checkpoint.tag for checkpoint in tk.checkpoints(root)}


@contextmanager
def once_before(owner, name, action, when=lambda *_: True):
    """Yields a list, which gets what `action` returns just before the first fitting call of that function."""
    real, results, is_due = getattr(owner, name), [], [True]

    def late(*arguments, **options):
        if is_due and when(*arguments):
            is_due.clear()
            results.append(action())
        return real(*arguments, **options)

    with mock.patch.object(owner, name, late):
        yield results


def test_a_tag_changes_only_that_field_and_is_found_by_a_restore(run, root):
    fill(root, [{"step": 1, "metrics": {"loss": 0.5}}, 2])
    before = contents(root)
    assert run("tag", root, "loss:min", "naïve / best", "--json").data["tag"] == "naïve / best"
    after, name = contents(root), "checkpoint_1/manifest.json"
    old, new = json.loads(before.pop(name)), json.loads(after.pop(name))
    assert before == after and {key for key in new if new[key] != old[key]} == {"tag", "checksum"}
    assert (resumed(root, "naïve / best"), resumed(root)) == (1, 2)


def test_a_tag_is_replaced_only_by_force(run, place):
    fill(place, [{"step": 1, "tag": "a"}, {"step": 2, "tag": "b"}])
    assert run("tag", place, 1, "a").code == 0
    refused = run("tag", place, 1, "b")
    assert (refused.code, tags(place)) == (1, {1: "a", 2: "b"}) and "--force" in refused.err
    assert "the newest, which is checkpoint_2" in run("tag", place, 1, "b", "--force").err
    assert tags(place) == {1: "b", 2: "b"}
    assert "checkpoint_1, checkpoint_2 have this tag" in run("tag", place, "checkpoint_2/", "b").err


def test_a_running_job_keeps_what_is_tagged_behind_its_back(run, place):
    with tk.Checkpointer(place, state := weights(), keep=3) as ckpt:
        for step in range(1, 7):
            save(ckpt, state, step)
            if step == 3:
                assert run("tag", place, 1, "old").code == run("tag", place, 3, "newest").code == 0
        save(ckpt, state, 7)
    assert steps(place) == [1, 3, 5, 6, 7] and resumed(place, "old") == 1


def test_a_tag_wins_against_a_pruner_that_has_decided_but_not_begun(run, place):
    fill(place, [1])
    with once_before(pruning, "delete", lambda: run("tag", place, 1, "late").code) as codes:
        fill(place, [2], keep=1)
    assert codes == [0] and resumed(place, "late") == 1


def test_a_tag_is_refused_once_the_pruner_has_begun(run, place):
    fill(place, [1])
    with once_before(folder, "_delete_spares", lambda: run("tag", place, 1, "late")) as results:
        fill(place, [2], keep=1)
    assert results[0].code == 1 and "is being deleted" in results[0].err
    assert place_at(place).store.list().folders == ["checkpoint_2"]


def test_a_pruner_leaves_a_checkpoint_that_is_being_tagged(run, place):
    fill(place, [1])
    with once_before(type(place_at(place).store), "commit", lambda: fill(place, [2], keep=1)) as saved:
        assert run("tag", place, 1, "slow").code == 0
    assert saved and tags(place) == {1: "slow", 2: None}


@contextmanager
def held_on_another_node(work, owner, name):
    """Locks work between the nodes. `work` stands before its first call of that function until the block ends."""

    def held(pipe):
        with (
            mock.patch("socket.gethostname", lambda: "other"),
            once_before(owner, name, lambda: (pipe.send("begun"), pipe.recv())),
        ):
            work()
        pipe.send("done")

    with child(held) as (_, pipe):
        assert receive(pipe) == "begun"
        yield
        pipe.send("go")
        assert receive(pipe) == "done"


def test_a_pruner_on_another_node_is_not_taken_for_dead(run, root):
    fill(root, [1])
    with held_on_another_node(lambda: fill(root, [2], keep=1), folder, "_delete_spares"):
        refused = run("tag", root, 1, "late")
        tk.save(weights(7), root / "checkpoint_1")
    assert refused.code == 1 and "on other" in refused.err
    assert tk.load(root, which=1)["w"].tolist() == [7] * 8


def test_a_tagger_on_another_node_is_not_taken_for_dead(root):
    fill(root, [1])
    with held_on_another_node(lambda: tag_directly(root, 1, "slow"), LocalStore, "commit"):
        fill(root, [2], keep=1)
    assert resumed(root, "slow") == 1


def test_rm_on_another_node_does_not_take_the_step_that_is_saved_again(run, root):
    fill(root, [1, 2])
    with held_on_another_node(lambda: run("rm", root, 1), folder, "_delete_spares"):
        fill(root, [1], keep=1)
    assert resumed(root) == 1


def test_rm_does_not_take_a_save_on_another_node_for_dead(run, root):
    fill(root, [1, 2])
    with held_on_another_node(lambda: fill(root, [1]), LocalStore, "commit"):
        assert run("rm", root, 1).code == 1
    assert resumed(root) == 1


def tag_directly(root, step, name):
    store = place_at(root).store.child(f"checkpoint_{step}")
    return tagging.tag(store, json.loads(store.get("manifest.json", 1 << 20))["attempt"], name)


def test_a_save_of_the_same_step_goes_first_and_loses_no_tag(run, place):
    fill(place, [1])
    results = []
    with before_commit(lambda: results.append(run("tag", place, 1, "early"))):
        fill(place, [{"step": 1, "weight": 5}])
    assert results[0].code == 1 and "is being written" in results[0].err

    with once_before(type(place_at(place).store), "commit", lambda: fill(place, [{"step": 1, "weight": 6}])):
        assert run("tag", place, 1, "overtaken").code == 1
    assert tags(place) == {1: None} and tk.load(place)["w"].tolist() == [6] * 8

    # The save has read the folder, and has yet to put its draft.
    with once_before(type(place_at(place).store), "announce", lambda: run("tag", place, 1, "kept").code) as codes:
        fill(place, [1])
    assert codes == [0] and resumed(place, "kept") == 1


@pytest.mark.server
def test_a_slow_tag_does_not_stop_a_save_of_the_same_step_in_a_bucket(s3_root):
    kind, has_looked, may_go, errors = type(place_at(s3_root).store), threading.Event(), threading.Event(), []

    def tag():
        with pytest.raises(tk.StorageError, match="is being written") as caught:
            tag_directly(s3_root, 1, "slow")
        errors.append(caught.value)

    fill(s3_root, [1])
    with once_before(kind, "commit", lambda: (has_looked.set(), may_go.wait(PATIENCE))):
        (tagger := threading.Thread(target=tag)).start()
        assert has_looked.wait(PATIENCE)
        with once_before(kind, "commit", lambda: (may_go.set(), tagger.join())):
            fill(s3_root, [{"step": 1, "weight": 5}])
    assert errors and tk.load(s3_root)["w"].tolist() == [5] * 8


def test_each_acknowledged_tag_outlives_a_job_that_prunes_as_fast_as_it_can(run, root):
    def train(pipe):
        with tk.Checkpointer(root, state := weights(), keep=1) as ckpt:
            for step in itertools.count(1):
                save(ckpt, state, step)
                if step == 1:
                    pipe.send("begun")
                if pipe.poll():
                    break
        pipe.send(step)
        threading.Event().wait(PATIENCE)

    acknowledged = set()
    with child(train) as (_, pipe):
        assert receive(pipe) == "begun"
        while len(acknowledged) < 15:
            if (step := steps(root)[-1]) not in acknowledged and run("tag", root, step, f"t{step}").code == 0:
                acknowledged.add(step)
        pipe.send("stop")
        last = receive(pipe)
    assert {resumed(root, f"t{step}") for step in acknowledged} == acknowledged and resumed(root) == last


@pytest.mark.parametrize("command", ["tag", "rm"])
def test_a_kill_at_any_change_leaves_the_checkpoint_whole_or_gone(run, tmp_path, command):
    original, outcomes = fill(tmp_path / "original", [1, 2]), set()
    for fatal in itertools.count():
        root = shutil.copytree(original, tmp_path / str(fatal))

        def work(_, root=root, fatal=fatal):
            calls = itertools.count()

            def mortal(real):
                return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == fatal else real(*a, **k)

            with mock.patch.multiple(os, **{n: mortal(getattr(os, n)) for n in ("open", "replace", "unlink", "rmdir")}):
                run(command, root, 1, *["mine"] * (command == "tag"))

        with child(work) as (process, _):
            process.join(PATIENCE)
        outcomes.add((found := tags(root)).get(1, "gone"))
        assert all(tk.load(root, which=step)["w"].tolist() == [step] * 8 for step in found) and 2 in found
        fill(root, [3], keep=1)
        assert sorted(os.listdir(root)) == ["checkpoint_1"] * (found.get(1) == "mine") + ["checkpoint_3"]
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert outcomes == {None, "mine" if command == "tag" else "gone"}


def test_a_tag_is_refused_beside_a_job_of_an_older_version(run, root):
    sample = next((Path(__file__).parents[1] / "released/version-1").rglob("manifest.json")).parent
    shutil.copytree(sample, root / "checkpoint_1")
    unlock = LocalStore(root).lock()
    refused = run("tag", root, "checkpoint_1", "mine", "--force")
    unlock()
    assert refused.code == 1 and "older tensorkeep" in refused.err
    assert run("tag", root, "checkpoint_1", "mine", "--force").code == 0 and tk.open(root).tag == "mine"
    assert run("verify", root).code == 0


@pytest.mark.server
def test_a_tag_in_a_bucket_warns_of_a_job_of_an_older_version(run, s3_root):
    sample = next((Path(__file__).parents[1] / "released/version-1").rglob("manifest.json")).parent
    for file in sample.iterdir():
        place_at(f"{s3_root}/checkpoint_1").store.put(file.name, file.read_bytes())
    warned = run("tag", s3_root, "checkpoint_1", "mine", "--force")
    assert (warned.code, tk.open(s3_root).tag) == (0, "mine") and "older tensorkeep" in warned.err
    assert run("tag", fill(f"{s3_root}-new", [1]), 1, "mine").err == ""


@pytest.mark.parametrize("name", ["2", "loss:min", "tag:a", "best", "latest", "two words", "最良"])
def test_any_text_is_a_tag_and_a_note_says_how_to_ask_for_it(run, root, name):
    fill(root, [1, {"step": 2, "metrics": {"loss": 0}}, 3])
    note = run("tag", root, 1, name).err
    assert bool(note) == (name in ("2", "loss:min", "tag:a")) and resumed(root, name) == 1
    assert run("rm", root, note.split("'")[1] if note else name, "--force").code == 0 and steps(root) == [2, 3]


def test_a_copy_of_a_checkpoint_is_still_known_as_one_after_a_tag(run, root, tmp_path):
    fill(root, [1])
    shutil.copytree(root / "checkpoint_1", root / "checkpoint_001")
    shutil.copytree(root, source := tmp_path / "source", ignore=shutil.ignore_patterns("checkpoint_001"))
    assert run("tag", root, "checkpoint_001", "a").code == 0
    assert tk.open(root, which="a").tag == "a"

    (linked := tmp_path / "linked").mkdir(), (linked / "checkpoint_1").symlink_to(root / "checkpoint_001")
    assert run("copy", source, linked).code == 0 and tags(linked) == {1: "a"}

    flip(file_of(root, "checkpoint_001/*.safetensors"))
    with pytest.warns(tk.CheckpointWarning, match="passed over"):
        assert resumed(root, "a") == 1


def test_the_mirror_keeps_what_is_tagged_in_the_root_and_the_reverse(run, root, tmp_path):
    mirror = tmp_path / "mirror"
    with tk.Checkpointer(root, state := weights(), keep=1, mirror=mirror) as ckpt:
        for step, tagged in [(1, root), (2, mirror)]:
            save(ckpt, state, step), arrived(mirror, step)
            ckpt._destination.uploader.drain()
            assert run("tag", tagged, step, tagged.name).code == 0
        save(ckpt, state, 3)
    assert (tags(root), tags(mirror)) == ({1: "run", 3: None}, {1: "run", 2: "mirror", 3: None})


def test_the_next_run_and_a_copy_pass_a_tag_on_and_take_none_away(run, root, tmp_path):
    mirror, copy = tmp_path / "mirror", tmp_path / "copy"
    fill(root, [1], mirror=mirror), fill(root, [2], mirror=mirror), run("copy", root, copy)
    assert [run("tag", *words).code for words in [(root, 1, "a"), (mirror, 2, "b"), (copy, 2, "c")]] == [0] * 3
    with tk.Checkpointer(root, weights(), mirror=mirror) as ckpt:
        assert ckpt.restore("b").step == 2
    assert run("copy", root, copy).code == 0
    assert (tags(mirror), tags(copy)) == ({1: "a", 2: "b"}, {1: "a", 2: "c"})


def test_a_copy_keeps_a_tag_that_comes_after_its_first_look(run, place, tmp_path):
    source = fill(tmp_path / "source", [1])
    run("copy", source, place)
    with once_before(type(place_at(place).store), "announce", lambda: tag_directly(place, 1, "late")) as tagged:
        assert run("copy", source, place).code == 0
    assert tagged and tags(place) == {1: "late"}


def test_a_tag_is_refused_for_a_checkpoint_that_lacks_a_file(run, root):
    file_of(fill(root, [1]), "checkpoint_1/*.safetensors").unlink()
    refused = run("tag", root, 1, "a")
    assert (refused.code, tags(root)) == (1, {1: None}) and "incomplete" in refused.err


def test_rm_deletes_one_checkpoint_and_needs_force_for_the_tagged_and_the_last(run, place):
    fill(place, [1, 2, {"step": 3, "tag": "a"}, 4])
    assert run("rm", place, 2, "--json").data["step"] == 2
    for which, why in [("a", "has the tag 'a'"), (3, "has the tag 'a'"), (4, "is the last")]:
        refused = run("rm", place, which)
        assert refused.code == 1 and why in refused.err
    assert steps(place) == [1, 3, 4]
    assert [run("rm", place, which, "--force").code for which in ("a", "checkpoint_4")] == [0, 0]
    assert place_at(place).store.list().folders == ["checkpoint_1"] and resumed(place) == 1


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_rm_counts_on_no_newer_checkpoint_that_has_nan_or_lacks_a_file(run, root):
    fill(root, [1, 2, {"step": 3, "weight": float("nan")}])
    file_of(root, "checkpoint_2/*.safetensors").unlink()
    assert (run("rm", root, 1).code, steps(root)) == (1, [1, 2, 3])


def test_rm_takes_a_damaged_manifest_by_force_and_leaves_the_users_files(run, root):
    fill(root, [1, 2, 3])
    flip(root / "checkpoint_1/manifest.json"), (root / "checkpoint_2/manifest.json").unlink()
    (root / "checkpoint_1/eval.json").write_text("{}")
    assert [run("rm", root, step).code for step in (1, 2)] == [1, 1]
    assert "eval.json" in run("rm", root, 1, "--force").err and run("rm", root, 2, "--force").code == 0
    assert os.listdir(root / "checkpoint_1") == ["eval.json"] and not (root / "checkpoint_2").exists()


def test_rm_leaves_a_damaged_step_that_is_saved_again_meanwhile(run, root):
    flip(fill(root, [1, 2]) / "checkpoint_1/manifest.json")
    with once_before(folder, "delete", lambda: fill(root, [1])), warnings.catch_warnings(action="ignore"):
        assert run("rm", root, 1, "--force").code == 1
    assert resumed(root) == 1


def test_rm_beside_a_job_leaves_what_shares_its_files_whole(run, place):
    for step, state in lora(place, 4, keep=3):
        if step == 2:
            assert run("ls", place, "--json").data[1]["shared"] > 0 and run("rm", place, 1).code == 0
        assert_same(tk.load(place)["base"].data, state["base"].data)
    assert steps(place) == [2, 3, 4] and run("verify", place).code == 0


def test_rm_of_what_a_save_is_about_to_share_is_refused_on_a_disk_and_harmless_in_a_bucket(run, place):
    with once_before(Reuse, "_share", lambda: run("rm", place, 1, "--force")) as results:
        *_, (_, state) = lora(place, 2)
    is_bucket = "://" in place
    assert (results[0].code, steps(place)) == ((0, [2]) if is_bucket else (1, [1, 2]))
    assert is_bucket or "locked by another writer" in results[0].err
    assert_same(tk.load(place)["base"].data, state["base"].data)


def test_rm_leaves_a_checkpoint_that_is_tagged_or_saved_meanwhile(run, root):
    fill(root, [1, 2, 3])
    with once_before(LocalStore, "lock", lambda: tag_directly(root, 1, "late")):
        assert run("rm", root, 1).code == 1
    with stalled_writer(root, 2):
        assert run("rm", root, 2).code == 1
    assert tags(root) == {1: "late", 2: None, 3: None}


def test_nothing_is_changed_through_a_link(run, root, tmp_path):
    before = contents(other := fill(tmp_path / "other", [1]))
    root.mkdir(), (root / "checkpoint_1").symlink_to(other / "checkpoint_1"), fill(root, [2])
    assert (run("tag", root, 1, "a").code, run("rm", root, 1).code) == (1, 0)
    assert steps(root) == [2] and contents(other) == before


def test_misuse_changes_nothing(run, root, tmp_path, serve):
    fill(root, [{"step": 1, "tag": "twice"}, {"step": 2, "tag": "twice"}, 3])
    tk.save(weights(), tmp_path / "named/checkpoint-1", step=1)
    before = contents(tmp_path)
    for code, why, *words in [
        (2, "It has steps 3", "rm", root, 4),
        (2, "checkpoint_1, checkpoint_2", "rm", root, "twice", "--force"),
        (2, "no checkpoint with the tag", "rm", root, "../run", "--force"),
        (2, "A tag is text", "tag", root, 3, ""),
        (2, "is one checkpoint", "rm", root / "checkpoint_3", 3, "--force"),
        (2, "is no root", "rm", tmp_path / "named", 1, "--force"),
        (2, "is no root", "tag", tmp_path / "named", 1, "a"),
        (2, "no checkpoint at", "tag", tmp_path / "typo", 1, "a"),
        (1, "read-only", "tag", serve(root).url, 3, "a"),
    ]:
        result = run(*words)
        assert result.code == code and why in result.err, words
    assert contents(tmp_path) == before
