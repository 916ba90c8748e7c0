"""The eight invariants of the stored format, in their order."""

import json
import os
import pickle
import shutil
import signal
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.format import dtypes, index, manifest
from tensorkeep.format.boxes import Box
from tensorkeep.storage.local import LocalStore
from tests.children import child, in_child, receive
from tests.engine.test_tensors import DTYPES, noise
from tests.roots import contents, file_of, fill, resumed, steps, weights
from tests.training import assert_same, bits, flip, frozen, make_state, train


@contextmanager
def journal(monkeypatch):
    """The calls that change the disk's lasting state, as they return: each with the paths that it was for."""
    calls = []

    def record(name):
        real = getattr(os, name)

        def call(*paths, **options):
            real(*paths, **options)
            paths = [os.readlink(f"/proc/self/fd/{paths[0]}")] if name == "fsync" else paths[: 1 + (name in moves)]
            calls.append((name, *map(Path, paths)))

        patch.setattr(os, name, call)

    moves = ("replace", "rename")
    with monkeypatch.context() as patch:
        for name in ("fsync", "unlink", "mkdir", *moves):
            record(name)
        yield calls


def happen_in_order(calls, *expected):
    rest = iter(calls)
    return all(call in rest for call in expected)


def test_1_everything_is_durable_before_the_manifest_appears_and_that_before_the_future(root, monkeypatch):
    with journal(monkeypatch) as calls, tk.Checkpointer(root, train(make_state(width=600))) as ckpt:
        ckpt.save(1).result()
        calls = list(calls)
    folder = root / "checkpoint_1"
    (commit,) = (call for call in calls if call[0] in ("replace", "rename"))
    assert commit[2] == folder / "manifest.json"
    assert happen_in_order(calls, ("fsync", commit[1]), commit, ("fsync", folder))
    files = set(folder.iterdir()) - {commit[2]}
    assert {file.suffix for file in files} == {".safetensors", ".index"}
    for file in files:
        assert happen_in_order(calls, ("fsync", file), ("fsync", folder), commit), file
    for made in (root, folder):
        assert happen_in_order(calls, ("mkdir", made), ("fsync", made.parent), commit), made


def test_1_a_root_that_the_script_has_made_gets_a_durable_name(tmp_path, monkeypatch):
    root = tmp_path / "runs" / "first"
    root.mkdir(parents=True)
    with journal(monkeypatch) as calls, tk.Checkpointer(root, weights()) as ckpt:
        ckpt.save(1).result()
    assert {("fsync", root), ("fsync", root.parent), ("fsync", tmp_path)} <= set(calls)


def test_1_saving_a_step_again_rewrites_no_file_and_deletes_the_old_ones_last(root, tmp_path, monkeypatch):
    folder = fill(root, [1]) / "checkpoint_1"
    old = contents(shutil.copytree(folder, tmp_path / "links", copy_function=os.link))
    with journal(monkeypatch) as calls:
        fill(root, [{"step": 1, "weight": 7}])
    assert contents(tmp_path / "links") == old
    assert set(os.listdir(folder)) & set(old) == {"manifest.json"}
    (commit,) = (call for call in calls if call[0] == "replace")
    for name in set(old) - {"manifest.json"}:
        assert happen_in_order(calls, commit, ("fsync", folder), ("unlink", folder / name))
    assert ("unlink", folder / "manifest.json") not in calls


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_1_the_safetensors_library_opens_the_data_files(root):
    state = train(make_state(width=128)) | {
        "all": {name: noise(d, 2, 3) for d, name in dtypes.NAMES.items() if d in DTYPES}
    }
    state |= {"empty": torch.zeros(0, 2), "__metadata__": torch.ones(1), 'é\n"': torch.ones(3, 2).t()}
    with tk.Checkpointer(root, state) as ckpt:
        checkpoint = ckpt.save(1).result()
    found = {}
    for file in Path(checkpoint).glob("*.safetensors"):
        found |= safetensors.torch.load_file(file)
    tensors = {path: value for path in checkpoint if isinstance(value := checkpoint[path], torch.Tensor)}
    assert len(found) == len(tensors)
    del tensors["__metadata__"]
    for path, tensor in tensors.items():
        if dtypes.NAMES[tensor.dtype] in dtypes.SAFETENSORS:
            assert_same(found[path], tensor, path)
        assert bits(found[path]) == bits(tensor), path


@pytest.mark.parametrize("kind", ["*.json", "*.index", "*.safetensors"])
def test_2_a_flip_of_any_byte_is_found(kind, root):
    tk.save({"w": torch.arange(6.0), "flag": torch.tensor(True), "epoch": 3}, root, step=1, metrics={"loss": 0.5})
    file = file_of(root, kind)
    # Of the spaces, which pad the header, one byte in a hundred.
    positions = [at for at, byte in enumerate(file.read_bytes()) if byte != 32 or at % 100 == 0]
    for position in positions:
        flip(file, position)
        with pytest.raises(tk.CorruptError, match=file.name):
            tk.load(root)
        flip(file, position)
    assert tk.load(root)["epoch"] == 3


def test_2_every_chunk_of_a_large_tensor_is_checked_on_every_kind_of_read(root):
    size = (9 << 20) // 4
    checkpoint = tk.save({"w": torch.zeros(size), "other": torch.ones(2, dtype=torch.int64)}, root)
    strided, other_dtype = torch.empty(size, 2)[:, 0], torch.empty(size, dtype=torch.float64)
    reads = [lambda: checkpoint["w"], *(lambda t=t: tk.restore({"w": t}, root) for t in (strided, other_dtype))]
    file = max(root.iterdir(), key=os.path.getsize)
    for position in (5000, (8 << 20) - 1, 8 << 20, -1):
        flip(file, position)
        for read in reads:
            with pytest.raises(tk.CorruptError, match="w has the wrong checksum"):
                read()
        assert checkpoint["other"].tolist() == [1, 1]
        flip(file, position)


def test_3_a_folder_is_complete_by_itself(root, tmp_path):
    state = train(make_state(width=128)) | {"frozen": nn.Linear(600, 600).requires_grad_(False)}
    with tk.Checkpointer(root, state) as ckpt:
        for step in (1, 2, 3):
            train(state)
            ckpt.save(step)
    assert not any(path.is_symlink() for path in root.rglob("*"))
    shutil.rmtree(root / "checkpoint_1")
    shutil.move(root / "checkpoint_2", tmp_path / "moved")
    shutil.copytree(root / "checkpoint_3", tmp_path / "copied")
    assert steps(root) == [3]
    shutil.rmtree(root)
    other = make_state(1, width=128) | {"frozen": nn.Linear(600, 600)}
    assert [tk.restore(other, tmp_path / name).step for name in ("moved", "copied")] == [2, 3]
    assert_same(frozen(other), frozen(state))


@pytest.mark.parametrize("direction", [0, -1], ids=["equal times", "reversed times"])
def test_4_newest_goes_by_neither_name_nor_time(direction, root, monkeypatch):
    for step in (400, 600, 800, 1000):
        now = 1e9 + direction * step
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda now=now: now)
            fill(root, [step], keep=3)
        for path in (root / f"checkpoint_{step}", *root.glob(f"checkpoint_{step}/*")):
            os.utime(path, (now, now))
    assert (steps(root), resumed(root)) == ([600, 800, 1000], 1000)


def test_4_after_a_rollback_the_lower_step_is_the_newest(root):
    with tk.Checkpointer(fill(root, [100, 200]), state := weights(), keep=2) as ckpt:
        ckpt.restore(100)
        state["w"].data += 50
        ckpt.save(150)
    assert (steps(root), resumed(root)) == ([200, 150], 150)


def test_5_pruning_follows_the_commit_and_deletes_the_manifest_first(root, monkeypatch):
    old = fill(root, [1]) / "checkpoint_1"
    files = set(old.iterdir()) - {old / "manifest.json"}
    with journal(monkeypatch) as calls:
        fill(root, [2], keep=1)
    (commit,) = (call for call in calls if call[0] == "replace")
    durable = commit, ("fsync", root / "checkpoint_2")
    for file in files:
        assert happen_in_order(calls, *durable, ("unlink", old / "manifest.json"), ("fsync", old), ("unlink", file))
    assert not old.exists()


def test_5_pruning_touches_only_what_tensorkeep_wrote(root):
    names = ["notes.txt", "manifest.json", "checkpoint_old/a", "checkpoint_7/model.safetensors", "checkpoint_8"]
    names += ["checkpoint_1/eval.json", "checkpoint_1/samples/0.png", "checkpoint_2/0-0-0.safetensors"]
    fill(root, [1])
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("mine")
    shutil.copytree(root / "checkpoint_1", root / "checkpoint_1.bak")
    fill(root, [2, 3], keep=1)
    assert (steps(root), tk.open(root / "checkpoint_1.bak")["w"][0]) == ([3], 1)
    assert [(root / name).read_text() for name in names] == ["mine"] * len(names)


def test_5_pruning_does_not_follow_a_link_into_another_run(root, tmp_path):
    before = contents(other := fill(tmp_path / "pretraining", [1000]))
    root.mkdir()
    (root / "checkpoint_1000").symlink_to(other / "checkpoint_1000")
    assert resumed(root) == 1000
    fill(root, [1001], keep=1)
    assert (steps(root), contents(other)) == ([1001], before)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["*.json", "*.index", "*.safetensors"])
def test_6_a_pickle_in_the_place_of_a_file_is_damage_and_does_not_run(kind, root, tmp_path):
    file_of(fill(root, [1]) / "checkpoint_1", kind).write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(tk.CorruptError, match="damaged"):
        resumed(root)
    assert not (tmp_path / "ran").exists()


def reseal(folder, change):
    """Change a checkpoint's index, and give it and the manifest the checksums that go with that."""
    file, described = file_of(folder, "*.index"), manifest.decode((folder / "manifest.json").read_bytes(), "")
    file.write_bytes(index.encode(change(msgspec.msgpack.decode(file.read_bytes(), type=index.Index))))
    resealed = msgspec.structs.replace(described, indexes=[manifest.seal(file.read_bytes())])
    (folder / "manifest.json").write_bytes(manifest.encode(resealed))


def claim(found, count, *, shard=False, file=False):
    """Say that the index's one tensor has `count` elements, in more and more of its places."""
    replace, one = msgspec.structs.replace, found.shards[0]
    found.catalog.tensors[0] = replace(found.catalog.tensors[0], shape=(count,))
    if shard:
        chunk, stop = 1 << 22, one.start + count * 4
        checksums = bytes(16 * -(-stop // chunk))
        found.shards[0] = replace(one, box=Box((0,), (count,)), stop=stop, chunk=chunk, checksums=checksums)
    if file:
        found.files[0] = replace(found.files[0], size=stop)
    return found


@pytest.mark.parametrize("places", [{}, {"shard": True}, {"shard": True, "file": True}], ids=len)
def test_6_sizes_are_checked_against_the_file_before_anything_is_allocated(places, root, monkeypatch):
    tk.save(weights(), root)
    reseal(root, lambda found: claim(found, 1 << 36, **places))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: pytest.fail("memory was allocated"))
    with pytest.raises(tk.CorruptError):
        tk.load(root)


def test_6_no_name_leads_out_of_the_folder(root):
    folder = fill(root, [1]) / "checkpoint_1"
    described = manifest.decode((folder / "manifest.json").read_bytes(), "")
    shutil.copytree(folder, root, dirs_exist_ok=True)
    outside = msgspec.structs.replace(described, attempt=f"../{described.attempt}")
    (folder / "manifest.json").write_bytes(manifest.encode(outside))
    with pytest.raises(tk.CorruptError, match="attempt"):
        tk.load(folder)


def test_7_the_manifest_has_a_version_and_does_not_grow_with_the_tensors(tmp_path):
    sizes = []
    for count in (1, 1000):
        tk.save({"all": [torch.ones(1) for _ in range(count)]}, tmp_path / "one")
        sizes.append(len(text := (tmp_path / "one/manifest.json").read_text()))
        assert json.loads(text)["version"] == 1
    assert sizes[1] < sizes[0] + 20


def test_8_a_second_writer_is_refused_readers_are_not_and_the_lock_leaves_no_file(root):
    with tk.Checkpointer(root, weights(1)) as first, tk.Checkpointer(root, weights()) as second:
        first.save(1).result()
        assert second.restore().step == in_child(lambda: resumed(root)) == 1
        with pytest.raises(tk.StorageError, match=f"another writer, process {os.getpid()} on {socket.gethostname()}"):
            second.save(2)
        first.save(3)
        first.close()
        assert sorted(os.listdir(root)) == ["checkpoint_1", "checkpoint_3"]
        with pytest.raises(tk.StorageError, match="Another writer has committed checkpoint_3"):
            second.save(2)
        assert second.restore().step == 3
        second.save(4)
    assert steps(root) == [1, 3, 4]


def test_8_the_lock_dies_with_its_process_though_a_forked_child_lives_on(root):
    def write(pipe):
        ckpt = tk.Checkpointer(root, weights(1))
        ckpt.save(1).result()
        if not os.fork():
            pipe.send(os.getpid())
        threading.Event().wait()

    with child(write) as (writer, pipe):
        worker = receive(pipe)
        try:
            with pytest.raises(tk.StorageError, match="another writer"):
                fill(root, [2])
            writer.kill()
            writer.join()
            assert steps(fill(root, [2])) == [1, 2]
        finally:
            os.kill(worker, signal.SIGKILL)


def test_8_a_checkpointer_that_is_dropped_lets_go_of_the_lock(root):
    state = train(make_state(width=128))
    for step in range(20):
        tk.Checkpointer(root, state, start_over=True).save(step).result()
    assert len(steps(root)) == 20


def test_8_a_reader_that_is_outrun_by_pruning_again_and_again_does_not_start_fresh(root, monkeypatch):
    state, listing, races = weights(), LocalStore.list, [4, 3, 2, 1]

    def list_and_fall_behind(store):
        listed = listing(store)
        if store.path == root and races and not is_saving.locked():
            with is_saving:
                state["w"].detach().fill_(step := races.pop())
                writer.save(step).result()
        return listed

    is_saving = threading.Lock()
    with tk.Checkpointer(root, state, keep=1) as writer:
        writer.save(0).result()
        monkeypatch.setattr(LocalStore, "list", list_and_fall_behind)
        assert resumed(root) == 4


def test_8_a_reader_always_gets_a_whole_checkpoint_while_the_writer_prunes(root):
    fill(root, [0])
    with child(lambda _: fill(root, range(1, 10**9), keep=1)) as (writer, _):
        seen = set()
        while len(seen) < 30 and writer.is_alive():
            seen.add(resumed(root))
    assert len(seen) == 30
