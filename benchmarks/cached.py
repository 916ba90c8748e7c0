"""Restore GPT-2 124M + AdamW from files that are in memory: in the page cache, and in /dev/shm.

Each contender has its own process, and they take turns. Every restore ends in live tensors and is checked.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import gpt2, options, report
from benchmarks.harness.report import Target, ratio, seconds
from benchmarks.harness.trial import Heat, column, medians

OURS = "tensorkeep"
NAMES = [OURS, "safetensors", "torch.save", "dcp"]


def measure(args, config, folder):
    with Heat(args.only, folder, config, warm=False) as heat:
        heat.saves(1)
        return column(medians(heat.restores(args.rounds, heat.fingerprints(), cached=True)), "seconds")


def main(argv):
    args = options.parser(__doc__, contenders=NAMES).parse_args(argv)
    config = gpt2.Config.of(args.tiny)
    report.heading(f"cached: {config.title()}, medians of {args.rounds}")
    with options.scratch(args) as folder:
        times = {"a warm page cache": measure(args, config, folder)}
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as folder:
        times["/dev/shm"] = measure(args, config, Path(folder))
    report.measures(args.only, [(f"restore from {where}", own, seconds) for where, own in times.items()])
    report.targets(
        [Target(f"{where} / safetensors", ratio(own, OURS, "safetensors"), 1) for where, own in times.items()]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
