import copy
import os
import shutil
import threading

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.experts import BatchTensorDescriptor, ExpertBackend, load_weights, store_experts
from tests.training import assert_same, flip, frozen


def make(seed=0, **options):
    torch.manual_seed(seed)
    expert = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 4), nn.BatchNorm1d(4))
    opt = torch.optim.Adam(expert.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    schema = (BatchTensorDescriptor(3),)
    return ExpertBackend("e", expert, opt, args_schema=schema, max_batch_size=4, scheduler=schedule, **options)


def learn(backend, steps=1):
    for _ in range(steps):
        data = torch.Generator().manual_seed(backend.update_count)
        backend.backward(torch.randn(4, 3, generator=data), torch.randn(4, 4, generator=data))
    return backend


def everything(backend):
    return frozen({"m": backend.expert, "o": backend.opt, "s": backend.scheduler, "n": backend.update_count})


def test_forward_and_backward_are_the_modules_own():
    backend, batch, grad = make(), torch.randn(4, 3), torch.randn(4, 4)
    assert backend.outputs_schema == (BatchTensorDescriptor(4),)
    assert backend.expert.training and backend.expert[2].num_batches_tracked == 0
    twin, leaf = copy.deepcopy(backend.expert), batch.clone().requires_grad_()
    expected = twin(leaf.clone())
    expected.backward(grad)
    torch.optim.Adam(twin.parameters(), 0.1).step()
    (output,) = backend.forward(batch.clone())
    assert not output.requires_grad
    assert_same(output, expected)
    assert_same(backend.backward(batch, grad), (leaf.grad,))
    assert_same(backend.expert[1].weight, twin[1].weight)
    assert (backend.update_count, backend.scheduler.last_epoch) == (1, 1)


def test_integer_inputs_get_zeros_for_gradients():
    expert = nn.Embedding(5, 2)
    schema = BatchTensorDescriptor(dtype=torch.int64)
    backend = ExpertBackend("e", expert, torch.optim.SGD(expert.parameters(), 1), args_schema=schema, max_batch_size=2)
    before = expert.weight[3].detach().clone()
    assert_same(backend.backward(torch.tensor([3]), torch.ones(1, 2)), (torch.tensor([0]),))
    assert_same(expert.weight[3], before - 1)


@pytest.mark.parametrize(
    "shapes",
    [[(5, 3), (5, 4)], [(0, 3), (0, 4)], [(4, 2), (4, 4)], [(4, 3), (4, 5)], [(4, 3), (2, 4)], [(4, 3)], [(), ()]],
)
def test_a_batch_that_does_not_fit_changes_nothing(shapes):
    backend = learn(make())
    before = everything(backend)
    with pytest.raises(ValueError, match="expert 'e'"):
        backend.backward(*map(torch.ones, shapes))
    with pytest.raises(ValueError, match="float64"):
        backend.forward(torch.ones(2, 3, dtype=torch.float64))
    assert_same(everything(backend), before)


def test_every_store_adds_one_checkpoint_and_moves_the_link(tmp_path):
    experts = {"ffn.0": make(), "é [1]": make(1)}
    for _ in range(3):
        store_experts(experts, tmp_path)
    for name in experts:
        assert sorted(os.listdir(tmp_path / name)) == [
            "checkpoint_0",
            "checkpoint_1",
            "checkpoint_2",
            "checkpoint_last",
        ]
    store_experts(experts, str(tmp_path), keep=1)
    assert sorted(os.listdir(tmp_path / "ffn.0")) == ["checkpoint_3", "checkpoint_last"]
    assert tk.open(tmp_path / "ffn.0" / "checkpoint_last").step == 3


def test_loading_takes_the_newest_good_checkpoint_and_training_goes_on_exactly(tmp_path):
    trained, fresh, absent = learn(make(), 2), make(1), make(2)
    store_experts({"a": trained}, tmp_path)
    store_experts({"a": learn(trained)}, tmp_path)
    flip(next((tmp_path / "a" / "checkpoint_1").glob("*.safetensors")))
    with pytest.warns(match="checkpoint_1"), pytest.warns(match="'b' is left as it is"):
        load_weights({"b": absent, "a": fresh}, tmp_path)
    assert fresh.update_count == 2
    assert_same(everything(learn(fresh)), everything(trained))
    assert_same(everything(absent), everything(make(2)))


def test_stores_during_training_on_another_thread_are_consistent(tmp_path):
    backend, stop = make(), threading.Event()

    def train():
        while not stop.wait(0.0005) and backend.update_count < 500:
            learn(backend)

    threads = [threading.Thread(target=store_experts, args=({"a": backend}, tmp_path)) for _ in range(8)]
    (trainer := threading.Thread(target=train)).start()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stop.set()
    trainer.join()
    replay, checkpoints = make(), tk.checkpoints(tmp_path / "a")
    assert len({checkpoint["update_count"] for checkpoint in checkpoints}) > 1
    assert len(checkpoints) == 8
    for checkpoint in checkpoints:
        learn(replay, checkpoint["update_count"] - replay.update_count)
        assert_same(checkpoint["model"], replay.expert.state_dict())


@pytest.mark.parametrize("name", ["..", "../out", "/tmp/out", "a/b", "a\\b", "", ".", 3])
def test_a_name_cannot_lead_out_of_the_directory(tmp_path, name):
    for call in (store_experts, load_weights):
        with pytest.raises(ValueError, match="name"):
            call({"fine": make(), name: make()}, tmp_path / "experts")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_expert_learns_whatever_mode_its_caller_is_in(mode):
    backend = make()
    with mode():
        learn(backend)
    assert_same(everything(learn(backend)), everything(learn(make(), 2)))


def test_an_expert_that_works_in_place_leaves_the_batch_alone():
    batch = -torch.ones(4, 3)
    make().forward(batch)
    assert_same(batch, -torch.ones(4, 3))


def test_nested_outputs_are_flattened():
    class Nested(nn.Linear):
        def forward(self, batch):
            output = super().forward(batch)
            return {"one": output, "more": (None, [2 * output])}

    expert, batch = Nested(3, 3), torch.randn(4, 3)
    opt = torch.optim.SGD(expert.parameters(), 0)
    backend = ExpertBackend("e", expert, opt, args_schema=BatchTensorDescriptor(3), max_batch_size=4)
    one, two = backend.forward(batch)
    assert_same(two, 2 * one)
    torch.testing.assert_close(backend.backward(batch, one, one)[0], 3 * one @ expert.weight)


def test_a_scheduler_that_needs_a_metric_is_stored_and_left_to_the_caller(tmp_path):
    backend, fresh = make(), make(1)
    for each in (backend, fresh):
        each.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(each.opt)
    learn(backend, 2).scheduler.step(0.5)
    store_experts({"e": backend}, tmp_path)
    load_weights({"e": fresh}, tmp_path)
    assert (fresh.update_count, fresh.scheduler.last_epoch, fresh.scheduler.best) == (2, 1, 0.5)


def test_a_descriptor_takes_numpy_sizes_and_only_torch_dtypes():
    assert BatchTensorDescriptor(np.prod([2, 3])) == BatchTensorDescriptor(6)
    with pytest.raises(ValueError, match=r"torch\.float32"):
        BatchTensorDescriptor(6, dtype="float32")


def test_a_link_that_a_copy_has_made_a_folder_becomes_a_link_again(tmp_path):
    backend = make()
    store_experts({"e": backend}, tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    store_experts({"e": learn(backend)}, tmp_path / "new", keep=1)
    assert sorted(os.listdir(tmp_path / "new/e")) == ["checkpoint_1", "checkpoint_last"]
    assert os.readlink(tmp_path / "new/e/checkpoint_last") == "checkpoint_1"

    shutil.copytree(tmp_path / "old", tmp_path / "tagged")
    assert CliRunner().invoke(app, ["tag", str(tmp_path / "tagged/e"), "0", "first"]).exit_code == 0
    store_experts({"e": backend}, tmp_path / "tagged")
    assert os.readlink(tmp_path / "tagged/e/checkpoint_last") == "checkpoint_1"


def test_a_checkpoint_of_the_users_under_the_links_name_stays(tmp_path, caplog):
    tk.save({"mine": 1}, tmp_path / "e/checkpoint_last")
    store_experts({"e": make()}, tmp_path)
    assert sorted(os.listdir(tmp_path / "e")) == ["checkpoint_0", "checkpoint_last"]
    assert tk.load(tmp_path / "e/checkpoint_last") == {"mine": 1}
    assert "Could not point" in caplog.text
