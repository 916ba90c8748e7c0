"""Real checkpoints to start from: the stored samples of the format, and fresh saves of what those lack."""

import datetime as dt
import random
import shutil
import warnings
import zoneinfo
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensorkeep as tk
from tensorkeep.format.codecs import CODECS

_SAMPLES = Path(__file__).parents[1] / "tests" / "released"


def ramp(*shape: int) -> torch.Tensor:
    return (torch.arange(torch.Size(shape).numel()) % 23 / 4).view(shape)


def _states() -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each with the options of its save. Small ones, so that a mutation has a fair chance to hit any one field."""
    moment = dt.datetime(2021, 10, 31, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
    eye, tied = torch.eye(4), ramp(2, 3)
    plain = [
        {"tied": [tied, tied], "empty": torch.empty(0, 3), "scalar": torch.tensor(True)},
        {"times": [moment, moment.timetz(), dt.timedelta(1, 2, 3)], "text": ["\udcff", bytearray(b"ab"), Path("a")]},
        {"numpy": [np.str_("ab"), np.datetime64("2020-01-02"), np.void(b"ab"), np.dtype("f4")]},
        {"keys": OrderedDict({(1, frozenset({2})): torch.__version__, range(3): 2**70})},
        {"records": np.zeros(2, [("a", "i1"), ("b", "f8", (2,))]), "text": np.array(["a", "bc"])},
        {"coo": eye.to_sparse(), "csr": eye.to_sparse_csr(), "bsc": eye.to_sparse_bsc((2, 2))},
        {"whole": torch.quantize_per_tensor(eye, 0.5, 1, torch.qint8)},
        {"rows": torch.quantize_per_channel(eye, torch.ones(4), torch.zeros(4).long(), 0, torch.quint8)},
        {"torch": torch.Generator().manual_seed(0), "python": random.Random(0)},
        {"legacy": np.random.RandomState(0)},
        {"numpy": [np.random.Generator(bits(0)) for bits in (np.random.PCG64, np.random.Philox, np.random.SFC64)]},
    ]
    return [
        *((state, {}) for state in plain),
        ({"chunks": torch.zeros(80_000)}, {"compress": True, "step": 7, "metrics": {"n": 3, "loss": float("inf")}}),
        *(({"w": ramp(5, 200)}, {"compress": True, "codecs": {"w": codec}}) for codec in CODECS),
    ]


def checkpoints(root: Path) -> list[Path]:
    """Makes them, as the checkpoints of `root`."""
    samples = sorted(manifest.parent for manifest in _SAMPLES.glob("version-*/**/manifest.json"))
    folders = [shutil.copytree(sample, root / f"checkpoint_{number}") for number, sample in enumerate(samples)]
    # Torch warns that sparse tensors are new and that quantized ones are old.
    with warnings.catch_warnings(action="ignore"):
        for state, options in _states():
            folders.append(root / f"checkpoint_{len(folders)}")
            tk.save(state, folders[-1], **options)
    return folders
