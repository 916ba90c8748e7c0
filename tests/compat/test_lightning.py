import importlib

import pytest
import torch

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
