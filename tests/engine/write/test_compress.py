import threading
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
import torch

import tensorkeep as tk
from tensorkeep.format import compression, index, manifest
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import Read
from tensorkeep.storage import verified
from tests.engine.sizes import data_files, findings, noise, read_as_documented, size
from tests.minio import minio, s3_root  # noqa: F401
from tests.training import assert_same, flip, frozen, make_state, train


def assorted():
    """Several blocks, with chunks that shrink, that do not, and that are too short to try."""
    generator = torch.Generator().manual_seed(0)
    return {
        "weights": noise(2001, 1100),
        "random": torch.randint(256, (1_000_003,), dtype=torch.uint8, generator=generator),
        "zeros": torch.zeros(300_000, dtype=torch.float64),
        "strided": noise(300, 500).bfloat16().T,
        "complex": torch.complex(noise(3000).double(), noise(3000).double()),
        "mask": noise(5001) > 0,
        "small": [torch.tensor(1.5), torch.empty(0, 3), torch.arange(5)],
    }


@pytest.mark.parametrize("limit", [None, 1 << 17, 1 << 21])
def test_every_kind_of_tensor_comes_back_bit_for_bit(root, limit):
    state = assorted()
    saved = tk.save(state, root, compress=True, staging_limit=limit, blocking=False).result()
    assert_same(tk.load(root), state)
    assert findings(saved) == []
    assert saved._reader.manifest.size == size(root) - (root / manifest.NAME).stat().st_size


@pytest.mark.parametrize("compress", [False, True])
def test_the_documented_format_is_enough_to_read_a_checkpoint(root, compress):
    state = assorted()
    tk.save(state, root, compress=compress)
    for name in state.keys() - {"strided", "small"}:
        assert_same(read_as_documented(root, name), state[name])
    assert_same([read_as_documented(root, f"small/{n}") for n in range(3)], state["small"])


def test_a_compressed_checkpoint_goes_to_s3_and_back(s3_root):  # noqa: F811
    state = assorted()
    assert findings(tk.save(state, s3_root, compress=True)) == []
    assert_same(tk.load(s3_root), state)


@pytest.mark.parametrize("count", [0, 1, 4095, 4096, 1 << 20, (1 << 20) + 4097])
@pytest.mark.parametrize("high", [1, 256])
def test_a_file_of_any_length_ends_where_it_should(root, count, high):
    state = {"x": torch.randint(high, (count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))}
    saved = tk.save(state, root, compress=True, staging_limit=1 << 19)
    assert_same(tk.load(root), state)
    assert data_files(saved)[0].stat().st_size <= (count or 4096)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 0.85), (torch.bfloat16, 0.69)])
def test_weights_take_less_room(root, dtype, limit):
    weights = noise(1 << 20).to(dtype)
    assert size(tk.save({"w": weights}, root, compress=True)) < limit * weights.nbytes


def test_training_resumes_exactly_and_its_thread_compresses_nothing(root, monkeypatch):
    threads, compress = set(), compression.compress

    def noting(*arguments):
        threads.add(threading.current_thread())
        return compress(*arguments)

    monkeypatch.setattr(compression, "compress", noting)
    state = train(make_state(width=256), 2)
    with tk.Checkpointer(root, state, compress=True) as ckpt:
        ckpt.save(2)
        wanted = frozen(train(state, 2))
    with tk.Checkpointer(root, state := make_state(1, width=256)) as ckpt:
        assert ckpt.restore().inexact == []
    assert_same(frozen(train(state, 2)), wanted)
    assert threads and threading.current_thread() not in threads


def test_nan_is_seen_before_the_bytes_are_compressed(root):
    state = make_state(width=256)
    state["model"][3].weight.data[-1, -1] = torch.nan
    with pytest.warns(match="NaN"):
        tk.save(state, root, compress=True)


def test_a_part_of_a_tensor_is_read_without_the_rest(root):
    weights = noise(2000, 500)
    saved = tk.save({"w": weights}, root, compress=True)
    for position in (0, -1):
        flip(data_files(saved)[0], position)
    source, part = saved._reader.open(), torch.empty(700, 100)
    source.read([Read(source.tree()["w"], Box((600, 200), (700, 100)), part)])
    assert_same(part, weights[600:1300, 200:300])
    with pytest.raises(tk.CorruptError, match=r"\.packed is damaged: w has"):
        saved["w"]


def read_index(root):
    (file,) = Path(root).glob("*.index")
    return file, msgspec.msgpack.decode(file.read_bytes(), type=index.Index)


@pytest.mark.parametrize("compress", [False, True])
def test_damage_anywhere_in_a_file_is_found_with_and_without_decoding(root, compress):
    saved = tk.save({"a": noise(15_000), "b": torch.arange(3), "c": torch.zeros(2000)}, root, compress=compress)
    (file,), (_, found) = data_files(saved), read_index(root)
    pieces = list(found.pieces(0))

    def is_intact():
        with closing(saved._reader.store.open(file.name)) as reader:
            return verified.is_intact(reader, pieces, 2)

    assert found.names(saved._reader.manifest.attempt, 0) == [file.name]
    assert [piece.start for piece in pieces] + [file.stat().st_size] == [0] + [piece.stop for piece in pieces]
    assert is_intact()
    for position in (at for start, stop, _ in pieces for at in (start, stop - 1)):
        flip(file, position)
        assert not is_intact() and len(findings(saved)) == 1
        with pytest.raises(tk.CorruptError, match=file.name):
            tk.load(root)
        flip(file, position)


LIES = {
    "a chunk that grew": lambda packing: {"bounds": [0, 1 << 40]},
    "a chunk too few": lambda packing: {"bounds": packing.bounds[1:]},
    "a gap": lambda packing: {"bounds": [1, packing.bounds[1]]},
    "no checksums": lambda packing: {"checksums": b""},
    "another dtype": lambda packing: {"dtype": "int32"},
    "a codec that was not used": lambda packing: {"codec": "float16"},
}


@pytest.mark.parametrize("lie", LIES.values(), ids=LIES)
def test_an_index_that_does_not_fit_its_packed_file_is_damage(root, lie):
    saved = tk.save({"w": noise(10_000)}, root, compress=True)
    (file, found), replace = read_index(root), msgspec.structs.replace
    (shard,) = found.shards
    shard = replace(shard, packing=replace(shard.packing, **lie(shard.packing)))
    file.write_bytes(index.encode(replace(found, shards=[shard])))
    sealed = replace(saved._reader.manifest, indexes=[manifest.seal(file.read_bytes())])
    (root / manifest.NAME).write_bytes(manifest.encode(sealed))
    with pytest.raises(tk.CorruptError):
        tk.load(root)


@pytest.mark.parametrize("option", ["compress", "reuse"])
def test_a_switch_takes_no_other_value(root, option):
    with pytest.raises(ValueError, match=f"{option} is True or False"):
        tk.Checkpointer(root, {}, **{option: "no"})
