import importlib
from types import SimpleNamespace

import pytest
import torch

from tensorkeep.compat.fit_loop import POINTS, FitLoop
from tensorkeep.compat.lightning import build, migrate

pytestmark = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])


def test_an_old_checkpoint_is_migrated(package):
    old = {"pytorch-lightning_version": "1.5.0", "epoch": 2, "global_step": 7}
    assert "fit_loop" in migrate(importlib.import_module(f"{package}.core.saving"), old)["loops"]


def test_a_module_is_built_from_hyperparameters_arguments_and_state(package):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self, size, name):
            super().__init__()
            self.weight, self.name = torch.nn.Parameter(torch.zeros(size)), name

    checkpoint = {"hyper_parameters": {"size": 2}, "state_dict": {"weight": torch.ones(2)}}
    built = build(importlib.import_module(f"{package}.core.saving"), Module, checkpoint, True, {"name": "given"})
    assert (built.weight.tolist(), built.name) == ([1, 1], "given")


def test_the_fit_loop_has_every_method_that_is_followed(package):
    loop = importlib.import_module(package).Trainer(accelerator="cpu", logger=False).fit_loop
    follower = SimpleNamespace(**{point: lambda original, point=point: point for point in POINTS})
    before = set(vars(loop)), set(vars(loop.epoch_loop))

    with FitLoop(loop).followed_by(follower):
        assert (loop.on_advance_end(), loop.epoch_loop.val_loop.run()) == ("end_epoch", "validate")

    assert (set(vars(loop)), set(vars(loop.epoch_loop))) == before
