import os

from tensorkeep.peers.replicas.folder import NodeFolder
from tensorkeep.storage.local import LocalStore


def test_before_any_commit_a_node_syncs_the_name_of_the_checkpoints_folder_too(root, monkeypatch):
    (root / "checkpoint_1").mkdir(parents=True)
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.append(os.fstat(descriptor).st_ino), fsync(descriptor)))
    NodeFolder(LocalStore(root), None, reuse=False).sync_way("checkpoint_1")
    assert {root.stat().st_ino, root.parent.stat().st_ino} <= set(synced)
