"""Time per byte at ten times the size: 15 GB beside 1.49 GB, with a staging_limit of 256 MiB. Needs 18 GB of memory.

The bare disk runs at both sizes too, since a disk may itself slow down in a long write. Only one state fits in
memory, so they run one after another.
"""

import sys
from dataclasses import replace

from benchmarks.harness import gpt2, options, report
from benchmarks.harness.report import Target, mebibytes, seconds
from benchmarks.harness.trial import BARE, Heat, combine

OURS = "tensorkeep-limit"


def measure(args, name, config):
    with options.scratch(args) as folder, Heat([name], folder, config) as heat:
        saves = heat.saves(args.rounds)[name]
        return combine(saves), combine(heat.restores(args.rounds, heat.fingerprints())[name])


def main(argv):
    args = options.parser(__doc__, rounds=3, contenders=[OURS, BARE]).parse_args(argv)
    small = gpt2.Config.of(args.tiny)
    large = replace(small, layers=30) if args.tiny else gpt2.Config(width=1600, layers=38, heads=25)
    report.heading(f"large: {small.title()} and {large.title()}, medians of {args.rounds}")
    rows, per_byte = [], {}
    for config in (small, large):
        size = config.state_bytes() / 1e9
        for name in args.only:
            save, restore = measure(args, name, config)
            per_byte[name, config] = times = save.durable / size, restore.seconds / size
            memory = "" if name == BARE else mebibytes(save.memory)
            rows.append([f"{name}, {size:.3g} GB", *map(seconds, times), memory])
    report.table(["", "until durable, per GB", "cold restore, per GB", "extra memory, save"], rows)
    report.targets(
        Target(f"{what}, per byte: large / small", per_byte[OURS, large][at] / per_byte[OURS, small][at], 1.2)
        for at, what in enumerate(["until durable", "cold restore"])
        if OURS in args.only
    )


if __name__ == "__main__":
    main(sys.argv[1:])
