"""What every store promises. A new one joins the `store` fixture, or `reading` if it is read-only."""

from contextlib import closing

import pytest
import torch

import tensorkeep as tk
from tensorkeep.errors import CorruptError, NotFoundError, StorageError
from tensorkeep.peers.leases import OpenCheckpoint
from tensorkeep.peers.replicas.copies import CheckpointCopies
from tensorkeep.peers.replicas.stores import NodeStore
from tensorkeep.peers.served import RootServer
from tensorkeep.run.history import read_manifest
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import committable, writable
from tests.storage.drive import MIB, commit, noise, read, write

BUCKETS = [pytest.param(scheme, marks=pytest.mark.server) for scheme in ("s3", "az")]


@pytest.fixture(params=["local", *BUCKETS])
def store(request, tmp_path):
    kind = request.param
    return place_at(tmp_path / "run" if kind == "local" else request.getfixturevalue(f"{kind}_root")).store


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The data file of a checkpoint, since a peer shows no other files."""
    folder = tmp_path_factory.mktemp("root") / "checkpoint_1"
    tk.save({"noise": torch.frombuffer(bytearray(noise(2 * MIB + 7)), dtype=torch.uint8)}, folder)
    return max(folder.iterdir(), key=lambda file: file.stat().st_size)


@pytest.fixture(params=["local", *BUCKETS, "peer", "leased", "copies", "node"])
def reading(request, saved, tmp_path):
    """Each kind of store, with the file `saved` in it."""
    local, empty = LocalStore(saved.parent), LocalStore(tmp_path)
    if request.param in ("s3", "az"):
        remote = place_at(request.getfixturevalue(f"{request.param}_root")).store
        remote.put(saved.name, saved.read_bytes())
        yield remote
    elif request.param == "peer":
        with closing(RootServer(LocalStore(saved.parent.parent), "127.0.0.1", 0, lease=60)) as server:
            yield place_at(server.url).store.child(saved.parent.name)
    elif request.param == "leased":
        with closing(OpenCheckpoint(local, read_manifest(local))) as opened:
            yield opened
    else:
        others = {"copies": CheckpointCopies(empty, [local]), "node": NodeStore(local, [empty], None)}
        yield others.get(request.param, local)


def test_a_file_is_listed_and_read_whole(reading, saved):
    assert saved.name in reading.list().files
    assert reading.get(saved.name, 3 * MIB) == saved.read_bytes()
    assert reading.threads >= 1 and reading.request.bit_count() == 1


def test_a_read_gives_its_range_and_stops_at_the_end(reading, saved):
    data = saved.read_bytes()
    ranges = [(0, 1), (4095, 2), (5, MIB), (0, len(data)), (len(data) - 7, 99), (len(data), 1), (9 * MIB, 5), (3, 0)]

    for offset, length in ranges:
        assert read(reading, saved.name, offset, length) == data[offset : offset + length]


def test_a_missing_file_is_not_found(reading, saved):
    absent = f"{saved.name[:16]}-7.index"

    with pytest.raises(NotFoundError, match=absent):
        reading.get(absent, 10)
    with pytest.raises(NotFoundError, match=absent):
        reading.open(absent)


def test_a_file_over_the_limit_is_refused(reading, saved):
    size = saved.stat().st_size

    with pytest.raises(CorruptError, match=f"{size} bytes"):
        reading.get(saved.name, size - 1)


def test_a_store_allows_the_changes_of_its_kind_and_refuses_the_others(reading, request):
    kind = request.node.callspec.params["reading"]

    for narrow, able in ((writable, {"local", "s3", "az", "node"}), (committable, {"local", "s3", "az"})):
        if kind in able:
            assert narrow(reading) is reading
        else:
            with pytest.raises(StorageError, match="read-only"):
                narrow(reading)


def contents(store):
    return tuple(map(sorted, store.list()))


def test_a_folder_that_is_not_there_is_empty(store):
    assert contents(store) == ([], [])


def test_a_listing_has_only_what_is_directly_inside(store):
    store.put("notes.txt", b"a")
    store.child("one").put("file", b"b")
    store.child("one").child("deep").put("file", b"c")
    store.child("one0").put("other", b"d")

    assert contents(store) == (["notes.txt"], ["one", "one0"])
    assert contents(store.child("one")) == (["file"], ["deep"])


@pytest.mark.parametrize("name", ["my run", "é日本", "a[1]*", "~x", "50%20", "#1?", "a+b&c=d"])
def test_names_are_taken_literally(store, name):
    # Large enough to go the way of a data file.
    store.child(name).put(name, data := noise(MIB))

    assert contents(store) == ([], [name])
    assert contents(store.child(name)) == ([name], [])
    assert place_at(f"{store.location}/{name}/").store.get(name, MIB) == data


@pytest.mark.parametrize(
    ("size", "block"),
    [
        (0, MIB),
        (1, MIB),
        (MIB + 5, 4096),
        (8 * MIB, 8 * MIB),
        (8 * MIB + 1, 8 * MIB),
        (17 * MIB + 3, 3 * MIB),
        (17 * MIB, MIB // 16),
    ],
)
def test_blocks_from_four_threads_make_the_file(store, size, block):
    data = noise(size)

    write(store, "file", data, block)

    assert store.open("file").size == size
    assert store.get("file", size) == data


@pytest.mark.parametrize("announced", [2 * MIB, 20 * MIB])
def test_a_file_may_come_out_shorter_than_announced(store, announced):
    writer = store.create("file", announced)
    writer.write(0, memoryview(bytearray(noise(1000))))

    writer.finish(1000)

    assert store.get("file", announced) == noise(1000)


def test_a_commit_creates_and_replaces_and_leaves_no_draft(store):
    commit(store, b"first")
    assert store.get("manifest.json", 99) == b"first"

    commit(store, b"second", replaces=b"first")
    assert store.get("manifest.json", 99) == b"second"
    assert contents(store) == (["manifest.json"], [])


def test_a_commit_takes_away_the_draft_that_marked_its_save(store):
    attempt = "0123456789abcdef"
    store.put(f"{attempt}.draft", b"")
    store.commit("manifest.json", b"first", attempt=attempt, replaces=None)

    assert store.get("manifest.json", 99) == b"first"
    assert contents(store) == (["manifest.json"], [])


def test_deleting_spares_other_files_and_overlooks_missing_ones(store):
    folder = store.child("folder")
    for name in "abc":
        folder.put(name, b"data")

    folder.delete([])
    folder.delete(["a", "absent", "b"])
    folder.remove()
    assert contents(folder) == (["c"], [])

    folder.delete(["c"])
    folder.remove()
    assert contents(store) == ([], [])


def test_a_lock_leaves_no_file_and_can_be_taken_again(store):
    store.lock()()
    release = store.lock()

    assert contents(store) == ([], [])
    release()


def test_a_shared_file_outlives_its_source(store):
    data = noise(9 * MIB)
    old, new = store.child("old é"), store.child("new")
    write(old, "file", data)

    if store.location.startswith("az://"):
        assert not new.share("copy", old, "file")
        return
    assert new.share("copy", old, "file")
    old.delete(["file"])

    assert new.get("copy", len(data)) == data


def test_a_missing_file_is_not_shared_and_its_name_stays_free(store):
    assert not store.share("copy", store.child("old"), "file")

    write(store, "copy", b"data")
    assert store.get("copy", 4) == b"data"


def test_files_are_not_shared_between_kinds_of_store(tmp_path, s3_root):
    local, remote = place_at(tmp_path).store, place_at(s3_root).store
    local.put("file", b"data")
    remote.put("file", b"data")

    assert not local.share("copy", remote, "file")
    assert not remote.share("copy", local, "file")
