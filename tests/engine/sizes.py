"""What the tests of `reuse`, `compress` and `codecs` have in common."""

import runpy
from pathlib import Path

import torch

from tensorkeep.engine.read.native import NativeSource


def noise(*shape, seed=0):
    return 0.05 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def data_files(checkpoint):
    """Largest first."""
    files = [file for file in Path(checkpoint).iterdir() if file.suffix in (".safetensors", ".packed")]
    return sorted(files, key=lambda file: -file.stat().st_size)


def size(checkpoint):
    return sum(file.stat().st_size for file in Path(checkpoint).iterdir())


def share_written(checkpoint, before):
    """The share of the checkpoint's bytes that are in files which `before` does not have."""
    old = {file.stat().st_ino for file in Path(before).iterdir()}
    stats = [file.stat() for file in Path(checkpoint).iterdir()]
    return sum(stat.st_size for stat in stats if stat.st_ino not in old) / size(checkpoint)


def findings(checkpoint):
    return NativeSource(checkpoint._reader.store, checkpoint._reader.manifest).verify(lambda _: None)


def read_as_documented(checkpoint, name):
    """Through a reader that follows docs/format.md and uses none of our code."""
    reader = runpy.run_path(str(Path(__file__).parents[2] / "examples/read_tensor.py"))
    return torch.from_numpy(reader["read_tensor"](checkpoint, name))
