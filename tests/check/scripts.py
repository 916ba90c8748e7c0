"""A training script that resumes exactly, the means to spoil it, and the command."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from tensorkeep import cli

SCRIPT = """\
import copy, os, random, shutil, time
import torch
from torch import nn
from torch.utils.data import DataLoader
import tensorkeep as tk

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layers(x) * min(float(self.calls) / 50, 1)

class Curriculum:
    level = 0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, curriculum, noise = Net(), Curriculum(), torch.Generator().manual_seed(1)
    ema = copy.deepcopy(model)
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    sched = torch.optim.lr_scheduler.StepLR(optim, 5, 0.5)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    loader = tk.resumable(DataLoader(torch.randn(48, 8), batch_size=4, shuffle=True))
    state = {"model": model, "optim": optim, "sched": sched, "data": loader, "ema": ema, "scaler": scaler, }
    state |= {"noise": noise, "curriculum": curriculum, "seen": 0, }
    with tk.Checkpointer("run", state, every="10min", keep=2) as ckpt:
        step = ckpt.restore().step
        while step < 1_000_000:
            for batch in loader:
                state["seen"] += len(batch)
                curriculum.level += 1
                target = torch.randn(4, 1, generator=noise) + state["seen"] / 100 + curriculum.level / 100
                scaler.scale((model(batch) - target).square().mean()).backward()
                scaler.step(optim); scaler.update(); optim.zero_grad(); sched.step()
                for average, parameter in zip(ema.parameters(), model.parameters()):
                    average.data.lerp_(parameter.data, 0.1)
                step += 1
                ckpt.maybe_save(step)

main()
"""


def write(*changes, script=SCRIPT):
    """Into train.py. Each change is a piece of the script and what takes its place."""
    for old, new in changes:
        assert old in script, old
        script = script.replace(old, new)
    Path("train.py").write_text(script)


def printed(*words):
    """The exit code and the output of `tensorkeep check WORDS`."""
    with (
        mock.patch("sys.argv", ["tensorkeep", "check", *map(str, words)]),
        redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    return ended.value.code, output.getvalue()


def check(*options, command=("python", "train.py")):
    code, output = printed("--json", *options, "--", *command)
    return json.loads(output) | {"code": code}


def causes(result):
    return [(cause["kind"], *cause["names"]) for cause in result["causes"]]


def contents(folder):
    """Changes with any write, deletion or renaming below `folder`."""
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns, path.is_file() and path.read_bytes())
        for path in [Path(folder), *Path(folder).rglob("*")]
    }
