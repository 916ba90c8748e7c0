import os
import random
import runpy
import signal
import time
from pathlib import Path

import accelerate
import pytest

import tensorkeep as tk
from tests.cli.test_commands import run  # noqa: F401
from tests.integrations.accelerate.script import Script
from tests.training import assert_same, flip


def numbers(root):
    return sorted(int(name.removeprefix("checkpoint_")) for name in os.listdir(root / "checkpoints"))


def save(script):
    return script.accelerator.save_state()


@pytest.mark.parametrize("blocking", [True, False])
def test_folders_count_on_from_iteration_and_the_highest_stay(tmp_path, monkeypatch, blocking):
    monkeypatch.chdir(tmp_path)
    script = Script("run", project={"iteration": 7, "total_limit": 2})
    script.accelerator.register_save_state_pre_hook(lambda _, __, folder: Path(folder, "note").write_text("hook"))

    folders = [script.accelerator.save_state(blocking=blocking) for _ in range(4)]
    script.accelerator.end_training()

    assert folders == [Path("run", "checkpoints", f"checkpoint_{n}") for n in range(7, 11)]
    assert script.accelerator.save_iteration == 11
    assert os.listdir("run") == ["checkpoints"]
    assert numbers(tmp_path / "run") == [9, 10]


def test_a_resumed_run_takes_the_newest_and_counts_on_after_it(root):
    first = Script(root, project={"total_limit": 2}).train(11, save)
    second = Script(root, seed=1, project={"total_limit": 2})
    second.accelerator.load_state()
    assert_same(second.values(), first.values())
    assert save(second).name == "checkpoint_11"
    assert numbers(root) == [10, 11]


def test_the_commands_see_a_projects_folders_and_those_of_any_name(root, tmp_path, run):  # noqa: F811
    script = Script(root, project={"total_limit": 2}).train(2, save)
    assert f"{root}/checkpoints" in run("ls", root).out
    assert run("tag", root / "checkpoints", 0, "first").code == 0
    script.train(4, save)
    assert numbers(root) == [0, 2, 3]

    accelerator = Script(tmp_path / "plain").accelerator
    accelerator.project_configuration.automatic_checkpoint_naming = False
    paths = [str(tmp_path / "named" / name) for name in ("step_100", "epoch_0")]
    for path in paths:
        accelerator.save_state(path)
    accelerator.end_training()
    assert [line["path"] for line in run("verify", tmp_path / "named", "--json").data if line["ok"]] == paths
    assert tk.open(tmp_path / "named", which=100).path == paths[0]


def test_a_new_run_does_not_replace_a_checkpoint_that_is_to_stay(root):
    wanted = Script(root).train(2, save).values()
    with pytest.raises(ValueError, match=r"already exists.*iteration=2"):
        save(Script(root, seed=1))
    assert_same(tk.load(root / "checkpoints")["model"], wanted["model"])


def test_a_checkpoint_that_has_lost_its_manifest_is_named_and_alone_is_no_checkpoint(root):
    script = Script(root).train(2, save)
    (root / "checkpoints/checkpoint_1/manifest.json").unlink()
    with pytest.warns(UserWarning, match="checkpoint_0 and passed over.*checkpoint_1 has its data"):
        script.accelerator.load_state()
    (root / "checkpoints/checkpoint_0/manifest.json").unlink()
    with pytest.raises(tk.NotFoundError):
        script.accelerator.load_state()


def test_damaged_diverged_and_unfinished_checkpoints_are_passed_over(root):
    script = Script(root).train(1, save)
    wanted = script.values()
    script.train(2, save)
    flip(next((root / "checkpoints/checkpoint_1").glob("*.safetensors")))
    script.model[0].bias.data.fill_(float("nan"))
    with pytest.warns(UserWarning, match="NaN"):
        save(script)
    (root / "checkpoints/checkpoint_3").mkdir()

    resumed = Script(root, seed=1)
    with pytest.warns(UserWarning, match="checkpoint_0 and passed over.*checkpoint_2 has NaN.*checkpoint_1"):
        resumed.accelerator.load_state()

    assert_same(resumed.values(), wanted)
    assert save(resumed).name == "checkpoint_3"


def test_an_empty_project_is_an_error_and_not_a_fresh_start(root):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        Script(root).accelerator.load_state()


def test_a_run_switches_over_half_way_and_prunes_accelerates_folders_too(root):
    theirs = Script(root, kind=accelerate.Accelerator, project={"total_limit": 2}).train(4, save)
    ours = Script(root, seed=1, project={"total_limit": 2})
    ours.accelerator.load_state()
    assert_same(ours.values(), theirs.values())

    wanted = ours.train(5, save).values()
    assert numbers(root) == [3, 4]
    ours.train(6).accelerator.load_state()
    assert_same(ours.values(), wanted)


def test_a_failed_save_prunes_nothing(root, monkeypatch):
    def full(*_, **__):
        raise tk.StorageError("no space")

    script = Script(root, project={"total_limit": 1}).train(1, save)
    monkeypatch.setattr("tensorkeep.storage.local.LocalStore.commit", full)
    with pytest.raises(tk.StorageError):
        save(script)
    assert numbers(root) == [0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_kill_with_a_total_limit_of_one_always_leaves_a_checkpoint(root):
    delays = random.Random(0)
    script = Script(root, project={"total_limit": 1}).train(1, save)
    wanted = script.values()
    for _ in range(15):
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            try:
                save(script)
                os.write(tell, b"!")
                while True:
                    save(script)
            finally:
                os._exit(1)
        os.close(tell)
        assert os.read(ready, 1) == b"!"
        os.close(ready)
        time.sleep(delays.random() * 0.03)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)

        script.model[0].bias.data.zero_()
        script.accelerator.load_state()
        assert_same(script.values(), wanted)
    save(script)
    assert len(numbers(root)) == 1


@pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")
def test_the_example_ends_on_the_same_weights_with_and_without_a_stop(tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples/accelerate_training.py"))["main"]
    main(tmp_path / "whole")
    main(tmp_path / "stopped", stop=45)
    main(tmp_path / "stopped")
    whole, _, resumed, end = capsys.readouterr().out.splitlines()
    assert (resumed, end) == ("Resumed after step 40", whole)
