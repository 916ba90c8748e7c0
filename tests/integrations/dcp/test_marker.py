"""`.metadata`, by which frameworks find a checkpoint."""

import errno
import pickletools
import shutil
from unittest import mock

import pytest
import torch.distributed.checkpoint as torchs
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.integrations import dcp
from tensorkeep.storage.local import LocalStore
from tests.integrations.dcp.test_calls import loaded, weights
from tests.minio import minio, s3_root  # noqa: F401
from tests.training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def command(*words):
    done = CliRunner().invoke(app, list(map(str, words)))
    assert done.exit_code == 0, done.output


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_it_is_written_only_after_the_commit(root):
    seen, commit = [], LocalStore.commit

    def watched(*args, **kwargs):
        commit(*args, **kwargs)
        seen.extend(names(root))

    with mock.patch.object(LocalStore, "commit", watched):
        dcp.async_save(weights(), checkpoint_id=root).result()
    assert names(root) - set(seen) == {".metadata"}


def test_a_save_that_cannot_write_it_fails_and_the_next_mends_that(root):
    put = LocalStore.put

    def full(store, name, data):
        if name == ".metadata":
            put(store, name, data[:5])
            raise tk.StorageError(errno.ENOSPC, "No space left on device")
        put(store, name, data)

    with mock.patch.object(LocalStore, "put", full), pytest.raises(tk.StorageError, match="No space"):
        dcp.save(weights(), checkpoint_id=root)
    assert loaded(root) == 1
    dcp.save(weights(2.0), checkpoint_id=root)
    assert b"written by tensorkeep" in (root / ".metadata").read_bytes()


def test_dcps_reader_fails_on_it_with_advice_that_works_and_runs_nothing(root, tmp_path):
    dcp.save(weights(), checkpoint_id=root)
    with pytest.raises(torchs.CheckpointException, match=r"written by tensorkeep.*tensorkeep export --to dcp"):
        torchs.load(weights(), checkpoint_id=root)
    with pytest.raises(ValueError, match="could not convert"):
        next(pickletools.genops((root / ".metadata").read_bytes()))
    command("export", root, tmp_path / "exported", "--to", "dcp")
    torchs.load(state := weights(0.0), checkpoint_id=tmp_path / "exported")
    assert_same(state, weights())


@pytest.mark.parametrize("writer", [dcp, torchs], ids=["ours", "DCP's"])
def test_a_save_replaces_the_checkpoint_and_leaves_other_files_unless_it_may_not_overwrite(root, writer):
    writer.save(weights(), checkpoint_id=root)
    (root / "config.json").write_text("{}")
    with pytest.raises(tk.StorageError, match="overwrite=False"):
        dcp.save(weights(2.0), storage_writer=dcp.FileSystemWriter(root, overwrite=False))
    with pytest.raises(tk.UnsupportedError):
        dcp.save({"w": object()}, checkpoint_id=root)
    assert loaded(root) == 1
    dcp.save(weights(3.0), checkpoint_id=root)
    assert loaded(root) == 3 and len(names(root)) == 5 and "config.json" in names(root)
    assert b"written by tensorkeep" in (root / ".metadata").read_bytes()


@pytest.mark.parametrize(("deleted", "value"), [("manifest.json", 2), (".metadata", 1)])
def test_a_folder_that_dcp_has_saved_to_as_well_is_refused_until_one_is_chosen(root, deleted, value):
    dcp.save(weights(), checkpoint_id=root)
    with pytest.warns(UserWarning, match="existing checkpoint"):
        torchs.save(weights(2.0), checkpoint_id=root)
    with pytest.raises(tk.MismatchError, match="holds both"):
        loaded(root)
    (root / deleted).unlink()
    assert loaded(root) == value


def test_dcps_checkpoint_stays_readable_until_ours_has_replaced_it(root, tmp_path):
    commit = LocalStore.commit

    def copied_first(*args, **kwargs):
        shutil.copytree(root, tmp_path / "as a kill would leave it")
        commit(*args, **kwargs)

    torchs.save(weights(), checkpoint_id=root)
    with mock.patch.object(LocalStore, "commit", copied_first):
        dcp.save(weights(2.0), checkpoint_id=root)
    assert (loaded(tmp_path / "as a kill would leave it"), loaded(root)) == (1, 2)


def test_a_root_is_refused(root):
    with tk.Checkpointer(root, weights()) as checkpointer:
        checkpointer.save(1)
    with pytest.raises(tk.StorageError, match="is a root"):
        dcp.save(weights(2.0), checkpoint_id=root)
    assert loaded(root) == 1


def test_pruning_deletes_it_before_the_manifest_and_leaves_anyone_elses(root):
    for step in (1, 2, 3):
        dcp.save(weights(float(step)), checkpoint_id=root / f"checkpoint_{step}")
    (root / "checkpoint_2/.metadata").write_text("mine")
    with mock.patch.object(LocalStore, "delete", autospec=True, side_effect=LocalStore.delete) as delete:
        command("prune", root, "--keep", "1")
    order = [
        name for call in delete.call_args_list if call.args[0].path.name == "checkpoint_1" for name in call.args[1]
    ]
    assert order[:2] == [".metadata", "manifest.json"]
    assert names(root) - {".lock"} == {"checkpoint_2", "checkpoint_3"} and names(root / "checkpoint_2") == {".metadata"}


def test_a_copy_has_it_also_by_way_of_a_bucket(s3_root, root):  # noqa: F811
    dcp.save(weights(), checkpoint_id=f"{s3_root}/step-1")
    dcp.async_save(weights(2.0), checkpoint_id=f"{s3_root}/step-1")
    assert loaded(f"{s3_root}/step-1") == 2
    command("copy", f"{s3_root}/step-1", root)
    assert ".metadata" in names(root) and loaded(root) == 2
