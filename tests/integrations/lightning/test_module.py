import enum
from argparse import Namespace
from dataclasses import dataclass

import attrs
import lightning
import pytest
import pytorch_lightning
import torch
from omegaconf import OmegaConf
from torch import nn
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.integrations.lightning import CheckpointIO, load_from_checkpoint
from tests.integrations.lightning.parts import Net, fit, trainer
from tests.training import assert_same


class Mode(enum.Enum):
    FAST = "fast"


@dataclass
class Shape:
    sizes: tuple[int, int]
    mode: Mode


class Configured(lightning.LightningModule):
    def __init__(self, shape: Shape, args, activation=nn.Tanh):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(*shape.sizes), activation())


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size=1):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 4), batch_size=self.hparams.batch_size)


class OldStyle(pytorch_lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(1, width)


def save(made, module, path):
    made.strategy.connect(module)
    made.save_checkpoint(path)


@pytest.mark.parametrize("ours", [True, False])
def test_a_module_is_built_from_its_hyperparameters_and_keywords(root, ours):
    trained = fit(root, 1, Net(width=5), ours=ours).lightning_module
    loaded = load_from_checkpoint(Net, root / "last.ckpt", seed=3)
    assert dict(loaded.hparams) == {"width": 5, "seed": 3, "sharded": False}
    assert_same(loaded.state_dict(), trained.state_dict())


def test_the_path_may_have_lightnings_keyword(root):
    trained = fit(root, 1).lightning_module
    assert_same(load_from_checkpoint(Net, checkpoint_path=root / "last.ckpt").state_dict(), trained.state_dict())
    with pytest.raises(TypeError, match="Name one checkpoint"):
        load_from_checkpoint(Net, "")


def test_an_export_is_a_file_of_lightnings_and_an_import_points_back_to_its_source(root):
    trained = fit(root, 1, Net(width=5)).lightning_module
    file = tk.export(root / "last.ckpt", root / "file.ckpt", to="torch")
    assert_same(Net.load_from_checkpoint(file).state_dict(), trained.state_dict())

    assert CliRunner().invoke(app, ["import", str(file), str(root / "imported.ckpt")]).exit_code == 0
    with pytest.raises(tk.MismatchError, match=r"original \.ckpt"):
        load_from_checkpoint(Net, root / "imported.ckpt")


def test_a_data_module_and_a_file_of_hyperparameters_work_too(root):
    trainer(root, 1).fit(Net(), Data(batch_size=2))
    (root / "hparams.yaml").write_text("seed: 9")
    assert load_from_checkpoint(Data, root / "last.ckpt").hparams.batch_size == 2
    assert load_from_checkpoint(Net, root / "last.ckpt", "cpu", root / "hparams.yaml").hparams.seed == 9
    with pytest.raises(TypeError, match="class"):
        load_from_checkpoint(Net(), root / "last.ckpt")


def test_hyperparameters_get_their_types_back_and_code_must_be_passed_again(root):
    module = Configured(Shape((2, 3), Mode.FAST), Namespace(lr=0.1, inner=Namespace(n=[1])), nn.ReLU)
    with pytest.warns(UserWarning, match="hyper_parameters/activation .* left out"):
        save(trainer(root, 1), module, root / "a.ckpt")

    with pytest.raises(tk.MismatchError, match=r"types back: activation\."):
        load_from_checkpoint(Configured, root / "a.ckpt")
    loaded = load_from_checkpoint(Configured, root / "a.ckpt", activation=nn.ReLU)

    assert dict(loaded.hparams) == dict(module.hparams)
    assert_same(loaded.state_dict(), module.state_dict())


def test_the_pytorch_lightning_package_takes_the_plug_in_too(root):
    module = OldStyle(3)
    save(pytorch_lightning.Trainer(accelerator="cpu", plugins=[CheckpointIO()], logger=False), module, root / "a.ckpt")
    assert_same(load_from_checkpoint(OldStyle, root / "a.ckpt").state_dict(), module.state_dict())


class WithConfig(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()


class AllConfig(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


@pytest.mark.parametrize("kind", [WithConfig, AllConfig])
def test_omegaconf_comes_back_as_it_does_without_the_plug_in(root, kind):
    config = OmegaConf.create({"lr": 0.1, "same": "${lr}", "inner": {"dir": "${hydra:run.dir}", "sizes": [1, "???"]}})
    save(trainer(root, 1, ours=False), kind(config), root / "theirs.ckpt")
    save(trainer(root, 1), kind(config), root / "ours.ckpt")

    theirs = kind.load_from_checkpoint(root / "theirs.ckpt", weights_only=False).hparams
    ours = load_from_checkpoint(kind, root / "ours.ckpt").hparams

    assert (type(ours), repr(ours)) == (type(theirs), repr(theirs))
    config = ours.config if kind is WithConfig else ours
    assert (OmegaConf.is_dict(config), OmegaConf.is_list(config.inner.sizes), config.same) == (True, True, 0.1)


@attrs.define
class Sizes:
    width: int


class WithAttrs(lightning.LightningModule):
    def __init__(self, config: Sizes):
        super().__init__()
        self.save_hyperparameters()


def test_a_record_never_comes_back_as_a_dict(root):
    save(trainer(root, 1), WithAttrs(Sizes(3)), root / "a.ckpt")
    assert load_from_checkpoint(WithAttrs, root / "a.ckpt").hparams.config == Sizes(3)
    with pytest.raises(tk.MismatchError, match="types back: config"):
        load_from_checkpoint(WithConfig, root / "a.ckpt")
