"""Pruning a root: first a look at what stays, then the deleting."""

import os
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.run import folder, history, keep, stored
from tensorkeep.run.drafts import LONG_SILENCE, Contents
from tensorkeep.run.history import Key, Record
from tensorkeep.run.keep import Policy
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import Committable


@dataclass
class Verdict:
    """What may be deleted, and what the look has found. It belongs to whoever asked for it."""

    expired: list[Record] = field(default_factory=list)
    # Those that have been replaced or have gone.
    changed: set[Key] = field(default_factory=set)
    # Those that lack something, each with a line that says what.
    incomplete: dict[Key, str] = field(default_factory=dict)


def judge(
    root: Committable,
    records: Sequence[Record],
    rules: Sequence[Policy] | None,
    *,
    rejected: Container[Key] = (),
    whole: Container[Key] = (),
    familiar: Container[Key] = (),
    most: int | None = None,
) -> Verdict:
    """Those of `records` that no rule keeps, once the checkpoints that outrank them are seen to be whole.

    `whole` ones have just been checked. Of the others that stay, the newest `most` are. An incomplete checkpoint that
    is not `familiar` may still be arriving, and stays.
    """
    verdict, seen = Verdict(), set[Key]()

    def check(record: Record) -> None:
        seen.add(record.key)
        if lack := stored.lack(store := record.store(root), record.manifest, store.stat()):
            verdict.incomplete[record.key] = lack
        if not _is_there(store, record):
            verdict.changed.add(record.key)

    while True:
        records = [record for record in records if record.key not in verdict.changed]
        unfit = {record.key for record in records if record.key in rejected or record.key in verdict.incomplete}
        # Being incomplete keeps others, but gets nothing deleted: a cache may have made it seem so.
        doomed = {record.key for record in keep.expired(records, rules, rejected)}
        if not doomed:
            return verdict
        expired = [record for record in keep.expired(records, rules, unfit) if record.key in doomed]
        ranked = {record.key for record in keep.ranked(records, rules, unfit)}
        staying = [record for record in records if record.key in ranked]
        checked = staying[-most:] if most else staying
        unseen = [record for record in checked if record.key not in whole]
        unseen += [record for record in expired if record.key not in familiar]
        if unseen := [record for record in unseen if record.key not in seen]:
            run_all("prune", _threads(root, unseen), unseen, check)
            continue
        # For those that are too many to look into, a folder's name has to do.
        listed = set(root.list().folders) if len(checked) < len(staying) else {record.folder for record in staying}
        if gone := {record.key for record in staying if record.folder not in listed}:
            verdict.changed |= gone
            continue
        verdict.expired = [r for r in expired if r.key in familiar or not _is_arriving(root, r, verdict)]
        return verdict


def are_whole(root: Committable, records: Sequence[Record]) -> bool:
    """For pruning that goes by a framework's rules."""
    return not any(stored.lack(record.store(root), record.manifest, record.store(root).stat()) for record in records)


def _is_there(store: Committable, record: Record) -> bool:
    try:
        return history.read_manifest(store).attempt == record.manifest.attempt
    except (NotFoundError, CorruptError):
        return False


def _is_arriving(root: Committable, record: Record, verdict: Verdict) -> bool:
    if record.key not in verdict.incomplete:
        return False
    store = record.store(root)
    # Files that are moved keep their times, but their folder does not.
    with suppress(OSError):
        if os.path.getmtime(store.location) > time.time() - LONG_SILENCE:
            return True
    return not Contents(store).is_silent([record.manifest.attempt])


def delete(root: Committable, records: Sequence[Record], spare: Container[str] = ()) -> list[Record]:
    """Returns those that have gone. One that has been tagged or saved again meanwhile, or is being saved, stays."""
    gone: set[Key] = set()

    def delete_one(record: Record) -> None:
        if folder.delete(record.store(root), record.manifest.attempt, spare, record.manifest.tag):
            gone.add(record.key)

    run_all("prune", _threads(root, records), records, delete_one)
    return [record for record in records if record.key in gone]


def _threads(root: Committable, records: Sequence[Record]) -> int:
    """Threads pay where each call is a request."""
    return min(len(records), 1 if root.has_lock else root.threads)
