"""`python -m tests.runtime.preempted`: forks a training job for each line of input, and prints its exit code."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import tensorkeep as tk
from tests.training import make_state


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(8) + index


class Echo:
    """Sends the signal again from within each save."""

    number = None

    def state_dict(self):
        if self.number:
            os.killpg(0, self.number)
        return {}

    def load_state_dict(self, state):
        pass


def job(root, name=None, at=None, repeat=False, earlier=False):
    """Trains for 10 steps. At step `at`, signals its whole group between `backward()` and `step()`."""

    def leave(*_):
        os._exit(50 + tk.checkpoints(root)[-1].step)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if earlier:
        signal.signal(signal.Signals[name], leave)
    state = make_state()
    loader = tk.resumable(DataLoader(Noisy(), 4, shuffle=True, num_workers=2, multiprocessing_context="fork"))
    echo = Echo()
    with tk.Checkpointer(root, state | {"data": loader, "echo": echo}, every=4) as ckpt:
        step = ckpt.restore().step
        for _ in range(loader.epoch, 2):
            for batch in loader:
                step += 1
                state["model"](batch).square().mean().backward()
                if step == at:
                    os.killpg(0, signal.Signals[name])
                    echo.number = repeat and signal.Signals[name]
                state["optim"].step()
                state["optim"].zero_grad()
                state["sched"].step()
                ckpt.maybe_save(step)
    tk.save(state, Path(root).with_suffix(".end"))


def in_own_group(options):
    os.setsid()
    job(**options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The first optimizer imports much, which the jobs then inherit.
    make_state()
    for line in iter(sys.stdin.readline, ""):
        process = multiprocessing.get_context("fork").Process(target=in_own_group, args=(json.loads(line),))
        process.start()
        process.join(120)
        process.kill()
        print(process.exitcode, flush=True)
