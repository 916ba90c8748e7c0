"""Local files on disks, and on mounts that take less than a disk does."""

import errno
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorkeep as tk
from tensorkeep.errors import NotFoundError, StorageError
from tensorkeep.storage import files
from tensorkeep.storage.local import LocalStore
from tests.storage.drive import MIB, noise, read, write
from tests.training import assert_same


def fail_with(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture
def sequential(rclone_mount):
    with pytest.raises(OSError), open(rclone_mount / "probe", "wb", buffering=0) as file:
        file.truncate(MIB)
    (rclone_mount / "probe").unlink(missing_ok=True)
    return rclone_mount


@pytest.mark.server
@pytest.mark.parametrize("options", [{}, {"compress": True}, {"staging_limit": 32 * MIB}], ids=str)
def test_a_run_resumes_from_a_mount_that_takes_only_sequential_writes(sequential, options):
    state = {"large": torch.randn(9_000_000), "small": torch.arange(5)}
    with tk.Checkpointer(sequential / "run", state, keep=1, **options) as ckpt:
        for step in (1, 2):
            state["large"] += 1
            ckpt.save(step)

    assert [found.step for found in tk.checkpoints(sequential / "run")] == [2]
    assert_same(tk.load(sequential / "run"), state)


@pytest.mark.server
def test_what_is_saved_through_one_mount_of_a_bucket_loads_through_another(s3fs_mounts):
    state = {"weight": torch.randn(3_000_000)}

    tk.save(state, s3fs_mounts[0] / "saved")

    assert_same(tk.load(s3fs_mounts[1] / "saved"), state)


@pytest.mark.server
def test_abort_wakes_a_block_that_waits_for_its_turn(sequential):
    writer = LocalStore(sequential).create("file", 4 * MIB)

    with ThreadPoolExecutor(1) as pool:
        out_of_turn = pool.submit(writer.write, 2 * MIB, memoryview(noise(MIB)))
        writer.write(0, memoryview(noise(MIB)))
        writer.abort()
        assert "given up" in str(out_of_turn.exception())


def test_a_disk_takes_a_block_without_waiting_for_the_one_before(tmp_path):
    writer = LocalStore(tmp_path).create("file", 2 * MIB)

    for offset in (MIB, 0):
        writer.write(offset, memoryview(noise(2 * MIB)[offset : offset + MIB]))
    writer.finish()

    assert (tmp_path / "file").read_bytes() == noise(2 * MIB)


@pytest.mark.parametrize("call", ["fsync", "close"])
def test_an_error_that_shows_only_at_the_end_fails_the_file(tmp_path, monkeypatch, call):
    class FullAtClose(io.FileIO):
        def close(self):
            if not self.closed:
                super().close()
                fail_with(errno.EDQUOT)()

    if call == "fsync":
        monkeypatch.setattr(os, "fsync", fail_with(errno.EDQUOT))
    else:
        monkeypatch.setattr(io, "FileIO", FullAtClose)

    with pytest.raises(StorageError, match="quota"):
        write(LocalStore(tmp_path), "file", noise(100))


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOSYS, errno.ENOTSUP])
def test_a_mount_without_fsync_takes_a_checkpoint(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", fail_with(number))

    tk.save({"step": 3}, tmp_path / "saved")

    assert tk.load(tmp_path / "saved") == {"step": 3}


@pytest.mark.parametrize(("owner", "call"), [(io, "FileIO"), (files.LocalReader, "read_buffered")])
def test_a_stale_handle_is_a_missing_file(tmp_path, monkeypatch, owner, call):
    (tmp_path / "file").write_bytes(b"data")
    monkeypatch.setattr(owner, call, fail_with(errno.ESTALE))

    with pytest.raises(NotFoundError, match="Stale"):
        read(LocalStore(tmp_path), "file", 0, 4)
    with pytest.raises(NotFoundError, match="Stale"):
        LocalStore(tmp_path).get("file", 4)
