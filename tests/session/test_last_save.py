"""The saves that matter most: after a failure, at the exit, and from a notebook's cell that runs again."""

import errno
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import tensorkeep as tk
from tests.children import in_child
from tests.roots import held_up, resumed, steps, weights

pytestmark = pytest.mark.filterwarnings("ignore:Could not tidy")


def failed_save(ckpt, step):
    """The disk fails during this save alone, once the call has returned."""
    with held_up() as gate:
        future = ckpt.save(step)
        with mock.patch("os.fsync", side_effect=OSError(errno.EIO, "Input/output error")):
            gate.set()
            assert isinstance(future.failure(), tk.StorageError)
    return future


def test_preemption_saves_though_the_save_before_has_failed(root):
    def work():
        with pytest.raises(tk.Preempted), tk.Checkpointer(root, weights(2), every=1000) as ckpt:
            failed_save(ckpt, 1)
            os.kill(os.getpid(), signal.SIGTERM)
            ckpt.maybe_save(2)

    in_child(work)
    assert resumed(root) == 2


@pytest.mark.parametrize("call", [lambda c: c.save(2), lambda c: c.restore(), lambda c: c.wait(), lambda c: c.close()])
@pytest.mark.parametrize("was_raised", [False, True])
def test_a_failure_is_raised_once(call, was_raised, root):
    with tk.Checkpointer(root, weights(2)) as ckpt:
        future = failed_save(ckpt, 1)
        with pytest.raises(tk.StorageError, match="Input/output"):
            future.result() if was_raised else call(ckpt)
        if was_raised:
            call(ckpt)


def test_a_failure_that_was_only_looked_at_stops_no_save_but_is_never_acknowledged(root):
    with tk.Checkpointer(root, weights(2)) as ckpt:
        assert failed_save(ckpt, 1).exception()
        ckpt.save(2).result()
        assert failed_save(ckpt, 3).exception()
        with pytest.raises(tk.StorageError, match="Input/output"):
            ckpt.wait()
    assert steps(root) == [2]


# Each case ends a fork of one interpreter as a script ends. `late` refuses threads then, as Python 3.12.2 does.
AT_EXIT = """
import atexit, os, sys, threading, torch
import tensorkeep as tk
from tensorkeep.engine.write.job import Job
from tensorkeep.runtime import exits

def run(case, late, root):
    if late and not exits.REFUSES_LATE_THREADS:
        exits.REFUSES_LATE_THREADS, start = True, threading.Thread.start
        def start_early(thread):
            if not threading.main_thread().is_alive():
                raise RuntimeError("can't create new thread at interpreter shutdown")
            start(thread)
        threading.Thread.start = start_early
    state = {"w": torch.nn.Parameter(torch.ones(8)), "large": torch.ones(1 << 20)}
    ckpt = tk.Checkpointer(root, state, mirror=root + "-mirror", staging_limit=1 << 20 if case == "handler" else None)
    if case == "handler":
        atexit.register(ckpt.save, 1)
    else:
        write = Job.write
        Job.write = lambda *arguments: threading.main_thread().join() or write(*arguments)
        ckpt.save(1)

for case in ("handler", "in-flight"):
    for late in (False, True):
        if not os.fork():
            run(case, late, f"{sys.argv[1]}/{case}-{late}")
            sys.exit()
        assert os.wait()[1] == 0
"""


def test_a_save_at_the_exit_reaches_the_root_and_the_mirror(tmp_path):
    done = subprocess.run([sys.executable, "-c", AT_EXIT, tmp_path], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    roots = sorted(tmp_path.iterdir())
    assert len(roots) == 8
    assert all(steps(root) == [1] and tk.load(root)["large"].sum() == 1 << 20 for root in roots)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_cell_that_runs_again_takes_over_once_the_old_save_is_done(is_dropped, root):
    old = tk.Checkpointer(root, weights(1), every=1000)
    with held_up() as gate:
        old.save(1)
        if is_dropped:
            del old
            gc.collect()
        state = weights()
        new = tk.Checkpointer(root, state, every=1000)
        threading.Timer(0.1, gate.set).start()
        assert new.restore().step == 1
    state["w"].data.fill_(2)
    new.save(2)
    new.close()
    if not is_dropped:
        with pytest.raises(tk.CheckpointError, match="A newer one has taken over"):
            old.save(3)
    assert (steps(root), resumed(root)) == ([1, 2], 2)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_newer_checkpointer_that_only_restores_leaves_the_old_one_open(root):
    training = tk.Checkpointer(root, weights(1))
    training.save(1)
    assert resumed(root) == 1
    training.save(2)
    training.close()
    assert steps(root) == [1, 2]


def test_another_thread_is_a_second_writer(root):
    first, second = tk.Checkpointer(root, weights(1)), tk.Checkpointer(root, weights(2), start_over=True)
    first.save(1).result()
    with ThreadPoolExecutor() as pool, pytest.raises(tk.StorageError, match="another writer"):
        pool.submit(second.save, 2).result()
    first.save(3)
    first.close()
    assert steps(root) == [1, 3]
