"""What is particular to object stores: parts, conditional commits, long listings, processes."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorkeep.errors import StorageError
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.objects import store as object_store
from tensorkeep.storage.objects.upload import part_size
from tests.minio import key_of
from tests.storage.drive import MIB, commit, noise, write
from tests.storage.proxy import LISTING, PART


@pytest.mark.parametrize("size", [8 * MIB + 1, 2 << 30, 80_000 * MIB, 80_000 * MIB + 1, 10**11, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    part = part_size(size)

    assert 5 * MIB <= part <= 5 << 30
    assert part * 10_000 >= size


def test_a_100_gb_file_goes_out_in_parts_that_are_large_enough(remote, proxy):
    writer = remote.create("file", 10**11)
    block = memoryview(noise(8 * MIB))
    for number in range(2):
        writer.write(number * len(block), block)
    proxy.wait_for(PART)
    writer.abort()

    assert [request.sent for request in proxy.seen(PART)] == [10 * MIB]


def test_a_file_that_no_object_can_hold_is_refused_at_once(remote, proxy):
    with pytest.raises(StorageError, match="5 TiB"):
        remote.create("file", (5 << 40) + 1)
    assert not proxy.requests


def test_parts_go_out_side_by_side(remote, proxy):
    proxy.spoil(PART, "stall", times=3)

    with ThreadPoolExecutor(1) as pool:
        written = pool.submit(write, remote, "file", noise(17 * MIB))
        proxy.wait_for(PART, count=3)
        proxy.unstall.set()
        written.result()

    assert remote.get("file", 17 * MIB) == noise(17 * MIB)


def test_abort_wakes_a_waiting_writer_and_leaves_nothing_on_the_server(remote, proxy, minio):
    before = minio.open_uploads()
    writer = remote.create("file", 32 * MIB)
    block = memoryview(noise(8 * MIB))
    writer.write(0, block)
    proxy.wait_for(PART)
    assert minio.open_uploads() - before

    with ThreadPoolExecutor(1) as pool:
        out_of_turn = pool.submit(writer.write, 16 * MIB, block)
        writer.abort()
        assert isinstance(out_of_turn.exception(), StorageError)

    assert minio.open_uploads() <= before
    assert remote.list().files == []


@pytest.mark.parametrize("size", [100, 20 * MIB])
def test_a_file_that_lacks_a_block_is_never_stored(remote, size):
    writer = remote.create("file", size)
    writer.write(0, memoryview(noise(size // 2)))

    with pytest.raises(StorageError, match=f"of its {size} bytes"):
        writer.finish()
    assert remote.list().files == []


@pytest.mark.parametrize(("held", "expected"), [(b"theirs", None), (b"theirs", b"old"), (None, b"old")])
def test_a_commit_over_what_was_not_expected_is_refused(remote, held, expected):
    if held:
        commit(remote, held)

    with pytest.raises(StorageError, match="Another writer"):
        commit(remote, b"ours", replaces=expected)
    assert [remote.get(name, 99) for name in remote.list().files] == ([held] if held else [])


@pytest.mark.parametrize("old", [None, b"old"])
def test_of_writers_that_commit_at_once_one_wins(remote, old):
    if old:
        commit(remote, old)
    start = threading.Barrier(6)

    def race(data):
        start.wait()
        commit(remote, data, replaces=old)
        return data

    with ThreadPoolExecutor(6) as pool:
        races = [pool.submit(race, b"writer %d" % number) for number in range(6)]

    assert [r.result() for r in races if not r.exception()] == [remote.get("manifest.json", 99)]


def test_over_a_thousand_keys_are_all_listed_and_all_deleted(remote, proxy, minio):
    files, folders = [f"file{n:04}" for n in range(1005)], ["a", "z"]
    client, prefix = minio.client(), key_of(remote.location)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: client.put(f"{prefix}/{name}", b""), [*files, "a/file", "z/file"]))

    second_page = proxy.spoil("continuation-token", "cut", times=1)
    assert remote.list() == (files, folders)
    assert second_page.hits == 1

    proxy.spoil(LISTING, "busy", after=1)
    with pytest.raises(StorageError, match="503"):
        remote.list()

    proxy.heal()
    remote.delete(files)
    assert remote.list() == ([], folders)


def test_an_objects_stamp_changes_with_its_bytes(remote):
    remote.put("file", b"one")
    stamp = remote.open("file").stamp
    assert remote.open("file").stamp == stamp

    remote.put("file", b"two")
    assert remote.open("file").stamp != stamp


def test_sharing_moves_no_bytes_and_stops_at_the_copy_limit(remote, proxy, monkeypatch):
    remote.put("file", noise(MIB))
    proxy.requests.clear()

    assert remote.share("copy", remote, "file")
    assert sum(request.sent + request.received for request in proxy.requests) < 1000

    monkeypatch.setattr(object_store, "COPY_LIMIT", MIB - 1)
    assert not remote.share("too-large", remote, "file")
    assert remote.list().files == ["copy", "file"]


def test_the_same_address_on_another_server_is_not_shared_from(remote, minio):
    remote.put("file", b"data")
    elsewhere = place_at(remote.location, minio.options).store

    assert not elsewhere.share("copy", remote, "file")


PROCESSES = """
import os, signal, sys, threading
from tensorkeep.errors import StorageError
from tensorkeep.session.schemes import place_at

store = place_at(sys.argv[1]).store

def in_child(name):
    if not (pid := os.fork()):
        signal.alarm(30)
        try:
            store.put(name, b"data")
        except StorageError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

in_child("first child")
block = memoryview(bytes(9 << 20))
writer = store.create("across a fork", 2 * len(block))
writer.write(0, block)
writer.write(len(block), block)
in_child("second child")
writer.finish()

def at_exit():
    threading.main_thread().join()
    writer = store.create("at exit", len(block))
    writer.write(0, block)
    writer.finish()

threading.Thread(target=at_exit).start()
"""


def test_forks_and_exits_never_hang_or_harm_an_upload(s3_root):
    done = subprocess.run([sys.executable, "-c", PROCESSES, s3_root], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "second child from a process that was forked" in done.stdout
    assert place_at(s3_root).store.list().files == ["across a fork", "at exit", "first child"]
