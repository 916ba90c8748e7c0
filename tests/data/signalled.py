"""`python -m tests.data.signalled`: forks one job for each line of input, and reports on it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time

import psutil
from torch.utils.data import DataLoader, Dataset, _utils

import tensorkeep as tk
from tests.data.parts import Doubling


class Stuck(Dataset):
    """Has samples too large for a pipe, and never delivers the third."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 2:
            time.sleep(600)
        return bytes(1 << 20)


def preempted(make, **options):
    """Signals its own group, from the moment at which the workers are started."""
    caught = set()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: caught.add(number))
    batches = iter(tk.resumable(make(range(12), num_workers=2, **options)))
    count = 0
    while True:
        os.killpg(0, signal.SIGTERM)
        os.killpg(0, signal.SIGUSR1)
        if next(batches, None) is None:
            break
        count += 1
    assert (count, len(caught)) == (12, 2)


def served():
    """The program's other children still end on SIGTERM."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tensorkeep.data"])
    preempted(DataLoader, multiprocessing_context=context)
    context.set_forkserver_preload([])
    other = context.Process(target=time.sleep, args=(600,))
    other.start()
    other.terminate()
    other.join()


def saving():
    """Is preempted after its third batch, and checks what a later run would get."""
    loaders = [tk.resumable(DataLoader(range(12), num_workers=2, persistent_workers=True)) for _ in "12"]
    with tempfile.TemporaryDirectory() as root:
        try:
            with tk.Checkpointer(root, {"data": loaders[0]}, every=100) as ckpt:
                for step, _ in enumerate(loaders[0], 1):
                    if step == 3:
                        os.killpg(0, signal.SIGTERM)
                    ckpt.maybe_save(step)
        finally:
            tk.restore({"data": loaders[1]}, root)
            assert list(map(int, loaders[1])) == list(range(3, 12))


def stuck(**options):
    batches = iter(tk.resumable(DataLoader(Stuck(), num_workers=2, **options)))
    next(batches)
    return batches


def dropped():
    _utils.MP_STATUS_CHECK_INTERVAL = 0.1
    stuck()
    assert multiprocessing.active_children() == []


def killed():
    # With the other methods, Python tells of the semaphores that it cleans up.
    batches = stuck(multiprocessing_context="fork")
    os.kill(os.getpid(), signal.SIGKILL)
    return batches


JOBS = {
    "fork": lambda: preempted(DataLoader, multiprocessing_context="fork"),
    "spawn": lambda: preempted(DataLoader, multiprocessing_context="spawn"),
    "forkserver": served,
    "subclass": lambda: preempted(Doubling),
    "saving": saving,
    "exit": stuck,
    "persistent exit": lambda: stuck(persistent_workers=True),
    "dropped": dropped,
    "killed": killed,
}


def survivors(group):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def outcome(job):
    """The job's exit code (None if it hung), and how many of its processes outlived it."""
    code, deadline = None, time.monotonic() + 60
    while time.monotonic() < deadline and (code is None or survivors(job)):
        if code is None and (ended := os.waitpid(job, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
        time.sleep(0.05)
    left = survivors(job)
    for process in left:
        process.kill()
    return code, len(left)


if __name__ == "__main__":
    for name in iter(sys.stdin.readline, ""):
        if job := os.fork():
            print(*outcome(job), flush=True)
        else:
            os.setsid()
            kept = JOBS[name.strip()]()
            sys.exit()
