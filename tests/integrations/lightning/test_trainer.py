import runpy
import shutil
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.integrations.lightning import CheckpointIO
from tests.integrations.lightning.parts import Net, fit, names, values
from tests.minio import minio, s3_root  # noqa: F401
from tests.training import assert_same, flip


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return values(fit(tmp_path_factory.mktemp("whole"), 4, ours=False))


@pytest.mark.parametrize("ckpt_path", ["last", "epoch=1.ckpt"])
def test_fit_resumes_bit_for_bit(root, uninterrupted, ckpt_path):
    fit(root, 2)
    assert tk.open(root / "last.ckpt").step == 8
    resumed = fit(root, 4, Net(seed=1), ckpt_path if ckpt_path == "last" else root / ckpt_path)
    assert_same(values(resumed), uninterrupted)


def test_the_plug_in_gives_back_the_dict_that_lightning_itself_would(root):
    fit(root, 2, ours=False)
    theirs = torch.load(root / "last.ckpt")
    shutil.rmtree(root)
    fit(root, 2)
    ours = CheckpointIO().load_checkpoint(root / "last.ckpt")
    del ours["loops"]["fit_loop"]["state_dict"]["tensorkeep"]
    assert_same(ours, theirs)
    assert ours["state_dict"]._metadata == theirs["state_dict"]._metadata


@pytest.mark.parametrize("save_last", [True, "link"])
def test_the_best_and_the_last_stay_as_they_do_with_lightnings_own(tmp_path, save_last):
    keep = {"monitor": "score", "save_top_k": 2, "save_last": save_last}
    theirs, ours = fit(tmp_path / "theirs", 6, ours=False, keep=keep), fit(tmp_path / "ours", 6, keep=keep)

    assert names(tmp_path / "ours") == names(tmp_path / "theirs") == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    listed = [checkpoint.path.rpartition("/")[2] for checkpoint in tk.checkpoints(tmp_path / "ours")]
    assert listed == ["epoch=1.ckpt", "epoch=3.ckpt", *["last.ckpt"] * (save_last is True)]
    for name in names(tmp_path / "ours"):
        assert_same(
            tk.load(tmp_path / "ours" / name)["state_dict"], torch.load(tmp_path / "theirs" / name)["state_dict"]
        )
    data = Net().train_dataloader()
    assert ours.test(None, data, "best", verbose=False) == theirs.test(None, data, "best", verbose=False)


def test_a_run_switches_over_from_ckpt_files(root, uninterrupted):
    fit(root, 2, ours=False)
    resumed = fit(root, 4, Net(seed=1), "last")
    assert_same(values(resumed), uninterrupted)
    assert names(root) == ["epoch=3.ckpt", "last.ckpt"]
    assert tk.open(root / "last.ckpt").step == 16


def test_last_falls_back_when_its_first_save_was_killed(root, uninterrupted):
    fit(root, 2)
    (root / "last.ckpt/manifest.json").unlink()
    with pytest.warns(UserWarning, match=r"did not finish. Took .*epoch=1\.ckpt"):
        resumed = fit(root, 4, Net(seed=1), "last")
    assert_same(values(resumed), uninterrupted)


def test_a_missing_or_damaged_checkpoint_is_an_error(root):
    fit(root, 1)
    flip(next((root / "last.ckpt").glob("*.safetensors")))
    with pytest.raises(tk.CorruptError):
        fit(root, 2, ckpt_path=root / "last.ckpt")
    with pytest.raises(FileNotFoundError):
        fit(root, 2, ckpt_path=root / "other.ckpt")


def test_fit_raises_a_failure_of_its_last_save(root, gate):
    gate.error = tk.StorageError("no space")
    gate.is_open.set()
    with pytest.raises(tk.StorageError, match="no space"):
        fit(root, 1, keep={"save_last": False})


def test_best_and_last_do_not_wait_for_the_disk_and_the_old_goes_after_them(root, gate):
    plugin, weight = CheckpointIO(), torch.zeros(3)
    gate.is_open.set()
    plugin.save_checkpoint({"w": weight}, root / "old.ckpt")
    plugin.wait()
    gate.is_open.clear()

    plugin.save_checkpoint({"w": weight.add_(1)}, root / "new.ckpt")
    plugin.remove_checkpoint(root / "old.ckpt")
    plugin.save_checkpoint({"w": weight.add_(1)}, root / "last.ckpt")
    weight.add_(1)
    assert tk.open(root / "old.ckpt")["w"].tolist() == [0] * 3
    gate.is_open.set()
    plugin.teardown()

    assert [plugin.load_checkpoint(root / name)["w"][0] for name in names(root)] == [2, 1]


def test_the_old_checkpoint_stays_if_the_new_one_fails(root, gate):
    plugin = CheckpointIO()
    gate.is_open.set()
    plugin.save_checkpoint({"n": 1}, root / "old.ckpt")
    plugin.wait()
    gate.is_open.clear()
    plugin.save_checkpoint({"n": 2}, root / "new.ckpt")
    plugin.remove_checkpoint(root / "old.ckpt")
    gate.error = tk.StorageError("no space")
    gate.is_open.set()

    with pytest.raises(tk.StorageError, match="no space"):
        plugin.wait()

    assert names(root) == ["old.ckpt"]
    assert plugin.load_checkpoint(root / "old.ckpt") == {"n": 1}


def test_the_plug_in_saves_to_an_object_store(s3_root):  # noqa: F811
    plugin = CheckpointIO()
    for n in (1, 2):
        plugin.save_checkpoint({"w": torch.full((2,), n)}, f"{s3_root}/{n}.ckpt")
    plugin.remove_checkpoint(f"{s3_root}/1.ckpt")
    assert plugin.load_checkpoint(f"{s3_root}/2.ckpt")["w"].tolist() == [2, 2]
    with pytest.raises(tk.NotFoundError):
        tk.open(f"{s3_root}/1.ckpt")


@pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")
def test_the_example_resumes_and_keeps_the_best_two_and_the_last(root):
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples/lightning_training.py"))["main"]
    main(root, epochs=2)
    main(root, epochs=4)
    assert names(root) == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert tk.open(root / "last.ckpt").step == 64


def test_an_evaluator_follows_a_fit(root):
    following, module = tk.follow(root, timeout=0), Net(seed=1)
    first, checkpoint = fit(root, 1), next(following)
    fit(root, 2, ckpt_path="last")
    tk.restore({"state_dict": module}, checkpoint)
    assert_same(dict(module.state_dict()), dict(first.lightning_module.state_dict()))
    assert [checkpoint.step for checkpoint in following] == [8]
