"""A save beside a training thread that keeps the interpreter busy, as one that drives a GPU does.

The thread sleeps, launches tiny torch operations, or runs pure Python until the save is durable. What it loses is the
time of the save, less the time that the work it got done would have taken alone. It leaves the other cores free.
"""

import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from benchmarks.harness import disk, gpt2, options, report
from benchmarks.harness.report import Target, seconds
from tensorkeep.devices import kernel

OURS, DCP = "tensorkeep", "dcp-async"
IDLE, TINY, PYTHON = "sleeps", "launches tiny operations", "runs pure Python"
_tiny = torch.ones(8)


def sleep():
    time.sleep(0.001)


def launch():
    for _ in range(100):
        _tiny.mul_(1)


def compute():
    sum(number * number for number in range(2000))


WORK = {IDLE: sleep, TINY: launch, PYTHON: compute}


def work_until(work, is_done):
    """The seconds that this took, and how often the work was done."""
    start, count = time.perf_counter(), 0
    while not is_done():
        work()
        count += 1
    return time.perf_counter() - start, count


def pace(work, duration):
    end = time.perf_counter() + duration
    taken, count = work_until(work, lambda: time.perf_counter() > end)
    return taken / count


def measure(save, work, duration):
    """Until durable; and the share of the time after `save` has returned that the thread has lost."""
    before, start = pace(work, duration), time.perf_counter()
    future = save()
    taken, count = work_until(work, future.done)
    durable = time.perf_counter() - start
    future.result()
    return durable, 1 - count * (before + pace(work, duration)) / 2 / taken


def main(argv):
    args = options.parser(__doc__, contenders=[OURS, DCP]).parse_args(argv)
    config = gpt2.Config.of(args.tiny)
    report.heading(f"interpreter: {config.title()}, medians of {args.rounds}")
    report.note(f"The kernel is {'compiled' if kernel.HASH_ADDRESS else 'not compiled'}.")
    state, samples = gpt2.build(config, "cpu", sharded=False), {}
    gpt2.step(state)
    torch.set_num_threads(1)
    with options.scratch(args) as folder, tk.Checkpointer(folder / OURS, state, overlap="all") as checkpointer:
        theirs = {name: entry.state_dict() for name, entry in state.items()}
        saves = {OURS: checkpointer.save, DCP: lambda: dcp.async_save(theirs, checkpoint_id=folder / DCP, no_dist=True)}
        for name, save in saves.items():
            (folder / name).mkdir(exist_ok=True)
            if name in args.only:
                save().result()
        for _ in range(args.rounds):
            for what, work in WORK.items():
                for name in args.only:
                    for old in filter(Path.is_dir, (folder / OURS).iterdir()):
                        shutil.rmtree(old)
                    disk.empty(folder / DCP)
                    samples.setdefault((what, name), []).append(measure(saves[name], work, 0.01 if args.tiny else 0.3))

    def medians(what, field):
        return {name: statistics.median(sample[field] for sample in samples[what, name]) for name in args.only}

    rows = [(f"until durable, while it {what}", medians(what, 0), seconds) for what in WORK]
    rows += [(f"it loses, while it {what}", medians(what, 1), "{:.1%}".format) for what in (TINY, PYTHON)]
    report.measures(args.only, rows)
    if OURS in args.only:
        durable = {what: medians(what, 0)[OURS] for what in WORK}
        report.targets(
            [
                Target("until durable beside pure Python / beside an idle thread", durable[PYTHON] / durable[IDLE], 2),
                Target("the same beside tiny operations", durable[TINY] / durable[IDLE], 1.1),
                Target("what that thread loses meanwhile", medians(TINY, 1)[OURS], 0.03, "{:.1%}".format),
            ]
        )


if __name__ == "__main__":
    main(sys.argv[1:])
