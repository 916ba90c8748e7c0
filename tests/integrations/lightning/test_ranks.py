import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import tensorkeep as tk
from tensorkeep.integrations.lightning import CheckpointIO, load_from_checkpoint
from tensorkeep.storage.local import LocalStore
from tests.integrations.lightning.parts import Net, fit, names, values
from tests.launch import launch, outcome
from tests.training import assert_same, frozen, make_state


def slow_commits():
    """So that a rank that does not wait for rank 0 finds nothing."""
    commit = LocalStore.commit

    def late(*args, **kwargs):
        time.sleep(0.3)
        return commit(*args, **kwargs)

    return mock.patch.object(LocalStore, "commit", late)


def trainer_resumes_a_sharded_optimizer(folder):
    options = {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()]}
    whole = values(fit(folder / "whole", 4, Net(sharded=True), **options))
    with slow_commits():
        stopped = fit(folder / "run", 2, Net(sharded=True), **options).lightning_module
        assert_same(load_from_checkpoint(Net, folder / "run/last.ckpt").state_dict(), stopped.state_dict())
    consolidated = len(tk.open(folder / "run/last.ckpt")["optimizer_states/0/state"])
    dist.barrier()
    assert_same(values(fit(folder / "run", 4, Net(seed=1, sharded=True), "last", **options)), whole)
    return consolidated


def step(fabric, state):
    fabric.backward(state["model"](torch.randn(6, 8)).square().mean())
    state["optim"].step()
    state["optim"].zero_grad()


def fabric_loads_on_every_rank_right_after_a_save(folder):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=[CheckpointIO(), LightningEnvironment()])
    fabric.launch()
    plain = make_state()
    state = dict(zip(("model", "optim"), fabric.setup(plain["model"], plain["optim"]), strict=True))
    step(fabric, state)
    wanted = frozen({"optim": state["optim"], "weight": plain["model"][0].weight.detach()})
    with slow_commits():
        fabric.save(folder / "fabric.ckpt", state)
        step(fabric, state)
        fabric.load(folder / "fabric.ckpt", state)
    assert_same(frozen({"optim": state["optim"], "weight": plain["model"][0].weight.detach()}), wanted)
    tk.save(state, folder / "ddp")
    assert "model/0.weight" in tk.open(folder / "ddp")


def fabric_shards_are_entries_of_a_checkpointer(folder):
    strategy = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, plugins=[LightningEnvironment()])
    fabric.launch()
    model = fabric.setup_module(make_state()["model"])
    state = {"model": model, "optim": fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))}

    def whole():
        return {name: p.full_tensor() for name, p in model.module.named_parameters()}

    return resumes_through_a_checkpointer(fabric, state, whole, folder / "sharded")


def resumes_through_a_checkpointer(fabric, state, whole, root):
    with tk.Checkpointer(root, state) as checkpointer:
        step(fabric, state)
        saved = whole()
        checkpointer.save()
        step(fabric, state)
        later = whole()
        checkpointer.restore()
        step(fabric, state)
    assert_same(whole(), later)
    return saved


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, and gives FSDP a GPU's index."""

    def setup_module(self, module):
        return super().setup_module(FullyShardedDataParallel(module, device_id="cpu", **self._fsdp_kwargs))


def fabric_fsdp_resumes_through_a_checkpointer(folder):
    fabric = Fabric(accelerator="cpu", devices=2, strategy=FSDPOnCPU(), plugins=[LightningEnvironment()])
    fabric.launch()
    plain = make_state()["model"]
    model = fabric.setup_module(plain)
    state = {"model": model, "optim": fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))}

    def whole():
        with FullyShardedDataParallel.summon_full_params(model._forward_module):
            return {name: p.detach().clone() for name, p in plain.named_parameters()}

    return resumes_through_a_checkpointer(fabric, state, whole, folder / "fsdp")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    cases = [
        trainer_resumes_a_sharded_optimizer,
        fabric_loads_on_every_rank_right_after_a_save,
        fabric_shards_are_entries_of_a_checkpointer,
        fabric_fsdp_resumes_through_a_checkpointer,
    ]
    return folder, launch(2, cases, folder)


def test_launched_ranks_resume_bit_for_bit_with_consolidated_optimizer_state(ranks):
    assert outcome(ranks[1]["trainer_resumes_a_sharded_optimizer"]) == [4, 4]


def test_fabric_loads_on_every_rank_right_after_a_save(ranks):
    outcome(ranks[1]["fabric_loads_on_every_rank_right_after_a_save"])


@pytest.mark.parametrize(
    ("case", "root"),
    [(fabric_shards_are_entries_of_a_checkpointer, "sharded"), (fabric_fsdp_resumes_through_a_checkpointer, "fsdp")],
)
def test_a_model_sharded_by_fabric_resumes_and_restores_into_a_plain_one(ranks, case, root):
    folder, results = ranks
    saved = outcome(results[case.__name__])[0]
    plain = make_state(seed=1)
    tk.restore({"model": plain["model"], "optim": plain["optim"]}, folder / root)
    assert_same({name: p.detach() for name, p in plain["model"].named_parameters()}, saved)


def test_spawned_ranks_save_and_hand_the_weights_back(root, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    module = Net(sharded=True)
    made = fit(root, 2, module, devices=2, strategy="ddp_spawn")

    assert names(root) == ["epoch=1.ckpt", "last.ckpt"]
    stored = tk.load(made.checkpoint_callback.best_model_path)
    assert_same(stored["state_dict"], module.state_dict())
    assert not torch.equal(module.layers[0].weight, Net().layers[0].weight)
    assert len(stored["optimizer_states"][0]["state"]) == 4
