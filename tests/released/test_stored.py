"""What a release has stored opens, whole, in every later one."""

from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tests.released import samples, samples_2
from tests.training import assert_same, frozen


@pytest.fixture(params=["version-1"])
def folder(request):
    return Path(__file__).parent / request.param


@pytest.mark.parametrize("name", ["plain", "compressed"])
def test_values_open(folder, name):
    assert_same(tk.load(folder / name), samples.values())


def test_lossy_tensors_open(folder):
    loaded = tk.load(folder / "lossy")
    assert_same(loaded["float16"], samples.weights())
    for name in ("meanstd_float16", "quantile_8bit"):
        torch.testing.assert_close(loaded[name], samples.weights(), rtol=0, atol=0.01)


def test_shards_open(folder):
    whole = samples.weights()
    assert_same(tk.load(folder / "sharded"), {"rows": whole, "columns": whole, "own": torch.tensor([0]), "rank": 0})


def test_a_run_resumes_in_the_middle_of_its_pass(folder):
    calm = samples.run()
    steps = [samples.step(calm, batch) for batch in calm["data"]]
    resumed = samples.run()
    with tk.Checkpointer(folder / "run", resumed) as ckpt:
        restored = ckpt.restore("three")
    assert (restored.step, restored.checkpoint.metrics, restored.inexact) == (3, {"loss": 0.5}, [])
    assert [samples.step(resumed, batch) for batch in resumed["data"]] == steps[3:]
    assert_same(frozen(resumed | {"data": None}), frozen(calm | {"data": None}))


def test_objects_open_and_are_restored():
    path, stored = Path(__file__).parent / "version-2" / "objects", samples_2.objects(3)
    assert_same(tk.load(path), stored | {"dataclass": vars(stored["dataclass"])})
    live = samples_2.objects(0)
    assert tk.restore(live, path).inexact == []
    assert_same(live, stored)
