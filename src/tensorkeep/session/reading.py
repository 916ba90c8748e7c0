"""Reading from a place: choose a checkpoint, and go on to the next while they turn out to be damaged."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tensorkeep.api.checkpoint import Checkpoint, ForeignCheckpoint, choose
from tensorkeep.engine.read.restore import Restore, RestoreOptions
from tensorkeep.errors import CorruptError, StorageError
from tensorkeep.foreign.locate import Found
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.run.choose import Chooser, Shelf, Which, warn_of, warn_of_none
from tensorkeep.run.history import History, Record
from tensorkeep.runtime import log
from tensorkeep.state.survey import check_state
from tensorkeep.storage import Place

Value = TypeVar("Value")
# The leader's word: the shelf unless it is the root, the address, our checkpoint or another tool's, and warnings.
_Choice = tuple[int | None, str, Record | None, Found | None, list[str]]


@dataclass(frozen=True)
class Restored:
    """What a restore did. Falsy, with step 0, only when there was no checkpoint."""

    step: int = 0
    checkpoint: Checkpoint | None = None
    # Wanted, not stored.
    missing: list[str] = field(default_factory=list)
    # Stored in an entry of the state, not wanted.
    unexpected: list[str] = field(default_factory=list)
    # Left out by `only` or `skip`, or stored beside the state's entries.
    skipped: list[str] = field(default_factory=list)
    # Restored, but the run cannot continue bit for bit.
    inexact: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.checkpoint is not None


def first_good(
    place: Place, chooser: Chooser, exchange: Exchange, read: Callable[[Checkpoint], Value]
) -> tuple[Checkpoint, Value] | None:
    """The leader chooses for all. `read` raises `CorruptError` on all ranks or on none."""

    def decide(_: object) -> _Choice:
        record, found = choose(place, chooser)
        shelf = chooser.shelf if record else None
        address = chooser.shelves[shelf].address(record) if record and shelf is not None else place.spelling
        return shelf, address, record, found, chooser.passed_over

    while True:
        shelf, address, record, found, passed_over = exchange.ask(None, decide, (None, _Choice))
        if found:
            foreign = ForeignCheckpoint(found, place.of_leader(address), place)
            return foreign, read(foreign)
        if record is None:
            warn_of_none(place.store.location, passed_over)
            return None
        store = (
            record.store(place.of_leader(address)) if shelf is None else chooser.shelves[shelf].open(address, record)
        )
        checkpoint = Checkpoint(store, record.manifest)
        try:
            value = read(checkpoint)
        except CorruptError as error:
            chooser.reject(record, str(error))
            continue
        warn_of(record, checkpoint.path, passed_over)
        return checkpoint, value


def restore(
    state: dict[Any, Any],
    place: Place,
    which: Which,
    wishes: RestoreOptions,
    exchange: Exchange,
    shelves: Sequence[Shelf] = (),
) -> tuple[Restored, History]:
    """Also returns what the leader has seen of the root."""
    check_state(state)
    started = time.perf_counter()
    chooser, job = Chooser(place.store, which, shelves), Restore(state, wishes, exchange)
    try:
        found = first_good(place, chooser, exchange, lambda chosen: job.run(chosen._open, chosen._origin is not None))
    except (CorruptError, StorageError) as error:
        if not job.has_written:
            raise
        raise type(error)(
            f"{error} The live state is partly overwritten, and so undefined: restore another checkpoint or "
            "build it anew."
        ) from None
    if found is None:
        return Restored(), chooser.history
    checkpoint, report = found
    seconds = time.perf_counter() - started
    log.logger.info("Restored %s: %s, blocked %.2f s", checkpoint.path, log.size_text(job.size), seconds)
    if report.inexact:
        reasons: dict[str, list[str]] = {}
        for path, why in report.inexact.items():
            reasons.setdefault(why, []).append(path)
        lines = "; ".join(f"{log.some(paths, 3)}: {why.rstrip('.')}" for why, paths in reasons.items())
        log.warn(f"The run cannot continue bit for bit from {checkpoint.path}. {lines}.")
    lists = report.missing, report.unexpected, report.skipped, list(report.inexact)
    return Restored(checkpoint.step or 0, checkpoint, *lists), chooser.history
