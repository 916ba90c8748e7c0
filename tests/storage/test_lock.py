"""The lock of a folder, and what is known of the locks of the file system under it."""

import errno
import fcntl
import os
import socket
import stat

import pytest

import tensorkeep as tk
from tensorkeep.storage import lock
from tensorkeep.storage.mounts import Locks, locks_in
from tests.children import in_child
from tests.roots import fill, resumed, weights

MOUNTS = r"""22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
30 22 0:40 / /home rw - nfs4 head:/home rw,vers=4.2,hard,local_lock=none,addr=10.0.0.1
31 22 0:41 / /data rw - nfs head:/data rw,vers=3,nolock,local_lock=all
32 22 0:42 / /lustre/a rw - lustre 10.0.0.2@tcp:/a rw,flock,lazystatfs
33 22 0:43 / /lustre/b rw - lustre 10.0.0.2@tcp:/b rw,localflock,lazystatfs
34 30 0:44 / /home/my\040bucket rw - fuse.s3fs s3fs rw,user_id=0
35 22 0:45 / /mnt/s3 rw - fuse mountpoint-s3 rw,user_id=0
36 22 0:46 / /gpfs rw - gpfs gpfs0 rw"""


@pytest.mark.parametrize(
    ("path", "locks"),
    [
        ("/database/run", Locks.SHARED),
        ("/home/run", Locks.SHARED),
        ("/data/run", Locks.UNKNOWN),
        ("/lustre/a", Locks.SHARED),
        ("/lustre/b/run", Locks.UNKNOWN),
        ("/home/my bucket/run", Locks.NONE),
        ("/mnt/s3/run", Locks.NONE),
        ("/gpfs/run", Locks.UNKNOWN),
    ],
)
def test_a_lock_counts_as_seen_by_all_only_where_the_mount_says_so(path, locks):
    assert locks_in(MOUNTS, path) is locks


def test_a_writer_on_another_node_is_kept_out_though_locks_on_folders_are_local(root):
    def second_writer():
        flock = fcntl.flock
        fcntl.flock = lambda descriptor, how: stat.S_ISDIR(os.fstat(descriptor).st_mode) or flock(descriptor, how)
        with pytest.raises(tk.StorageError) as caught:
            fill(root, [2])
        return str(caught.value)

    with tk.Checkpointer(root, weights(1)) as ckpt:
        ckpt.save(1).result()
        assert f"locked by another writer, process {os.getpid()} on {socket.gethostname()}" in in_child(second_writer)
    assert os.listdir(root) == ["checkpoint_1"]


def test_the_first_release_which_locks_the_folder_itself_and_this_one_keep_each_other_out(root):
    folder = os.open(fill(root, [1]), os.O_RDONLY)
    try:
        with tk.Checkpointer(root, weights(2), start_over=True) as ckpt, pytest.raises(BlockingIOError):
            ckpt.save(2).result()
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(tk.StorageError, match=f"locked by another writer, process {os.getpid()} on "):
            fill(root, [3])
    finally:
        os.close(folder)


def test_the_file_that_a_killed_writer_has_left_keeps_nobody_out_and_goes(root):
    (fill(root, [1]) / lock.NAME).write_text("process 1234567 on a-node-with-a-long-name\n")
    with tk.Checkpointer(root, weights(2), start_over=True) as ckpt:
        ckpt.save(2).result()
        assert (root / lock.NAME).read_text() == f"process {os.getpid()} on {socket.gethostname()}\n"
    assert sorted(os.listdir(root)) == ["checkpoint_1", "checkpoint_2"]


@pytest.mark.parametrize("number", [524, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_that_refuses_locks_takes_a_run_and_is_not_taken_for_locked(root, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with tk.Checkpointer(root, weights(1)) as ckpt:
        ckpt.save(1).result()
        assert not lock.is_exclusive(root)
    assert resumed(fill(root, [2], keep=1)) == 2 and os.listdir(root) == ["checkpoint_2"]
