"""The state in the stored samples of special tensors. `python -m tests.released.tensor_samples FOLDER` writes them.

Those in `version-2` must never be written again.
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import tensorkeep as tk
from tests.launch import launch, outcome
from tests.state.subclasses import Scaled, scaled


def values(seed=1):
    return {
        "subclass": scaled(seed, offset=seed),
        "nested": Scaled(scaled(seed), torch.full((1,), seed / 4)),
        "lazy": nn.UninitializedParameter(),
        "columns": (torch.arange(6.0) * seed).view(2, 3).t(),
        "frozen": nn.Parameter(torch.full((2,), seed / 2), requires_grad=False),
    }


def sharded(folder):
    like = DTensor.from_local(torch.zeros(2, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    rows = scaled(1).with_each(lambda part: part.chunk(2)[dist.get_rank()].clone())
    tk.save({"rows": DTensor(rows, like._spec, requires_grad=False)}, folder.parent / "sharded-subclass")


def write(folder):
    tk.save(values(), folder / "tensors")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        from tests.released.tensor_samples import sharded

        outcome(launch(2, [sharded], Path(scratch))["sharded"])


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
