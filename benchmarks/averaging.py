"""The time and memory of `tk.average`, `tensorkeep average` and `tensorkeep history`, on GPT-2's weights.

The root has four checkpoints in which every weight differs. Each contender runs in a new process, after its imports,
and reads from a cold page cache. `load-all` is what one would write by hand: `tk.load` each, then take the mean.
"""

import contextlib
import io
import statistics
import time

import torch

import tensorkeep as tk
from benchmarks.harness import disk, gpt2, options, process, report
from tensorkeep.api import averaging, functions
from tensorkeep.cli import app
from tensorkeep.cli.history import norms  # noqa: F401

CHECKPOINTS = 4


def load_all(root, _):
    states = [functions.load(checkpoint)["model"] for checkpoint in tk.checkpoints(root)]
    return {name: sum(state[name] for state in states) / len(states) for name in states[0]}


def command(*words):
    assert not app(list(map(str, words)), standalone_mode=False)


CONTENDERS = {
    "load-all": load_all,
    "tk.average": lambda root, _: averaging.average(tk.checkpoints(root)),
    "average-command": lambda root, target: command("average", *(c.path for c in tk.checkpoints(root)), target),
    "history": lambda root, _: command("history", root),
}


class Runner:
    def run(self, name, root, target):
        """The seconds that it takes, and the most memory that it adds to the process."""
        baseline, started = process.memory_baseline(), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            CONTENDERS[name](root, target)
        return time.perf_counter() - started, process.peak_memory() - baseline

    def close(self):
        pass


def write(root, tiny):
    """Returns the size of each tensor."""
    with torch.device("meta"):
        model = gpt2.GPT2(gpt2.Config.of(tiny))
    model.to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.02)
    for step in range(CHECKPOINTS):
        for parameter in model.parameters():
            parameter.mul_(1.01)
        tk.save({"model": model}, root / f"checkpoint_{step}", step=step)
    return [parameter.nbytes for parameter in model.parameters()]


def main():
    args = options.parser(__doc__, rounds=2, contenders=CONTENDERS).parse_args()
    trials = {name: [] for name in args.only}
    with options.scratch(args) as folder:
        sizes = write(root := folder / "run", args.tiny)
        (output := folder / "output").mkdir()
        for name in args.only * args.rounds:
            with process.Team(Runner) as team:
                team.ready()
                disk.evict(root)
                trials[name] += team.call("run", name, root, output / "mean")
            disk.empty(output)
    total, largest = report.mebibytes(sum(sizes)), report.mebibytes(max(sizes))
    report.heading(f"{CHECKPOINTS} checkpoints of {total} each, the largest tensor having {largest}")
    rows = [
        [name, report.seconds(statistics.median(t for t, _ in found)), report.mebibytes(max(m for _, m in found))]
        for name, found in trials.items()
    ]
    report.table(["", "time", "added memory"], rows)


if __name__ == "__main__":
    main()
