"""Lightning, Accelerate and DeepSpeed resume bit for bit on CUDA, and their first save finds its memory pinned."""

import logging
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.gpu.device import (
    WIDTH,
    assert_never_blocked,
    busy,
    counted,
    cuda,
    lag,
    local,
    make_model,
    settle,
    slow_copies,
    train,
)
from tests.integrations import deepspeed_engines as engines
from tests.launch import launch, outcome
from tests.training import assert_same, frozen

pytestmark = cuda


def prepared(seed, **options):
    from accelerate.state import AcceleratorState

    from tensorkeep.integrations.accelerate import Accelerator

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(**options), make_model(seed, "cpu")
    model, optim = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    assert accelerator.device == next(model.parameters()).device == torch.device("cuda", dist.get_rank())
    return accelerator, {"model": model, "optim": optim}


def resumes_with_accelerate(folder, **options):
    accelerator, state = prepared(0, **options)
    train(state)
    settle()
    with counted() as counts:
        with busy():
            accelerator.save_state(folder, blocking=False)
        accelerator._session.wait()
    assert_never_blocked(counts)
    lag(0.1)
    train(state)
    accelerator.save_state(folder, blocking=False)
    wanted = frozen(local(train(state)))
    accelerator._session.close()
    accelerator, state = prepared(1, **options)
    accelerator.load_state(folder)
    assert_same(local(train(state)), wanted)


def accelerate(folder):
    resumes_with_accelerate(folder / "accelerate")


def accelerate_with_fsdp(folder):
    from accelerate import FullyShardedDataParallelPlugin

    if dist.get_world_size() > 1:
        with mock.patch.dict(os.environ):
            resumes_with_accelerate(folder / "fsdp", fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))


def lightning(folder):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    from tensorkeep.integrations.lightning import CheckpointIO

    path, pins = folder / "lightning.ckpt", []

    class Net(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.layers = make_model(seed, "cpu")

        def training_step(self, batch, _):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                settle()
                lag(0.1)
                self.layers[0].weight.data += 1
                with counted() as counts:
                    self.trainer.save_checkpoint(path)
                pins.append(counts.get("pins", 0))

    def fit(seed, ckpt_path):
        ranks, module = dist.get_world_size(), Net(seed)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=ranks,
            strategy=DDPStrategy() if ranks > 1 else "auto",
            plugins=[CheckpointIO()],
            max_epochs=2,
            enable_checkpointing=False,
            **quiet,
        )
        data = torch.linspace(-1, 1, 8 * WIDTH).view(8, WIDTH).sin()
        trainer.fit(module, DataLoader(data, batch_size=4), ckpt_path=ckpt_path)
        return frozen({"weights": dict(module.named_parameters()), "optim": trainer.optimizers[0]})

    wanted = fit(0, None)
    assert pins == [0]
    assert_same(fit(1, path), wanted)


def deepspeed(folder):
    os.environ["DS_ACCELERATOR"] = "cuda"
    import deepspeed

    from tensorkeep.integrations.deepspeed import load_checkpoint, save_checkpoint

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)

    def losses(engine):
        found = []
        for _ in range(2):
            found.append(engine(engines.batch(engine.global_steps).to(engine.device)))
            engine.backward(found[-1])
            engine.step()
        return [loss.detach() for loss in found]

    for stage in (2, 3):
        engine, other = (engines.make(stage, seed=seed) for seed in (0, 1))
        assert losses(engine)[0].is_cuda
        save_checkpoint(engine, folder / f"zero{stage}")
        load_checkpoint(other, folder / f"zero{stage}")
        assert_same(losses(other), losses(engine))


def start(folder):
    torch.cuda.set_device(dist.get_rank())
    slow_copies(0.001)


CASES = [accelerate, accelerate_with_fsdp, lightning, deepspeed]


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def results(request, tmp_path_factory):
    if torch.accelerator.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    return launch(request.param, [start, *CASES], tmp_path_factory.mktemp("frameworks"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_a_framework_resumes(case, results):
    outcome(results[case])
