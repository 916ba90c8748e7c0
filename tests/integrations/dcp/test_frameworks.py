"""Accelerate and Lightning import DCP inside their functions, so they are given our calls in DCP's own module."""

import os
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import accelerate
import pytest
import torch.distributed.checkpoint as torchs
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorkeep as tk
from tensorkeep.integrations import dcp
from tests.integrations.accelerate.script import Script, fsdp2, gathered, save_each_step
from tests.integrations.lightning.parts import Net, fit
from tests.launch import launch, outcome
from tests.training import assert_same


@contextmanager
def ours():
    with mock.patch.multiple(torchs, save=dcp.save, load=dcp.load), warnings.catch_warnings():
        warnings.simplefilter("error", tk.CheckpointWarning)
        yield


def accelerate_resumes(folder):
    script = partial(Script, kind=accelerate.Accelerator)
    with fsdp2():
        wanted = gathered(script().train(2, save_each_step(folder / "by DCP")))
        with ours():
            script().train(2, save_each_step(folder / "accelerate"))
            for source in ("accelerate", "by DCP"):
                resumed = script(seed=1)
                resumed.accelerator.load_state(folder / source / "2")
                assert_same(gathered(resumed), wanted)
    return wanted[0]


class Parallel(Net):
    def configure_model(self):
        if (tensor := self.device_mesh["tensor_parallel"]).size() > 1:
            parallelize_module(self.layers, tensor, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        else:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


def lightning_run(folder, epochs, sizes, seed=0, ckpt_path=None):
    options = {"devices": 2, "strategy": ModelParallelStrategy(*sizes), "plugins": [TorchElasticEnvironment()]}
    with mock.patch.dict(os.environ, GROUP_RANK="0", LOCAL_WORLD_SIZE="2"):
        made = fit(folder, epochs, Parallel(seed=seed), ckpt_path, ours=False, **options)
    weight = made.lightning_module.layers[0].weight
    assert weight.to_local().shape == (4, 4)
    assert weight.device_mesh.mesh_dim_names == ("tensor_parallel" if sizes[1] > 1 else "data_parallel",)
    return get_state_dict(made.lightning_module, made.optimizers, options=StateDictOptions(full_state_dict=True))


def lightning_resumes(folder):
    for name, sizes, others in [("fsdp", (2, 1), (1, 2)), ("tensor", (1, 2), (2, 1))]:
        whole = lightning_run(folder / f"whole {name}", 4, sizes)
        with ours():
            lightning_run(folder / name, 2, sizes)
            assert_same(lightning_run(folder / name, 4, sizes, seed=1, ckpt_path="last"), whole)
            moved = lightning_run(folder / "moved", 4, others, seed=2, ckpt_path=folder / name / "last.ckpt")
            assert_same(moved, whole)
    return whole[0]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    return folder, launch(2, [accelerate_resumes, lightning_resumes], folder)


def test_accelerates_own_sharded_checkpoints_go_through_the_calls(ranks):
    folder, results = ranks
    weights, saved = outcome(results["accelerate_resumes"])[0], folder / "accelerate/2"
    assert {file.parent.name for file in saved.glob("*/manifest.json")} == {"pytorch_model_fsdp_0", "optimizer_0"}
    assert_same(dict(tk.load(saved / "pytorch_model_fsdp_0")["model"]), dict(weights))


def test_a_trainer_with_model_parallel_resumes_bit_for_bit_and_under_the_other_kind(ranks):
    folder, results = ranks
    weights, saved = outcome(results["lightning_resumes"])[0], folder / "tensor/last.ckpt"
    assert (saved / "manifest.json").exists() and not list(saved.glob("*.distcp"))
    assert_same(dict(tk.load(saved)["state_dict"]), dict(weights))
