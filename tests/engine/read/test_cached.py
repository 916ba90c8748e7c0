"""Restores from files that are in the page cache, which are read another way than those on the disk."""

import os
import sys
from contextlib import closing

import pytest
import torch

import tensorkeep as tk
from tensorkeep.devices import kernel
from tensorkeep.storage.files import LocalReader
from tests.roots import file_of
from tests.training import assert_same, flip

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked what it has cached")


@pytest.fixture(autouse=True, params=["as installed", "with no compiler"])
def install(request, monkeypatch):
    if request.param == "with no compiler":
        monkeypatch.setattr(kernel, "HASH_ADDRESS", None)


def tensors(make):
    """Some are read straight into place, and one is too odd for that."""
    small = {f"small {n}": make(100) for n in range(40)}
    return {"large": make(1_500_001), "strided": make(700, 1000).t(), **small, "last": make(600_000)}


def is_cached(file):
    with closing(LocalReader(file)) as reader:
        return reader.read_cached(0, memoryview(bytearray(8)))


@pytest.fixture
def saved(root):
    state = tensors(torch.randn)
    tk.save(state, root, reuse=False)
    file = file_of(root, "*.safetensors")
    file.read_bytes()
    assert is_cached(file)
    return state, file


def test_a_cached_checkpoint_restores_bit_for_bit(saved, root):
    live = tensors(torch.zeros)
    tk.restore(live, root)
    assert_same(live, saved[0])


@pytest.mark.parametrize("part", [0.1, 0.6, 0.99])
def test_damage_in_a_cached_file_is_found(part, saved, root):
    file = saved[1]
    flip(file, int(file.stat().st_size * part))
    assert is_cached(file)
    with pytest.raises(tk.CorruptError, match="wrong checksum"):
        tk.restore(tensors(torch.zeros), root)


def test_damaged_bytes_do_not_stay_in_a_live_tensor(root):
    tk.save({"w": torch.ones(3_000_000)}, root)
    file = file_of(root, "*.safetensors")
    flip(file, file.stat().st_size // 2)
    file.read_bytes()
    live = {"w": torch.zeros(3_000_000)}
    with pytest.raises(tk.CorruptError):
        tk.restore(live, root)
    assert set(live["w"].unique().tolist()) <= {0, 1}


def test_a_file_that_is_not_cached_is_left_to_direct_reads(saved):
    with open(saved[1], "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if os.major(saved[1].stat().st_dev) == 0:
        pytest.skip("the temporary folder may be in memory")
    assert not is_cached(saved[1])
