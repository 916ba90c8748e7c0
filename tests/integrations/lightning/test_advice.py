"""Each test provokes a message, does as it says, and checks the values."""

import pytest
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.integrations.lightning import load_from_checkpoint
from tests.integrations.lightning.parts import Net, fit, values
from tests.training import assert_same

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


class WithCode(Net):
    def __init__(self, code, ignores=False):
        super().__init__()
        self.save_hyperparameters(ignore=["code"] * ignores)
        self.code = code


def test_a_hyperparameter_that_is_code_is_ignored_and_passed(root):
    with pytest.warns(tk.CheckpointWarning, match=r"Pass code= to load_from_checkpoint\(\), and ignore=\['code'\]"):
        fit(root / "told", 1, WithCode(abs))
    trained = fit(root / "followed", 1, WithCode(abs, ignores=True)).lightning_module
    for name in ("told", "followed"):
        loaded = load_from_checkpoint(WithCode, root / name / "last.ckpt", code=abs)
        assert_same((loaded.state_dict(), loaded.code), (trained.state_dict(), abs))


def test_a_run_starts_afresh_once_its_unfinished_save_is_deleted(root):
    (root / "last.ckpt").mkdir(parents=True)
    with pytest.raises(tk.NotFoundError, match="Delete it to start afresh"):
        fit(root, 1, ckpt_path="last")
    (root / "last.ckpt").rmdir()
    assert_same(values(fit(root, 1, ckpt_path="last")), values(fit(root / "other", 1)))


def test_the_original_of_a_converted_file_loads_and_the_conversion_restores(root):
    trained = fit(root, 1, ours=False).lightning_module
    assert CliRunner().invoke(app, ["import", str(root / "last.ckpt"), str(root / "imported")]).exit_code == 0
    with pytest.raises(tk.MismatchError, match=r"Pass the original \.ckpt, .* or use tk.restore"):
        load_from_checkpoint(Net, root / "imported")
    tk.restore({"model": (restored := Net(seed=1))}, root / "imported")
    for module in (restored, load_from_checkpoint(Net, root / "last.ckpt")):
        assert_same(module.state_dict(), trained.state_dict())
