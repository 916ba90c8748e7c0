"""Advice about roots, mirrors and addresses. Each test provokes a message, does as it says, and checks the values."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tests.api.test_advice import a_full_folder, command, loaded, told
from tests.children import PATIENCE
from tests.minio import minio, s3_root  # noqa: F401
from tests.roots import fill, resumed, steps, weights
from tests.storage.proxy import COMMIT, proxied, refusal
from tests.training import assert_same, flip, frozen

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


def a_checkpoint(path):
    return tk.save(weights(1), path).path


def a_root(path):
    return fill(path, [1])


@pytest.mark.parametrize(
    ("make", "occupy", "advice"),
    [
        (a_root, None, "Pass another DST"),
        (a_root, a_checkpoint, "not a root. Copy to another folder"),
        (a_checkpoint, a_full_folder, "notes. Copy to a new folder"),
        (a_checkpoint, a_root, "no step. Copy to a new folder"),
    ],
)
def test_another_folder_takes_a_copy_that_one_has_refused(tmp_path, make, occupy, advice):
    make(source := tmp_path / "source")
    if occupy:
        occupy(tmp_path / "taken")
    status, printed = command("copy", source, tmp_path / "taken" if occupy else source)
    assert status and advice in printed
    assert command("copy", source, tmp_path / "other")[0] == 0 and loaded(tmp_path / "other") == 1


def test_force_replaces_a_roots_checkpoint_of_the_same_step(root, tmp_path):
    source = fill(tmp_path / "source", [{"step": 1, "weight": 2}])
    status, printed = command("copy", source, a_root(root))
    assert status and "Pass --force to replace them" in printed and loaded(root) == 1
    assert command("copy", source, root, "--force")[0] == 0 and loaded(root) == 2


def test_another_folder_is_the_mirror_in_place_of_a_checkpoint(root, tmp_path):
    a_checkpoint(tmp_path / "taken")
    with told("Pass another folder as the mirror"):
        fill(root, [1], mirror=tmp_path / "taken")
    fill(root, [2], mirror=tmp_path / "other")
    assert resumed(tmp_path / "other") == 2


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_mirror_that_another_writer_has_used_is_gone_on_from_or_left(root, tmp_path, goes_on):
    mirror, state = tmp_path / "mirror", weights(1)
    with (
        told("call restore() to go on from the newest of both roots, or pass another mirror"),
        tk.Checkpointer(root, state, mirror=mirror) as ckpt,
    ):
        ckpt.restore()
        fill(tmp_path / "second", [4, 5])
        os.rename(tmp_path / "second", mirror)
        ckpt.save(1)
    chosen = mirror if goes_on else tmp_path / "other"
    with tk.Checkpointer(root, state, mirror=chosen) as ckpt:
        assert ckpt.restore().step == state["w"][0] == (5 if goes_on else 1)
        state["w"].data.fill_(6)
        ckpt.save(6)
    assert resumed(chosen) == 6


def test_verify_names_the_checkpoints_that_share_a_damaged_file(root, caplog):
    state = {"model": torch.nn.Linear(1024, 1024).requires_grad_(False)}
    with tk.Checkpointer(root, state) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step).result()
        flip(max((root / "checkpoint_3").iterdir(), key=lambda file: file.stat().st_size))
        ckpt.save(4)
    assert "Run `tensorkeep verify` on the root" in caplog.text
    outcomes = json.loads(CliRunner().invoke(app, ["verify", str(root), "--json"]).stdout)
    assert [outcome["ok"] for outcome in outcomes] == [False, False, False, True]
    assert_same(tk.load(root), frozen(state))


def test_the_folder_beside_an_empty_latest_loads(root):
    (root / "global_step1").mkdir(parents=True)
    torch.save({"module": {"w": torch.ones(2)}}, root / "global_step1/mp_rank_00_model_states.pt")
    (root / "latest").write_text("")
    with told("Pass the path of that folder"):
        tk.load(root)
    assert loaded(root / "global_step1") == 1


def test_a_file_of_torch_loads_where_one_of_another_kind_does_not(tmp_path):
    (file := tmp_path / "weights.pt").write_text("a note in place of the weights")
    with told("Pass a file of torch.save or safetensors"):
        tk.load(file)
    torch.save(weights(1), file)
    assert loaded(file) == 1


def test_a_signal_is_left_to_maybe_save(root):
    class Interrupted:
        """Gets its signal in the middle of a save."""

        def state_dict(self):
            while pending:
                signal.raise_signal(pending.pop())
            return {}

        def load_state_dict(self, state):
            pass

    pending, state = [], weights(1) | {"other": Interrupted()}
    with tk.Checkpointer(root, state) as ckpt:
        usual = signal.signal(signal.SIGUSR1, lambda *_: ckpt.save(2))
        pending.append(signal.SIGUSR1)
        try:
            with told("with every=, maybe_save() handles signals"):
                ckpt.save(1)
        finally:
            signal.signal(signal.SIGUSR1, usual)
    with pytest.raises(SystemExit), tk.Checkpointer(root, state, every=100) as ckpt:
        signal.raise_signal(signal.SIGUSR1)
        ckpt.maybe_save(1)
    assert loaded(root) == 1 and steps(root) == [1]


def test_a_url_is_passed_as_text_with_its_credentials_in_the_environment(s3_root):  # noqa: F811
    for spelling, advice in [
        (Path(s3_root), "Pass a str, not a Path"),
        (s3_root.replace("://", "://user:secret@"), "Give credentials and the endpoint in the environment"),
        (s3_root.replace("s3://", "minio://"), "The address of an S3-compatible server goes in AWS_ENDPOINT_URL"),
    ]:
        with told(advice):
            fill(spelling, [1])
    assert resumed(fill(s3_root, [1])) == 1


def test_a_bucket_does_without_replicas(s3_root):  # noqa: F811
    with told("Leave them out"):
        fill(s3_root, [1], replicas=1)
    assert resumed(fill(s3_root, [1])) == 1


def test_a_full_bucket_takes_the_save_once_it_has_room(minio):  # noqa: F811
    with proxied(minio) as proxy:
        fill(address := minio.new_root(), [1], storage_options=proxy.options)
        proxy.intercept = lambda request: request.line.startswith("PUT") and refusal(507, "XMinioStorageFull")
        with told("Make room in the store"):
            fill(address, [2], storage_options=proxy.options)
        assert loaded(address, storage_options=proxy.options) == 1
        proxy.intercept = lambda request: None
        fill(address, [2], storage_options=proxy.options)
        assert loaded(address, storage_options=proxy.options) == 2


@pytest.mark.parametrize("later", [False, True])
def test_a_busy_bucket_takes_the_save_later_or_with_more_retries(minio, later):  # noqa: F811
    with proxied(minio) as proxy:
        address, options = minio.new_root(), proxy.options
        proxy.spoil(COMMIT, "busy")
        with told("Try again later, or raise retry_config"):
            tk.save(weights(1), address, storage_options=options)
        refused = len(proxy.seen(COMMIT))
        proxy.heal()
        if not later:
            proxy.spoil(COMMIT, "busy", times=refused)
            options["retry_config"]["max_retries"] = refused + 1
        tk.save(weights(1), address, storage_options=options)
        assert loaded(address, storage_options=options) == 1


def fill_and_tell(root, told_to):
    try:
        told_to.put(str(fill(root, [2])))
    except tk.CheckpointError as error:
        told_to.put(str(error))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_spawned_process_reaches_a_bucket_that_a_forked_one_cannot(s3_root):  # noqa: F811
    def run(method):
        context = multiprocessing.get_context(method)
        (child := context.Process(target=fill_and_tell, args=(s3_root, queue := context.Queue()), daemon=True)).start()
        said = queue.get(timeout=PATIENCE)
        child.join()
        return said

    fill(s3_root, [1])
    assert 'Start this process with multiprocessing\'s "spawn"' in run("fork")
    assert run("spawn") == s3_root and resumed(s3_root) == 2
