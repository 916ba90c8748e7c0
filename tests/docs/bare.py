"""Run by test_install.py where there is only the wheel and what it requires. Prints what happened, as JSON."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import io
import json
import sys

import torch

import tensorkeep as tk
import tensorkeep.experts
from tensorkeep import wire
from tensorkeep.integrations import deepspeed


def command(line):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="tensorkeep")
    sys.argv = ["tensorkeep", *line.split()]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            script.load()()
        except SystemExit as end:
            return end.code, complaint.getvalue()


def call(code):
    try:
        eval(code, {"tk": tk, "wire": wire, "deepspeed": deepspeed, "load": importlib.import_module})
    except ImportError as error:
        return isinstance(error, tk.UnsupportedError), str(error)
    return False, "nothing was raised"


def train(root, stop):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optim = torch.optim.AdamW(model.parameters())
    loader = tk.resumable(torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=2, shuffle=True))
    state = {"model": model, "optim": optim, "data": loader}
    with tk.Checkpointer(root, state, every=1, compress=True, mirror=f"{root}-mirror") as ckpt:
        for step, batch in zip(range(ckpt.restore().step + 1, stop + 1), loader, strict=False):
            model(batch).square().sum().backward()
            optim.step()
            optim.zero_grad()
            ckpt.maybe_save(step)


if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ["obstore", "grpc"])), "the addresses below would be contacted"
    commands, calls = json.loads(sys.argv[1])
    for root, stop in [("whole", 5), ("run", 2), ("run", 5)]:
        train(root, stop)
    report = {"file": tensorkeep.__file__} | {line: command(line) for line in commands}
    print(json.dumps(report | {code: call(code) for code in calls}))
