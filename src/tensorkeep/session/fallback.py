"""Reading from a place: choose a checkpoint, and go on to the next while they turn out to be damaged."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorkeep.engine.read.restore import Restore, RestoreOptions
from tensorkeep.errors import CorruptError, MismatchError, StorageError, UnsupportedError
from tensorkeep.foreign.locate import Found
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.choose import Chooser, Mirror, Which, warn_of, warn_of_none
from tensorkeep.run.history import History, Record
from tensorkeep.runtime import interrupts, log
from tensorkeep.session.pinned import Pinned
from tensorkeep.session.reader import CheckpointReader, ForeignReader, choose, nothing_at
from tensorkeep.session.tracker import wait_for_loose_saves
from tensorkeep.state import advice, survey
from tensorkeep.state.report import Report
from tensorkeep.storage.place import Place

_OVERWRITTEN = "The live state is partly overwritten, and so undefined: restore another checkpoint or build it anew."

Value = TypeVar("Value")
# The leader's word: the mirror unless it is the root, the address, our checkpoint or another tool's, and warnings.
_Choice = tuple[int | None, str, Record | None, Found | None, list[str]]


class Outcome(NamedTuple):
    reader: CheckpointReader
    report: Report


def first_good(
    place: Place, chooser: Chooser, exchange: Exchange, read: Callable[[CheckpointReader], Value]
) -> tuple[CheckpointReader, Value] | None:
    """The leader chooses for all. `read` raises `CorruptError` on all ranks or on none."""

    def decide(_: object) -> _Choice:
        record, found = choose(place, chooser)
        mirror = chooser.mirror if record else None
        address = chooser.mirrors[mirror].address(record) if record and mirror is not None else place.spelling
        return mirror, address, record, found, chooser.passed_over

    while True:
        mirror, address, record, found, passed_over = exchange.ask(None, decide, (None, _Choice))
        if found:
            foreign = ForeignReader(found, place.of_leader(address), place)
            return foreign, read(foreign)
        if record is None:
            warn_of_none(place.store.location, passed_over)
            return None
        store = (
            record.store(place.of_leader(address)) if mirror is None else chooser.mirrors[mirror].open(address, record)
        )
        reader = CheckpointReader(store, record.manifest)
        try:
            value = read(reader)
        except CorruptError as error:
            chooser.reject(record, str(error))
            continue
        warn_of(record, reader.path, passed_over)
        return reader, value


def restore(
    state: dict[Any, Any],
    place: Place,
    which: Which,
    options: RestoreOptions,
    exchange: Exchange,
    mirrors: Sequence[Mirror] = (),
) -> tuple[Outcome | None, History]:
    """Also returns what the leader has seen of the root."""
    survey.check_state(state)
    started = time.perf_counter()
    chooser, job = Chooser(place.store, which, mirrors), Restore(state, options, exchange)
    try:
        found = first_good(place, chooser, exchange, lambda chosen: job.run(chosen.open, bool(chosen.manifest.origin)))
    except (CorruptError, StorageError) as error:
        if not job.has_written:
            raise
        raise type(error)(f"{error} {_OVERWRITTEN}") from None
    except (MismatchError, UnsupportedError) as error:
        if not job.damage:
            raise
        found_first = f"{'; '.join(text.rstrip('.') for text in job.damage)}."
        if job.has_written:
            raise CorruptError(f"{found_first} {_OVERWRITTEN} An older one cannot take its place: {error}") from None
        raise type(error)(f"{found_first} An older one cannot take its place: {error}") from None
    if found is None:
        return None, chooser.history
    reader, report = found
    seconds = time.perf_counter() - started
    log.logger.info("Restored %s: %s, blocked %.2f s", reader.path, log.size_text(job.size), seconds)
    if report.inexact:
        _warn_of_inexact(report, reader.path, isinstance(place.store, Pinned) and not survey.optimizers(state))
    if report.replaced:
        log.warn(advice.replaced(reader.path, report.replaced))
    if report.changed:
        changes = [f"{path} {how}" for path, how in report.changed.items()]
        log.warn(f"The configuration has changed since {reader.path}, and the live one is kept: {log.some(changes)}.")
    return Outcome(reader, report), chooser.history


def _warn_of_inexact(report: Report, location: str, is_evaluator: bool) -> None:
    reasons: dict[str, list[str]] = {}
    for path, why in report.inexact.items():
        if not (is_evaluator and why in report.for_training):
            reasons.setdefault(why, []).append(path)
    if lines := "; ".join(f"{log.some(paths, 3)}: {why.rstrip('.')}" for why, paths in reasons.items()):
        if is_evaluator:
            # Without the location, so that Python shows it once and not for each checkpoint.
            log.warn(f"These values from tk.follow are not exactly those of the run. {lines}.")
        else:
            log.warn(f"The run cannot continue bit for bit from {location}. {lines}.")


@interrupts.held()
def read_alone(place: Place, purpose: str, read: Callable[[CheckpointReader], Value], which: Which = None) -> Value:
    """What `read` makes of the newest good checkpoint at `place` that `which` fits, in this process alone."""
    wait_for_loose_saves()
    found = first_good(place, Chooser(place.store, which, any_name=True), Ranks("self").exchange(purpose), read)
    if found is None:
        raise nothing_at(place)
    return found[1]
