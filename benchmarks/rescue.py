"""One job under torchrun with seeded failures, with periodic saves and with a rescue; and what a mark costs.

Two ranks train a small GPT-2 under DDP. Each attempt fails after a seeded number of steps, on a seeded rank, in the
loader, the forward or the backward pass, by an exception or SIGKILL. torchrun then starts the ranks again.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.utils.data import DataLoader

import tensorkeep as tk
from benchmarks.harness import gpt2, options, report
from benchmarks.harness.report import Target, seconds

CONTENDERS = {"dcp": "#9aa4b1", "tensorkeep": "#8fb7f5", "tensorkeep-rescue": "#1f6feb"}
MARKS = 30


def mark_cost(root, state, rounds):
    """Seconds in `maybe_save` and in the fence, with the caches as cold as a real step leaves them."""
    samples, steps = [], itertools.count(1)
    batches = iter(state.get("data", itertools.repeat(None)))
    # Its step is the first to meet the fence, and has nothing else to do.
    idle = torch.optim.SGD([torch.zeros(1)])

    def timed(call, *arguments):
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    with tk.Checkpointer(root, state, rescue=True) as ckpt:
        for _ in range(3 + rounds):
            next(batches)
            gpt2.step(state)
            idle.step()
            in_call = timed(ckpt.maybe_save, next(steps))
            samples.append((in_call, timed(idle.step) - timed(idle.step)))
    return [statistics.median(column) for column in zip(*samples[3:], strict=True)]


def failures(seed, count, mean):
    draw = random.Random(seed)
    return [
        {
            "after": 2 + int(draw.expovariate(1 / mean)),
            "rank": draw.randrange(2),
            "phase": draw.choice(["loader", "forward", "backward"]),
            "kills": draw.random() < 0.5,
        }
        for _ in range(count)
    ]


def run_job(folder, plan):
    """Each attempt's events: when it has restored and when it has finished a step, with that step's number."""
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps(plan))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--max-restarts={len(plan['failures'])}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    start = time.time()
    done = subprocess.run(
        [*command, "-m", "benchmarks.harness.failing", folder],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"The job of {plan['contender']} has failed:\n{done.stderr[-4000:]}")
    files = sorted(folder.glob("attempt-*"), key=lambda file: int(file.name.partition("-")[2]))
    lines = [map(json.loads, file.read_text().splitlines()) for file in files]
    return [[(when - start, step) for when, step in attempt] for attempt in lines]


def steps_lost(attempts, plan):
    """For each failure: the steps that are done again, the one that it came in included."""
    pairs = zip(itertools.pairwise(attempts), plan["failures"], strict=False)
    return [before[0][1] + failure["after"] - after[0][1] for (before, after), failure in pairs]


def draw(path, title, runs):
    figure = Figure(figsize=(9, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, attempts in runs.items():
        times, steps = zip(*itertools.chain.from_iterable(attempts), strict=True)
        axes.step(times, steps, where="post", label=name, color=CONTENDERS[name])
    axes.set(xlabel="seconds", ylabel="useful steps", xlim=0, ylim=0)
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path)


def measure_marks(folder, args):
    state = gpt2.build(config := gpt2.Config.of(args.tiny))
    report.heading(f"rescue: a mark of {config.title()}")
    usual = {
        "sched": torch.optim.lr_scheduler.ExponentialLR(state["optim"], 1.0),
        "data": tk.resumable(DataLoader(range(10**5), 8, shuffle=True)),
    }
    costs = {
        "model and optimizer": mark_cost(folder / "marks", state, MARKS),
        "and a scheduler and a loader": mark_cost(folder / "marks", state | usual, MARKS),
    }
    report.table(["state", "in maybe_save", "in step()"], [[name, *map(milli, cost)] for name, cost in costs.items()])
    return sum(costs["model and optimizer"])


def milli(value):
    return f"{value * 1e3:.2f} ms"


def main(argv):
    parser = options.parser(__doc__, contenders=[*CONTENDERS, "mark"])
    parser.add_argument("--seed", type=int, default=0, help="decides the failures (default: %(default)s)")
    parser.add_argument("--chart", type=Path, help="write a chart of useful steps over time to this PNG file")
    args = parser.parse_args(argv)
    count, mean, every = (2, 4, 5) if args.tiny else (8, 40, 50)
    plan = {"failures": failures(args.seed, count, mean), "every": every, "tiny": args.tiny}
    # Far enough for every contender to meet every failure.
    plan["steps"] = sum(failure["after"] for failure in plan["failures"]) + every // 5
    with options.scratch(args) as folder:
        mark = measure_marks(folder, args) if "mark" in args.only else None
        names = [name for name in CONTENDERS if name in args.only]
        runs = {name: run_job(folder / name, plan | {"contender": name}) for name in names}
    title = f"{plan['steps']} steps on 2 ranks under torchrun, with {count} failures and a save every {every} steps"
    lost = {name: steps_lost(attempts, plan) for name, attempts in runs.items()}
    if runs:
        report.heading(f"rescue: {title}")
        restarts = {n: [b[0][0] - a[-1][0] for a, b in itertools.pairwise(run)] for n, run in runs.items()}
        rows = [
            ("until the last step", {name: attempts[-1][-1][0] for name, attempts in runs.items()}, seconds),
            ("steps lost", {name: sum(each) for name, each in lost.items()}, str),
            ("most steps lost in one failure", {name: max(each) for name, each in lost.items()}, str),
            ("from the last step to the restore", {n: statistics.median(t) for n, t in restarts.items()}, seconds),
        ]
        report.measures(list(runs), rows)
        if args.chart:
            draw(args.chart, title, runs)
    ours = lost.get("tensorkeep-rescue")
    share = ours and sum(steps > 1 for steps in ours) / len(ours)
    report.targets(
        [Target("a mark", mark, 1e-3, milli), Target("failures that cost over one step", share, 0.1, "{:.0%}".format)]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
