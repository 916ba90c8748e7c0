"""Which checkpoint a read takes, and which it goes on to when that one turns out to be damaged."""

from collections.abc import Sequence
from typing import Any, Protocol

from tensorkeep.errors import CorruptError, MismatchError, NotFoundError, StorageError
from tensorkeep.run import history
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.keep import Best
from tensorkeep.run.label import as_step
from tensorkeep.runtime import log
from tensorkeep.storage.store import Readable

Which = int | str | Best | None

# How often a checkpoint may be pruned or replaced under a reader before it gives up.
_MOST_RACES = 20


class Mirror(Protocol):
    """A second root that has checkpoints of the same run."""

    @property
    def location(self) -> str: ...

    def survey(self) -> History:
        """What it has now; on the leader. The chooser fills in `rejected`. A `StorageError` if it is down."""

    def address(self, record: Record) -> str:
        """What the other ranks need to find one of its checkpoints; on the leader."""

    def open(self, address: str, record: Record) -> Readable:
        """That checkpoint's folder; on every rank."""


class Chooser:
    """Chooses for one read, on the thread that reads, and remembers which copies that read has found damaged.

    Of the copies of one checkpoint, the root's is tried first, and then the mirrors' in their order. With
    `any_name`, a `which` also picks among checkpoints of any name, where the root has no numbered ones.
    """

    def __init__(self, root: Readable, which: Any, mirrors: Sequence[Mirror] = (), *, any_name: bool = False) -> None:
        # Folders of any name may hold unrelated checkpoints, so the newest of them is no default.
        self._root, self.mirrors, self._any_name = root, mirrors, any_name and which is not None
        self.which: Which = which if which is None or isinstance(which, str | Best) else as_step(which)
        # By mirror (`None` for the root) and checkpoint: what was wrong with that copy.
        self._failed: dict[tuple[int | None, Key], str] = {}
        # By mirror: why it cannot be listed.
        self._down: dict[int, StorageError] = {}
        # By checkpoint: who has a copy.
        self._copies: dict[Key, list[int | None]] = {}
        # The root's own.
        self.history = History()
        # The mirror that the last choice is on; `None` for the root.
        self.mirror: int | None = None
        # A line for each checkpoint that the last choice passed over, and that is newer or may be.
        self.passed_over: list[str] = []

    def reject(self, record: Record, why: str) -> None:
        self._failed[self.mirror, record.key] = why

    def choose(self) -> Record | None:
        """`None` only if the newest is wanted and there is no checkpoint at all.

        The root is read anew each time: what looked like damage may have been a writer's pruning.
        """
        found = self._gather()
        if sum(mirror not in self._copies.get(failed, ()) for mirror, failed in self._failed) > _MOST_RACES:
            raise NotFoundError(f"The checkpoints of {self._root.location} are pruned faster than they can be read.")
        self.passed_over = []
        try:
            chosen = self._newest(found) if self.which is None else self._named(found)
        except (CorruptError, NotFoundError) as error:
            self._require_all(str(error))
            raise
        if chosen is None:
            self._require_all(f"{self._root.location} has no checkpoint.")
            self.passed_over = [*found.orphans.values(), *history.strays(self._root)]
            return None
        self.mirror = self._untried(chosen)[0]
        self.passed_over += self.faults(chosen)
        if not isinstance(self.which, int):
            self.passed_over += found.orphans.values()
        for mirror, why in self._down.items():
            self.passed_over.append(f"{self.mirrors[mirror].location} may have a newer one ({why.strerror or why})")
        return chosen

    def _gather(self) -> History:
        """The checkpoints of the root and the mirrors, as one history."""
        self.history = history.survey(self._root)
        places: dict[int | None, History] = {None: self.history}
        if self._any_name and self.history.is_blank:
            places[None] = history.of_any_name(self._root)
        for number, mirror in enumerate(self.mirrors):
            if number not in self._down:
                try:
                    places[number] = mirror.survey()
                except StorageError as error:
                    self._down[number] = error
        self._copies = {}
        for where, found in places.items():
            found.rejected = {failed for mirror, failed in self._failed if mirror == where}
            for record in found.records:
                self._copies.setdefault(record.key, []).append(where)
        return history.together(list(places.values()))

    def _require_all(self, finding: str) -> None:
        """What has not been found may be on a mirror that is down."""
        for mirror, why in self._down.items():
            raise StorageError(
                f"{finding} {self.mirrors[mirror].location} may have one, but cannot be listed: {why.strerror or why}"
            ) from None

    def _untried(self, record: Record) -> list[int | None]:
        return [mirror for mirror in self._copies[record.key] if (mirror, record.key) not in self._failed]

    def faults(self, record: Record) -> list[str]:
        return [why for (_, failed), why in self._failed.items() if failed == record.key]

    def _newest(self, found: History) -> Record | None:
        whole = [record for record in found.records if self._untried(record)]
        good = [record for record in whole if not record.manifest.nan] or whole
        chosen = good[-1] if good else None
        newer = found.records[found.records.index(chosen) + 1 :] if chosen else found.records
        self.passed_over = [
            "; ".join(self.faults(record)) or f"{record.folder} has NaN in its parameters" for record in reversed(newer)
        ] + list(found.damaged.values())
        if chosen is None and len(self.passed_over) == 1:
            raise CorruptError(f"{self.passed_over[0]}.")
        if chosen is None and self.passed_over:
            raise CorruptError(f"Every checkpoint of {self._root.location} is damaged: {'; '.join(self.passed_over)}.")
        return chosen

    def _named(self, found: History) -> Record:
        which, doubts, records = self.which, found.damaged, history.current(found.records)
        if isinstance(which, Best):
            matches, wanted = list(which.select(records)[:1]), f"the metric {which.metric!r}"
        elif isinstance(which, str):
            matches, wanted = [r for r in records if r.manifest.tag == which], f"the tag {which!r}"
            after = (matches[-1].manifest.step or 0) if matches else -1
            doubts = {folder: why for folder, why in doubts.items() if (history.step_of(folder) or 0) > after}
        else:
            matches, wanted = [r for r in records if r.number == which], f"step {which}"
            doubts = {folder: why for folder, why in doubts.items() if history.number_in(folder) == which}
            if len(matches) > 1 and history.step_of(matches[0].folder or "") is None:
                names = log.some([record.folder for record in matches])
                raise MismatchError(f"{self._root.location} has {names} with {wanted}. Pass the path of one of them.")
        if doubts:
            raise CorruptError(f"The checkpoint with {wanted} may be this one: {'; '.join(doubts.values())}.")
        if not matches:
            orphans = "".join(f" {why}." for why in found.orphans.values())
            raise NotFoundError(
                f"{self._root.location} has no checkpoint with {wanted}. {_choices(which, records)}{orphans}"
            )
        match = matches[-1].manifest
        copies = [record for record in reversed(records) if record.manifest.attempt == match.attempt]
        # A copy in another folder may have been tagged on its own.
        for copy in sorted(copies, key=lambda record: record.manifest.tag != match.tag):
            if self._untried(copy):
                return copy
            self.passed_over += self.faults(copy)
        raise CorruptError(f"{'; '.join(self.passed_over)}.")


def _choices(which: Which, records: Sequence[Record]) -> str:
    """What could have been asked for instead."""
    if not records:
        return "It has none at all."
    steps = [f"{r.number}" + f" ({r.manifest.tag!r})" * bool(r.manifest.tag) for r in reversed(records)]
    text = f"It has steps {log.some(steps)}."
    metrics = sorted({name for record in records for name in record.manifest.metrics})
    if isinstance(which, str):
        text += " Text is taken for a tag: pass a number for a step."
        best = " For the best, pass tk.Best(METRIC, MODE), or METRIC:min or METRIC:max to a command."
        text += best * bool(metrics)
    return text if isinstance(which, int) or not metrics else f"{text} Their metrics are {log.some(metrics)}."


def warn_of(chosen: Record, location: str, passed_over: list[str]) -> None:
    if passed_over:
        log.warn(f"Took {location} and passed over others: {'; '.join(passed_over)}.")
    if chosen.manifest.nan:
        log.warn(f"{location} has NaN in its parameters.")


def warn_of_none(location: str, passed_over: list[str]) -> None:
    if passed_over:
        log.warn(f"{location} has no checkpoint to go on from: {'; '.join(passed_over)}.")
