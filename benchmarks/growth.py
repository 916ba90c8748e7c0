"""How the CPU time of a save and of a restore grows with the number of things in a state, and with its depth.

Each case runs at two sizes, ten times apart, with tiny tensors. The time is the process's own, the least of the rounds.
"""

import gc
import sys
import time

import torch
from torch import nn

import tensorkeep as tk
from benchmarks.harness import options, report
from benchmarks.harness.report import Target, seconds


def trained(count, is_grouped=False):
    model = nn.ParameterDict({f"p{at}": torch.ones(2) for at in range(count)})
    groups = [{"params": [p], "lr": 0.1 / (1 + at)} for at, p in enumerate(model.values())]
    optim = torch.optim.AdamW(groups if is_grouped else model.parameters())
    sched = torch.optim.lr_scheduler.StepLR(optim, 2)
    sum(p.sum() for p in model.values()).backward()
    optim.step()
    return {"model": model, "optim": optim, "sched": sched}


# A case gives the state to save, and the options that restore it.
def groups(count):
    return trained(count, is_grouped=True), {}


def entries(count):
    return {f"{name}{at}": entry for at in range(count // 4) for name, entry in (trained(1) | {"n": at}).items()}, {}


def per_ranks(count):
    return {f"expert{at}": tk.PerRank(nn.Linear(1, 1)) for at in range(count)}, {}


def skips(count):
    return trained(count), {"skip": [f"{'*' if at % 4 else 'model'}/p{at}" for at in range(0, count, 2)]}


def renames(count):
    return trained(count), {"rename": {f"model/p{at}": f"model/p{(at + 1) % count}" for at in range(count)}}


def nested(count, depth):
    state = {f"t{at}": torch.ones(2) for at in range(count)} | {f"n{at}": at for at in range(count)} | trained(count)
    for _ in range(depth):
        state = {"inner": state}
    return state, {}


COUNTED = {"parameter groups": groups, "entries": entries, "PerRanks": per_ranks, "skips": skips, "renames": renames}


def cpu_time(call, rounds):
    times = []
    for _ in range(rounds):
        gc.collect()
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def measure(case, folder, rounds):
    state, chosen = case
    return {
        "save": cpu_time(lambda: tk.save(state, folder), rounds),
        "restore": cpu_time(lambda: tk.restore(state, folder, **chosen), rounds),
    }


def main(argv):
    args = options.parser(__doc__, rounds=3).parse_args(argv)
    few, shallow = (4, 2) if args.tiny else (300, 9)
    report.heading(f"growth: {few} and {10 * few} of each, depths of {shallow} and {10 * shallow}")
    torch.set_num_threads(1)
    cases = [(name, case, few, 15) for name, case in COUNTED.items()]
    cases.append(("depth", lambda depth: nested(few, depth), shallow, 2))
    rows, targets = [], []
    with options.scratch(args) as folder:
        for name, case, size, limit in cases:
            small, large = (measure(case(n), folder / f"{name}-{n}", args.rounds) for n in (size, 10 * size))
            for call in small:
                rows.append([f"{name}: {call}", seconds(small[call]), seconds(large[call])])
                targets.append(Target(f"ten times the {name}: {call}", large[call] / small[call], limit))
    report.table(["CPU time", "few", "ten times as many"], rows)
    report.targets(targets)


if __name__ == "__main__":
    main(sys.argv[1:])
