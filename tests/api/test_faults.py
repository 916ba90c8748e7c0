"""Kills, damage and disks that refuse: each gets a clear error, and loses nothing that is stored."""

import errno
import itertools
import os
import random
import resource
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import torch

import tensorkeep as tk
from tensorkeep.format import manifest
from tensorkeep.storage.local import LocalStore
from tests.children import PATIENCE, child, in_child, receive
from tests.roots import contents, entries, file_of, fill, resumed, steps, weights
from tests.training import flip

orphans_are_expected = pytest.mark.filterwarnings("ignore:.*just before its commit")


def marked(step):
    """A state in which every byte tells its step. Its moments are large enough to be copied late."""
    state = weights(step, 1 << 18)
    optim = torch.optim.SGD([state["w"]], momentum=0.9)
    optim.state[state["w"]]["momentum_buffer"] = state["w"].detach().clone()
    return state | {"optim": optim, "step": step}


def mark(state, step):
    state["step"] = step
    state["w"].data.fill_(step)
    state["optim"].state[state["w"]]["momentum_buffer"].fill_(step)


def survivor(root):
    """What the next run restores. It must be whole, and that run's first save must clear all leftovers."""
    state = marked(-1)
    with tk.Checkpointer(root, state, keep=1) as ckpt:
        step = ckpt.restore().step
        assert state["w"].unique().tolist() == [state["step"]]
        assert state["optim"].state[state["w"]]["momentum_buffer"].unique().tolist() == [state["step"]]
        ckpt.save(step)
    assert os.listdir(root) == [f"checkpoint_{step}"]
    assert len({name[:16] for name in os.listdir(root / f"checkpoint_{step}")}) == 2
    return step, state["step"]


@orphans_are_expected
def test_a_kill_at_a_random_moment_leaves_the_last_durable_step_or_a_later_one(root):
    def save_for_ever(pipe):
        state = marked(0)
        with tk.Checkpointer(root, state, keep=1) as ckpt:
            for step in itertools.count(ckpt.restore().step + 1):
                mark(state, step)
                started = time.perf_counter()
                ckpt.save(step).result()
                pipe.send((step, time.perf_counter() - started))

    moments = random.Random(0)
    for _ in range(15):
        with child(save_for_ever) as (process, pipe):
            durable, seconds = receive(pipe)
            time.sleep(moments.uniform(0, seconds))
            assert process.is_alive()
        step, content = survivor(root)
        assert content == step >= durable


@pytest.mark.parametrize("second", [20, 10], ids=["a new step", "the same step"])
@orphans_are_expected
def test_a_kill_before_each_change_to_the_disk_leaves_the_old_or_the_whole_new(second, tmp_path):
    def save(root, step, content):
        with tk.Checkpointer(root, marked(content), keep=1, start_over=True) as ckpt:
            ckpt.save(step)

    def die_at(point):
        calls = itertools.count()

        def deadly(real):
            def call(*arguments, **options):
                if next(calls) == point:
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(*arguments, **options)

            return call

        for name in ("mkdir", "pwrite", "fsync", "replace", "unlink", "rmdir"):
            setattr(os, name, deadly(getattr(os, name)))
        save(tmp_path / str(point), second, 20)

    outcomes = []
    for point in itertools.count():
        save(tmp_path / str(point), 10, 10)
        with child(lambda _, point=point: die_at(point)) as (process, _):
            process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        outcomes.append(survivor(tmp_path / str(point)))
    assert process.exitcode == 0
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [(10, 10), (second, 20)]


DAMAGE = {
    "flipped": flip,
    "cut": lambda file: os.truncate(file, file.stat().st_size - 1),
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: file.write_bytes(b""),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "longer": lambda file: file.write_bytes(file.read_bytes() + b"\n"),
    "over the limit": lambda file: os.truncate(file, 2**30 + 1),
    "a pipe": lambda file: (file.unlink(), os.mkfifo(file)),
    "gone": Path.unlink,
}
KINDS = ["*.json", "*.index", "*.safetensors"]


@pytest.mark.parametrize(
    ("kind", "how"), [case for case in itertools.product(KINDS, DAMAGE) if case != ("*.json", "gone")]
)
def test_damage_is_passed_over_by_name_but_never_swapped_or_taken_for_a_fresh_start(kind, how, root):
    fill(root, [10, {"step": 20, "tag": "last", "metrics": {"loss": 1}}])
    DAMAGE[how](file := file_of(root / "checkpoint_20", kind))
    with pytest.warns(UserWarning, match=f"passed over.*checkpoint_20/{file.name}"):
        assert resumed(root) == 10
    for which in (20, "last", tk.Best("loss", "min")):
        with pytest.raises(tk.CorruptError, match=file.name):
            resumed(root, which)
    with pytest.raises(tk.CorruptError, match=file.name):
        tk.load(root / "checkpoint_20")
    DAMAGE[how](file_of(root / "checkpoint_10", kind))
    with pytest.raises(tk.CorruptError, match="Every checkpoint"):
        resumed(root)


def test_damaged_tensor_data_names_the_tensor_and_says_that_the_live_state_is_undefined(root):
    flip(file := file_of(fill(root, [1]), "*/*.safetensors"))
    with pytest.raises(tk.CorruptError, match=f"{file.name} is damaged: w has.*undefined"):
        resumed(root, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_fell_back_saves_the_damaged_step_again(kind, root):
    flip(file_of(fill(root, [10, 20]) / "checkpoint_20", kind))
    with pytest.warns(UserWarning, match="passed over"):
        fill(root, [20], keep=2)
    assert (steps(root), resumed(root), len(os.listdir(root / "checkpoint_20"))) == ([10, 20], 20, 3)


@pytest.mark.filterwarnings("ignore:.*has NaN")
def test_a_checkpoint_that_was_passed_over_no_longer_counts_for_keep(root):
    flip(file_of(fill(root, [1, 2]) / "checkpoint_2", "*.safetensors"))
    with pytest.warns(UserWarning, match="passed over"):
        fill(root, [{"step": 3, "weight": float("nan")}], keep=1)
        assert resumed(root) == 1


def test_a_save_from_a_signal_handler_inside_a_save_is_refused(root):
    class Signalling:
        def state_dict(self):
            signal.raise_signal(signal.SIGUSR1)
            return {}

        def load_state_dict(self, state):
            pass

    def handler(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        with pytest.raises(tk.CheckpointError, match="signal handler"):
            ckpt.save(2)

    def work():
        signal.signal(signal.SIGUSR1, handler)
        return ckpt.save(1).result().step

    ckpt = tk.Checkpointer(root, weights(1) | {"signalling": Signalling()}, keep=1)
    assert in_child(work) == resumed(root) == 1


def test_damaged_generators_are_an_error(root):
    file = file_of(fill(root, [1]), "*/*.index")
    os.truncate(file, file.read_bytes().index(torch.get_rng_state().numpy().tobytes()) + 100)
    with pytest.raises(tk.CorruptError, match=file.name):
        resumed(root)


@pytest.mark.parametrize("version", [3, 4, 100])
def test_a_newer_format_asks_for_an_upgrade_and_is_neither_passed_over_nor_pruned(version, root):
    file = fill(root, [1, 2]) / "checkpoint_2/manifest.json"
    file.write_bytes(manifest.encode(msgspec.structs.replace(manifest.decode(file.read_bytes(), ""), version=version)))
    before = contents(root)
    for use in (resumed, tk.load, lambda root: tk.Checkpointer(root, weights(), keep=1, start_over=True).save(2)):
        with pytest.raises(tk.UnsupportedError, match=f"version {version}.*Upgrade"):
            use(root)
    assert contents(root) == before


def test_a_flipped_bit_in_the_version_is_damage(root):
    file = fill(root, [1, 2]) / "checkpoint_2/manifest.json"
    file.write_text(file.read_text().replace('"version": 1', '"version": 3'))
    with pytest.warns(UserWarning, match="passed over"):
        assert resumed(root) == 1


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("then", ["save", "wait", "close"])
@pytest.mark.parametrize("size", [8, 1 << 19], ids=["in the index", "in the data"])
def test_a_failed_write_that_nobody_looks_at_is_raised_by_the_next_call_once(then, size, root):
    def work():
        with tk.Checkpointer(root, weights(1, size), keep=1) as ckpt:
            ckpt.save(1).result()
            before = contents(root)
            with files_of_at_most(8192), pytest.raises(tk.StorageError, match="checkpoint_2") as caught:
                future = ckpt.save(2)
                getattr(ckpt, then)()
            assert future.exception() is caught.value and caught.value.errno == errno.EFBIG
            assert contents(root) == before
            assert not [path for path in open_files() if path.startswith(f"{root}/checkpoint_")]

    in_child(work)
    assert tk.restore(weights(0, size), root).step == 1


def open_files():
    return [os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir()]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this user may not mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("limit", [None, 1 << 18])
def test_a_full_disk_costs_only_that_save_and_gives_its_space_back(limit, small_disk, caplog):
    root, state = small_disk / "run", marked(1)
    with tk.Checkpointer(root, state, keep=1, staging_limit=limit) as ckpt:
        ckpt.save(1).result()
        (small_disk / "logs").write_bytes(bytes(2 << 20))
        free = os.statvfs(root).f_bfree
        with pytest.raises(tk.StorageError, match="No space left") as caught:
            ckpt.save(2)
            state["optim"].step()
            ckpt.wait()
        assert (caught.value.errno, os.statvfs(root).f_bfree, entries(root)) == (
            errno.ENOSPC,
            free,
            ["checkpoint_1"],
        )
        assert limit or "checkpoint_2 failed" in caplog.text
        assert ckpt.restore().step == 1
        (small_disk / "logs").unlink()
        ckpt.save(3)
    assert steps(root) == [3]


def test_a_read_only_root_restores_and_refuses_a_save():
    def work():
        if os.geteuid() == 0:
            os.setuid(65534)
        assert resumed(root) == 1
        for attempt in (lambda: fill(root, [2], keep=1), lambda: fill(root / "new", [2]), lambda: fill(root, [1])):
            with pytest.raises(tk.StorageError, match=f"{root}.*Permission denied"):
                attempt()

    # Pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        resumed(root := fill(Path(folder), [1]))
        before = contents(root)
        for path in (root, *root.rglob("*")):
            path.chmod(0o555)
        in_child(work)
        assert contents(root) == before


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_an_error_from_any_sync_or_the_rename_fails_the_save_and_prunes_nothing(call, tmp_path, monkeypatch):
    real = getattr(os, call)
    for point in itertools.count():
        root, calls = fill(tmp_path / str(point), [1]), itertools.count()

        def faulty(*arguments, calls=calls, point=point):
            if next(calls) == point:
                raise OSError(errno.EIO, "Input/output error")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, faulty)
            try:
                fill(root, [2])
            except tk.StorageError:
                assert resumed(root, 1) == 1 and resumed(root) in (1, 2)
                continue
        assert point == next(calls) > 0
        return


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("name", ["tensorkeep-save", "tensorkeep-write"])
def test_ctrl_c_while_a_thread_starts_leaves_a_good_checkpoint_and_a_checkpointer_that_works(
    name, has_started, root, monkeypatch
):
    start, commit, committing, raised = threading.Thread.start, LocalStore.commit, threading.Event(), threading.Event()

    def start_and_interrupt(thread):
        if thread.name != name or has_started:
            start(thread)
        if thread.name == name:
            # The worst moment: all is written, and nothing is committed.
            assert name != "tensorkeep-save" or not has_started or committing.wait(PATIENCE)
            raise KeyboardInterrupt

    def commit_late(*arguments, **options):
        committing.set()
        assert raised.wait(PATIENCE)
        commit(*arguments, **options)

    with tk.Checkpointer(root, marked(1), keep=1, overlap="none", staging_limit=1 << 20) as ckpt:
        ckpt.save(1).result()
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_and_interrupt)
            patch.setattr(LocalStore, "commit", commit_late)
            with pytest.raises(KeyboardInterrupt):
                ckpt.save(2)
            raised.set()
        assert ckpt.restore().step == (2 if committing.is_set() else 1)
        ckpt.save(3)
    assert os.listdir(root) == ["checkpoint_3"]
