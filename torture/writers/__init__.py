"""Two writers, a pruner, a copier and a reader on one root, interleaved at every operation on the store.

It uses only tensorkeep's public names, so it also runs against an earlier release.
"""

from collections import Counter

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
    "two s3fs mounts": (sites.two_mounts, 20),
}


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    rows = []
    for title, (site_for, count) in _SITES.items() if Tensorkeep in contenders else ():
        with plan.folder() as scratch, Scheduler() as scheduler, site_for(scratch, scheduler) as site:
            if site is None:
                continue
            seen: Counter[str] = Counter()
            trials = [
                Scenario(plan.random("writers", title, number), site, scheduler, seen)
                .play()
                .after(f"schedule {number}")
                for number in range(plan.count(count))
            ]
        note = ", ".join(f"{number:,} {what}" for what, number in sorted(seen.items()))
        rows.append(Row.of(f"writers at once: {title}", Tensorkeep.name, trials, note))
    return rows
