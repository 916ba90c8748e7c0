"""Two writers, a pruner, a copier and a reader on one root, interleaved at every operation on the store.

It uses only tensorkeep's public names, so it also runs against an earlier release.
"""

import sys
from collections import Counter

from tests.programs import CannotMount, NotInstalled
from torture import sabotage
from torture.harness.contenders import Contender, Tensorkeep
from torture.harness.rows import Plan, Row
from torture.writers import sites
from torture.writers.scenario import Scenario
from torture.writers.scheduler import Scheduler

# The title of each site, and its number of schedules.
_SITES = {
    "a folder whose locks do nothing": (sites.folder_without_locks, 1000),
    "a bucket in memory": (sites.bucket_in_memory, 1000),
    "a folder with locks": (sites.folder, 100),
    "MinIO": (sites.minio, 50),
    "two s3fs mounts without caches": (sites.two_mounts, 20),
    "two s3fs mounts with their default caches": (sites.two_mounts_with_caches, 30),
}
# A missing safeguard shows only in some schedules. The sites that need no server get at least this many then.
_FEWEST_TO_CATCH = 20


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    counts = {title: plan.count(count) for title, (_, count) in _SITES.items()}
    if sabotage.for_nodes:
        counts = {title: max(counts[title], _FEWEST_TO_CATCH) for title in list(counts)[:2]}
    rows = []
    for title, count in counts.items() if Tensorkeep in contenders else ():
        try:
            rows.append(_run_site(plan, title, count))
        except (NotInstalled, CannotMount) as error:
            print(f"({title} left out: {error}) ", end="", file=sys.stderr)
    return rows


def _run_site(plan: Plan, title: str, count: int) -> Row:
    seen: Counter[str] = Counter()
    with plan.folder() as scratch, Scheduler() as scheduler, _SITES[title][0](scratch, scheduler) as site:
        trials = [
            Scenario(plan.random("writers", title, number), site, scheduler, seen)
            .play(by_saves=number % 5 == 4)
            .after(f"schedule {number}")
            for number in range(count)
        ]
    note = ", ".join(f"{number:,} {what}" for what, number in sorted(seen.items()))
    return Row.of(f"writers at once: {title}", Tensorkeep.name, trials, note)
