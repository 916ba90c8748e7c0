"""Save and restore GPT-2 124M + AdamW on one local disk, beside other tools and the bare disk.

Each contender has its own process, and they take turns. An optimizer step changes every tensor
between saves, every save is synced, and every restore starts from a cold page cache and is checked.
A run with no options also draws docs/benchmark.png.
"""

import sys
from pathlib import Path

from benchmarks.harness import chart, gpt2, options, report
from benchmarks.harness.contenders import CONTENDERS, STAGING_LIMIT
from benchmarks.harness.report import Target, mebibytes, ratio, seconds
from benchmarks.harness.trial import BARE, Heat, column, combine, medians

CHART = Path(__file__).parents[1] / "docs" / "benchmark.png"
OURS, ALL, LIMIT = "tensorkeep", "tensorkeep-all", "tensorkeep-limit"
PEERS = ("torch.save", "safetensors", "dcp", "dcp-async")
LABELS = {
    OURS: "tensorkeep",
    ALL: 'tensorkeep, overlap="all"',
    "dcp": "DCP save",
    "dcp-async": "DCP async_save",
    "safetensors": "safetensors",
    "torch.save": "torch.save",
    BARE: "bare disk (O_DIRECT)",
}


def measure(args, config, folder):
    """Samples by contender: of saves, of restores, of restores into a fresh optimizer, and of a first one."""
    # The two variants run afterwards: everyone at once would need 20 GiB.
    variants = [name for name in args.only if name in (ALL, LIMIT)]
    main = [name for name in args.only if name not in variants]
    with Heat(main, folder, config, device=args.device) as heat:
        saves = heat.saves(1 + args.rounds)
        expected = heat.fingerprints()
        restores = heat.restores(args.rounds, expected)
        expected.pop(BARE, None)
        fresh = heat.restores(1, expected, fresh_optimizer=True)
    # A process that has saved could restore through its arena, and seem to need no memory.
    with Heat([OURS] if OURS in main else [], folder, config, device=args.device, warm=False) as heat:
        first = heat.restores(1, expected)
    for name in variants:
        with Heat([name], folder, config, device=args.device) as heat:
            saves |= heat.saves(1 + (args.rounds if name == ALL else 1))
    return saves, medians(restores), medians(fresh), medians(first)


def main(argv):
    parser = options.parser(__doc__, rounds=9, contenders=[*CONTENDERS, BARE])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the state lives")
    parser.add_argument(
        "--chart",
        type=Path,
        nargs="?",
        const=CHART,
        default=None if argv else CHART,
        help="draw the chart (to docs/benchmark.png, or to this file)",
    )
    args = parser.parse_args(argv)
    config = gpt2.Config.of(args.tiny)
    size = config.state_bytes()
    title = f"{config.title()} on {args.device}, medians of {args.rounds}"
    report.heading(f"local: {title}")
    with options.scratch(args) as folder:
        saves, restores, fresh, first_restore = measure(args, config, folder)

    first = {name: samples[0] for name, samples in saves.items()}
    later = medians({name: samples[1:] for name, samples in saves.items()})
    blocked, durable, cpu = (column(later, field) for field in ("blocked", "durable", "cpu"))
    restore = column(restores, "seconds")
    save_memory = {name: combine(samples, max).memory for name, samples in saves.items() if name != BARE}
    restore_memory = column(restores | first_restore, "memory")
    for values in (blocked, restore_memory):
        values.pop(BARE, None)
    report.measures(
        args.only,
        [
            ("time in save", blocked, seconds),
            ("until durable", durable, seconds),
            ("  fastest", {name: min(s.durable for s in saves[name][1:]) for name in saves}, seconds),
            ("  slowest", {name: max(s.durable for s in saves[name][1:]) for name in saves}, seconds),
            ("CPU time of a save", cpu, seconds),
            ("first save: time in save", {name: first[name].blocked for name in blocked}, seconds),
            ("first save: until durable", column(first, "durable"), seconds),
            ("cold restore", restore, seconds),
            ("  fresh optimizer (once)", column(fresh, "seconds"), seconds),
            ("  new process (once)", column(first_restore, "seconds"), seconds),
            ("extra memory, save", save_memory, mebibytes),
            ("extra memory, restore", restore_memory, mebibytes),
        ],
    )
    report.note(
        f'{ALL} has overlap="all"; {LIMIT} has a staging_limit of {mebibytes(STAGING_LIMIT)} and one round.\n'
        "Both run after the others. dcp-async restores as dcp does. Memory is the peak of resident pages:\n"
        "torch.load and safetensors map their file, and those pages count, though the kernel can drop them."
    )

    def first_over_later(field):
        return getattr(first[OURS], field) / getattr(later[OURS], field) if OURS in first else None

    report.targets(
        [
            Target("time in save / DCP async", ratio(blocked, OURS, "dcp-async"), 0.35),
            Target('time in save, overlap="all" / torch.save', ratio(blocked, ALL, "torch.save"), 0.01),
            Target('time in save, overlap="all"', blocked.get(ALL), 0.003, seconds),
            Target("first save / a later one: time in save", first_over_later("blocked"), 1.5),
            Target("first save / a later one: until durable", first_over_later("durable"), 1.5),
            Target("until durable / bare disk", ratio(durable, OURS, BARE), 1.15),
            Target("until durable / best peer", ratio(durable, OURS, *PEERS), 1),
            Target("cold restore / bare disk", ratio(restore, OURS, BARE), 1.15),
            Target("cold restore / best peer", ratio(restore, OURS, *PEERS), 1),
            Target("CPU time of a save / best peer", ratio(cpu, OURS, *PEERS), 0.5),
            Target("extra memory, save", save_memory.get(OURS), 1.05 * size, mebibytes),
            Target("extra memory, staging_limit", save_memory.get(LIMIT), STAGING_LIMIT + 2**27, mebibytes),
            Target("extra memory, restore", restore_memory.get(OURS), 2**28, mebibytes),
        ]
    )
    if args.chart:
        chart.draw(
            args.chart,
            f"{title}. Shorter is better.",
            {name: label for name, label in LABELS.items() if name in saves},
            {
                "Training blocked": blocked,
                "Until durable": durable,
                "Cold restore": dict.fromkeys((ALL, "dcp-async"), "as above") | restore,
            },
        )
        report.note(f"Drew {args.chart}")


if __name__ == "__main__":
    main(sys.argv[1:])
