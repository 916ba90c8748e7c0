import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.integrations.lightning import CheckpointIO, load_from_checkpoint
from tensorkeep.integrations.lightning._places import gather
from tensorkeep.storage.local import LocalStore
from tests.data.parts import Noisy
from tests.integrations.lightning import test_resume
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


def trainer_resumes_in_mid_epoch(folder):
    def run(wrap, path=None, **options):
        def model():
            return test_resume.Model(lambda: wrap(DataLoader(Noisy(16), 2, shuffle=True)))

        ranks = {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()], "max_epochs": 2}
        return test_resume.fit(model, path, seed=dist.get_rank() + 2 * bool(path), **ranks, **options)[1]

    for name, wrap in {"bare": lambda loader: loader, "wrapped": tk.resumable}.items():
        saver = test_resume.SaveAt(folder / name, "on_train_batch_end")
        wanted = run(wrap, callbacks=[saver])
        for path, done in list(saver.saved.items())[1::4]:
            assert run(wrap, path) == wanted[done:]
    return wanted


def rank_0_does_not_wait_for_ever_and_takes_large_places(_):
    large = bytes([dist.get_rank()]) * 9_000_000
    alone = None if dist.get_rank() else gather(b"own", "alone", 0.1)
    return alone, [(place[-1], len(place)) for place in gather(large, "large", 120)]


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

    assert model.module[0].weight.to_local().shape == (8, 8)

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
        trainer_resumes_in_mid_epoch,
        rank_0_does_not_wait_for_ever_and_takes_large_places,
        fabric_loads_on_every_rank_right_after_a_save,
        fabric_shards_are_entries_of_a_checkpointer,
        fabric_fsdp_resumes_through_a_checkpointer,
    ]
    return folder, launch(2, cases, folder)


def test_launched_ranks_resume_bit_for_bit_with_consolidated_optimizer_state(ranks):
    assert outcome(ranks[1]["trainer_resumes_a_sharded_optimizer"]) == [4, 4]


def test_each_rank_resumes_in_mid_epoch_with_its_own_generators_and_share_of_the_data(ranks):
    first, second = outcome(ranks[1]["trainer_resumes_in_mid_epoch"])
    assert first[1] != second[1] and first[-1] == second[-1]
    assert first[5] == ("validation", 4)


def test_a_save_goes_on_without_a_rank_that_does_not_come(ranks):
    first, _ = outcome(ranks[1]["rank_0_does_not_wait_for_ever_and_takes_large_places"])
    assert first == ([b"own", None], [(0, 9_000_000), (1, 9_000_000)])


def test_one_rank_goes_on_from_the_checkpoint_of_two_with_a_warning(ranks):
    with pytest.warns(tk.CheckpointWarning, match="2 ranks saved it"):
        trainer, log = test_resume.fit(test_resume.over(16, 2), ranks[0] / "bare/1.ckpt", max_epochs=1)
    assert (log[0][:2], trainer.global_step) == ((0, 2), 8)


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
    assert [type(place) for place in stored["loops"]["fit_loop"]["state_dict"]["tensorkeep"]] == [bytes, bytes]
