"""An evaluator follows a run, on a disk, in a bucket and on a peer."""

import gc
import os
import pickle
import resource
import shutil
import signal
import threading
import time
import warnings
from contextlib import closing
from datetime import timedelta
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import tensorkeep as tk
from tensorkeep.peers.served import RootServer
from tensorkeep.session.pinned import Pinned
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.local import LocalStore
from tests.children import PATIENCE, child, in_child, receive
from tests.minio import minio, s3_root  # noqa: F401
from tests.peers.conftest import serve  # noqa: F401
from tests.roots import file_of, fill, steps, weights
from tests.storage.proxy import LISTING, proxied
from tests.training import assert_same, flip, frozen, make_state, train

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")
BUCKET = pytest.param("bucket", marks=pytest.mark.server)


@pytest.fixture(params=["disk", "peer", BUCKET])
def places(request, root):
    """Where the run saves, and where the evaluator looks."""
    if request.param == "bucket":
        return (request.getfixturevalue("s3_root"),) * 2
    return root, request.getfixturevalue("serve")(root).url if request.param == "peer" else root


def weight_of(checkpoint):
    state = weights(-1)
    assert tk.restore(state, checkpoint).step == checkpoint.step
    (value,) = set(state["w"].tolist())
    return value


def descriptors(root):
    """The open files of its checkpoints, deleted or not."""
    links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return [link for link in links if link.startswith(f"{root}/checkpoint")]


needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


def test_it_yields_the_newest_and_skips_those_that_it_is_too_slow_for(places):
    root, url = places
    following = tk.follow(url, timeout=0)
    fill(root, [1, 2])
    assert weight_of(next(following)) == 2
    fill(root, [3])
    assert weight_of(next(following)) == 3
    fill(root, [4, 5, 6])
    assert [weight_of(checkpoint) for checkpoint in following] == [6]


def test_a_rollback_and_a_step_that_is_saved_again_are_new(places):
    root, url = places
    following = tk.follow(url, timeout=PATIENCE)
    fill(root, [1, 2, 3])
    assert next(following).step == 3
    for step, weight in [(3, 30), (2, 20), (3, 31)]:
        fill(root, [{"step": step, "weight": weight}])
        checkpoint = next(following)
        assert (checkpoint.step, weight_of(checkpoint)) == (step, weight)


def test_it_waits_for_a_root_and_keeps_up_with_a_process_that_keeps_one(root):
    def run(pipe):
        pipe.recv()
        state = weights(size=1 << 19)
        with tk.Checkpointer(root, state, keep=1) as ckpt:
            for step in range(1, 61):
                state["w"].data.fill_(step)
                ckpt.save(step)
                if step % 20 == 0 and step < 60:
                    pipe.recv()

    state, seen = weights(size=1 << 19), []
    with child(run) as (_, pipe):
        following = tk.follow(root, timeout=PATIENCE)
        assert not root.exists()
        threading.Timer(0.1, pipe.send, [None]).start()
        for checkpoint in following:
            tk.restore(state, checkpoint)
            assert state["w"].unique().tolist() == [checkpoint.step]
            seen.append(checkpoint.step)
            if checkpoint.step == 60:
                break
            if checkpoint.step % 20 == 0:
                pipe.send(None)
    assert seen == sorted(set(seen)) and {20, 40, 60} <= set(seen)


@pytest.mark.parametrize("way", ["disk", "peer", "compressed"])
def test_the_one_in_hand_outlives_its_pruning(root, serve, way, tmp_path):  # noqa: F811
    state = train(make_state(width=640)) | {"base": torch.nn.Linear(1024, 1024).requires_grad_(False)}
    with tk.Checkpointer(root, state, keep=1, compress=way == "compressed") as ckpt:
        for step in (1, 2, 3):
            train(state)
            ckpt.save(step).result()
        assert ckpt.stats.written < ckpt.stats.size, "no file is shared"
        wanted, checkpoint = frozen(state), next(tk.follow(serve(root).url if way == "peer" else root))
        train(state)
        ckpt.save(4)
    assert steps(root) == [4]
    shutil.rmtree(root)
    live = make_state(1, width=640)
    assert tk.restore({"model": live["model"]}, checkpoint).step == 3
    assert_same(dict(live["model"].state_dict()), dict(wanted["model"]))
    assert_same(checkpoint["base/weight"], wanted["base"]["weight"])
    assert_same(tk.load(checkpoint)["base"]["bias"], wanted["base"]["bias"])
    assert tk.open(checkpoint) == checkpoint
    exported = tk.export(checkpoint, tmp_path / "base.safetensors", to="safetensors", only="base")
    assert_same(load_file(exported), dict(wanted["base"]))


@pytest.mark.parametrize("way", ["disk", "peer"])
def test_the_one_in_hand_stays_itself_when_its_step_is_saved_again(root, serve, way):  # noqa: F811
    fill(root, [1])
    checkpoint = next(tk.follow(serve(root).url if way == "peer" else root))
    fill(root, [{"step": 1, "weight": 9}])
    assert weight_of(checkpoint) == 1


@needs_proc
def test_a_lease_is_renewed_while_the_checkpoint_is_in_hand_and_no_longer(root, serve):  # noqa: F811
    following = tk.follow(serve(fill(root, [1]), lease=2).url, timeout=0)
    checkpoint = next(following)
    shutil.rmtree(root)
    time.sleep(3)
    assert weight_of(checkpoint) == 1
    assert not list(following)
    deadline = time.monotonic() + PATIENCE
    while descriptors(root):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("later", [2, 1], ids=["pruned", "saved-again"])
def test_in_a_bucket_one_that_has_gone_is_an_error_and_the_loop_goes_on(s3_root, later):  # noqa: F811
    following = tk.follow(fill(s3_root, [1]), timeout=0)
    checkpoint, state = next(following), weights(-1)
    fill(s3_root, [{"step": later, "weight": 9}], keep=1)
    for read in (lambda: tk.restore(state, checkpoint), lambda: tk.load(checkpoint), lambda: checkpoint["w"]):
        with pytest.raises(tk.CorruptError, match=r"pruned or saved again .* Go on to the next"):
            read()
    assert state["w"].tolist() == [-1] * 8
    assert [weight_of(checkpoint) for checkpoint in following] == [9]


def test_in_a_bucket_pruning_in_the_middle_of_a_restore_is_an_error(minio):  # noqa: F811
    url = minio.new_root()
    fill(url, [1], storage_options=minio.options)

    def prune(request):
        if "range" in map(str.lower, request.headers) and steps_left:
            fill(url, [steps_left.pop()], keep=1, storage_options=minio.options)

    with proxied(minio) as proxy:
        checkpoint, steps_left = next(tk.follow(url, storage_options=proxy.options)), [2]
        proxy.intercept = prune
        with pytest.raises(tk.CorruptError, match="pruned or saved again"):
            tk.restore(weights(), checkpoint)
    assert not steps_left


def test_one_that_is_pruned_before_it_is_held_makes_way_for_the_next(places):
    root, url = places
    hold, later = Pinned.hold, [2]

    def hold_late(pinned):
        if later:
            fill(root, [later.pop()], keep=1)
        return hold(pinned)

    fill(root, [1])
    with mock.patch.object(Pinned, "hold", hold_late):
        assert [weight_of(checkpoint) for checkpoint in tk.follow(url, timeout=0)] == [2]


@needs_proc
def test_only_the_one_in_hand_has_descriptors_and_the_others_are_read_by_name(root):
    kept = []
    for checkpoint in tk.follow(fill(root, [1]), timeout=0):
        kept.append(checkpoint)
        assert weight_of(checkpoint) == checkpoint["w"][0] == checkpoint.step
        assert {os.path.dirname(link) for link in descriptors(root)} == {checkpoint.path}
        if checkpoint.step < 4:
            fill(root, [checkpoint.step + 1])
    assert not descriptors(root)
    assert [(weight_of(checkpoint), checkpoint["w"][0]) for checkpoint in kept] == [(n, n) for n in (1, 2, 3, 4)]
    shutil.rmtree(kept[0].path)
    with pytest.raises(tk.CorruptError, match="pruned"):
        kept[0]["w"]


@needs_proc
def test_after_a_break_it_is_held_until_it_is_dropped(root):
    checkpoint = next(tk.follow(fill(root, [1])))
    gc.collect()
    assert descriptors(root)
    del checkpoint
    assert not descriptors(root)


@needs_proc
def test_a_fork_holds_nothing_and_reads_by_name(root):
    checkpoint = next(tk.follow(fill(root, [1])))
    assert checkpoint["w"][0] == 1
    assert in_child(lambda: (descriptors(root), weight_of(checkpoint))) == ([], 1)
    shutil.rmtree(root)
    assert weight_of(checkpoint) == 1


@pytest.mark.parametrize(("dtype", "is_frozen"), [(torch.float32, True), (torch.half, False), (torch.half, True)])
def test_what_matters_only_to_training_is_warned_of_only_with_an_optimizer(root, dtype, is_frozen):
    def state(dtype=torch.float32, is_frozen=False):
        model = torch.nn.Linear(2, 2, dtype=dtype).requires_grad_(not is_frozen)
        return {"model": model, "optim": torch.optim.SGD(model.parameters())}

    tk.save(state(), root)
    checkpoint, live = next(tk.follow(root)), state(dtype, is_frozen)
    assert sorted(tk.restore({"model": live["model"]}, checkpoint).inexact) == ["model/bias", "model/weight"]
    with pytest.warns(tk.CheckpointWarning, match="cannot continue bit for bit"):
        tk.restore(live, checkpoint)


def test_an_evaluator_is_told_once_of_values_that_are_not_the_runs(root):
    state = {"w": weights(size=1 << 16)["w"].requires_grad_(False)}
    for step in (1, 2):
        tk.save(weights(step, size=1 << 16), root / f"checkpoint_{step}", codecs={"w": "float16"})
    checkpoints = [next(tk.follow(root / f"checkpoint_{step}")) for step in (1, 2)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for checkpoint in checkpoints:
            tk.restore(state, checkpoint)
    assert ["lossy codec float16" in str(warning.message) for warning in caught] == [True]


def test_it_can_be_sent_to_another_process(root):
    sent = pickle.dumps(next(tk.follow(fill(root, [1]))))
    assert in_child(lambda: weight_of(pickle.loads(sent))) == 1


@pytest.mark.parametrize("can_be_raised", [True, False])
def test_the_limit_on_open_files_is_raised_or_warned_of(root, can_be_raised):
    folder = fill(root, [1]) / "checkpoint_1"
    for rank in range(1, 1000):
        (folder / file_of(folder, "*-0.index").name.replace("-0.", f"-{rank}.")).touch()

    def follow():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (900, hard if can_be_raised else 900))
        if not can_be_raised:
            with pytest.warns(tk.CheckpointWarning, match="too many files.*limit of 900"):
                return weight_of(next(tk.follow(root)))
        checkpoint = next(tk.follow(root))
        shutil.rmtree(root)
        return weight_of(checkpoint)

    assert in_child(follow) == 1


@pytest.mark.parametrize("pattern", ["manifest.json", "*.index", "*.safetensors"])
def test_one_that_is_half_there_gets_one_warning_and_is_yielded_once_it_is_whole(root, pattern):
    file = file_of(fill(root, [1, 2]) / "checkpoint_2", pattern)
    data = file.read_bytes()
    file.write_bytes(data[:-9])
    with pytest.warns(tk.CheckpointWarning, match=f"not whole: .*{file.name}") as caught:
        assert [checkpoint.step for checkpoint in tk.follow(root, timeout=0.2)] == [1]
    assert [warning.filename for warning in caught] == [__file__]
    following = tk.follow(root, timeout=PATIENCE)
    with pytest.warns(tk.CheckpointWarning):
        assert next(following).step == 1
    file.write_bytes(data)
    assert weight_of(next(following)) == 2


def test_a_flipped_bit_is_an_error_and_no_older_checkpoint_stands_in(root):
    flip(file_of(fill(root, [1, 2]) / "checkpoint_2", "*.safetensors"))
    with pytest.raises(tk.CorruptError, match="checksum"):
        weight_of(next(tk.follow(root)))


def test_a_save_in_flight_is_not_yielded(root):
    (fill(root, [1, 2]) / "checkpoint_2" / "manifest.json").unlink()
    assert [checkpoint.step for checkpoint in tk.follow(root, timeout=0)] == [1]


def test_deleting_the_newest_brings_no_older_one_but_a_new_run_is_followed(root):
    following = tk.follow(fill(root, [1, 2, 3]), timeout=0)
    assert next(following).step == 3
    shutil.rmtree(root / "checkpoint_3")
    assert not list(following)
    following = tk.follow(root, timeout=0)
    assert next(following).step == 2
    shutil.rmtree(root)
    fill(root, [{"step": 1, "weight": 9}])
    assert [weight_of(checkpoint) for checkpoint in following] == [9]


def test_one_folder_that_is_saved_over_is_followed(places):
    root, url = places
    following = tk.follow(url, timeout=PATIENCE)
    for step in (1, 2):
        tk.save(weights(step), root, step=step)
        assert weight_of(next(following)) == step


def test_folders_of_any_name_are_followed(places):
    root, url = places
    following = tk.follow(url, timeout=PATIENCE)
    for step, name in enumerate(["step-9", "step-10", "last.ckpt", "best", "last.ckpt"]):
        tk.save(weights(step), f"{root}/{name}", step=step)
        checkpoint = next(following)
        assert (checkpoint.path, weight_of(checkpoint)) == (f"{url}/{name}", step)


def test_a_look_reads_few_manifests_of_many_and_still_finds_a_step_that_is_saved_again(root, serve):  # noqa: F811
    following, remote = tk.follow(fill(root, range(80)), timeout=PATIENCE), tk.follow(serve(root).url)
    assert next(following).step == next(remote).step == 79
    fill(root, [80])
    with mock.patch.object(LocalStore, "get", autospec=True, side_effect=LocalStore.get) as get:
        assert next(following).step == 80
        assert get.call_count <= 26
        get.reset_mock()
        assert next(remote).step == 80
        # The server reads a manifest twice for each that is asked for.
        assert get.call_count <= 2 * 26 + 12
    fill(root, [{"step": 30, "weight": 9}])
    assert weight_of(next(following)) == 9
    at_once = tk.follow(root, timeout=0)
    next(at_once)
    fill(root, [{"step": 5, "weight": 7}])
    assert [weight_of(checkpoint) for checkpoint in at_once] == [7]


def test_a_bucket_that_fails_for_a_while_gets_one_warning(minio):  # noqa: F811
    url = fill(minio.new_root(), [1], storage_options=minio.options)
    with proxied(minio) as proxy:
        following = tk.follow(url, timeout=PATIENCE, storage_options=proxy.options)
        next(following)
        fill(url, [2], storage_options=minio.options)
        proxy.spoil(LISTING, "busy", times=12)
        with pytest.warns(tk.CheckpointWarning, match="keeps trying") as caught:
            assert weight_of(next(following)) == 2
    assert len(caught) == 1


def test_a_peer_may_restart_but_one_that_is_down_at_either_end_is_an_error(root):
    def serving(port):
        return closing(RootServer(place_at(root).store, "127.0.0.1", port, lease=60))

    fill(root, [1])
    with serving(0) as server:
        url = f"{server.url}?timeout=1"
        patient, hasty = tk.follow(url, timeout=PATIENCE), tk.follow(url, timeout=0)
        assert next(patient).step == next(hasty).step == 1
    for following in (hasty, tk.follow(url)):
        with pytest.raises(tk.StorageError, match=server.url):
            next(following)
    fill(root, [2])
    restarted = []

    def restart(message):
        assert "keeps trying" in message
        restarted.append(serving(int(server.url.rpartition(":")[2])))

    with mock.patch("tensorkeep.runtime.log.warn", restart):
        checkpoint = next(patient)
    with restarted[0]:
        assert weight_of(checkpoint) == 2


def test_ctrl_c_ends_the_wait(root):
    def follow(pipe):
        try:
            for checkpoint in tk.follow(root):
                pipe.send(checkpoint.step)
        except KeyboardInterrupt:
            pipe.send("interrupted")

    fill(root, [1])
    with child(follow) as (process, pipe):
        assert receive(pipe) == 1
        os.kill(process.pid, signal.SIGINT)
        assert receive(pipe) == "interrupted"


@pytest.mark.parametrize("timeout", [0.05, "50ms", " 0.05 Seconds", timedelta(milliseconds=50)])
def test_it_ends_after_the_timeout(root, timeout):
    started = time.monotonic()
    assert not list(tk.follow(root, timeout=timeout))
    assert time.monotonic() - started >= 0.05
    assert not root.exists()


@pytest.mark.parametrize("timeout", [-1, "soon", "10", "", True, float("nan"), timedelta(seconds=-1), [1]])
def test_a_bad_timeout_is_refused_at_the_call(root, timeout):
    with pytest.raises(ValueError, match=r"timeout=.* is not understood"):
        tk.follow(root, timeout=timeout)
