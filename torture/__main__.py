"""`python -m torture`: prints one table, and exits with 1 if tensorkeep has missed a requirement."""

import argparse
import sys
from pathlib import Path

from torture.harness import tap
from torture.sabotage import SABOTAGES

FAULTS = ["kills", "power", "damage", "failures", "overlap", "interrupts", "forks", "endurance", "writers", "rescues"]
CONTENDERS = ["tensorkeep", "torch.save", "accelerate", "dcp"]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m torture", description="Run the fault campaign.")
    parser.add_argument("--seed", type=int, default=0, help="decides every trial (default: 0)")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the trials to run (default: 1)")
    parser.add_argument("--contenders", nargs="+", type=str.lower, choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--dir", type=Path, help="a folder on the disk to try (default: the temporary folder)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", nargs="+", choices=[*FAULTS, "sabotage"], default=[*FAULTS, "sabotage"])
    which.add_argument("--sabotage", choices=SABOTAGES, help="run, without this safeguard, the fault that needs it")
    arguments = parser.parse_args()
    if not 0 < arguments.scale <= 1:
        parser.error(f"--scale is above 0 and at most 1, not {arguments.scale:g}")
    if arguments.dir and not arguments.dir.is_dir():
        parser.error(f"--dir {arguments.dir} is not a folder")
    return arguments


def main() -> int:
    arguments = _arguments()
    # This starts the program again, so it comes before the seconds that torch takes to import.
    tap.preload()
    from torture import table
    from torture.campaign import Campaign

    campaign = Campaign(arguments.seed, arguments.scale, arguments.dir, arguments.contenders)
    if arguments.sabotage:
        campaign.run_without(arguments.sabotage)
    else:
        for fault in dict.fromkeys(arguments.only):
            if fault == "sabotage":
                campaign.prove_that_it_can_fail()
            else:
                campaign.run(fault)
    print(table.markdown(campaign.cells))
    for miss in campaign.misses:
        print(f"\n{miss}", file=sys.stderr)
    return 1 if campaign.misses else 0


if __name__ == "__main__":
    sys.exit(main())
