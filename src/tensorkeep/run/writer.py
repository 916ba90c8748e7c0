"""The leader's side of a save into a root: the lock, the checkpoint's name and number, the commit, and pruning."""

import threading
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress

import msgspec

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.run import folder, history, pruning
from tensorkeep.run.attempt import Attempt, second_writer
from tensorkeep.run.drafts import Contents
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.history_cache import HistoryCache
from tensorkeep.run.keep import Best, Policy
from tensorkeep.run.links import MovedLink
from tensorkeep.run.lock import WriterLock
from tensorkeep.runtime import log
from tensorkeep.runtime.caching import cached_property
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.storage.store import Committable, Readable, committable

# How many of an earlier writer's checkpoints each save searches for leftovers, the newest first.
_SEARCHED_PER_SAVE = 16


def refuse_earlier_run(location: str, found: History) -> None:
    if found.records or found.damaged:
        raise CheckpointError(
            f"{location} has checkpoints of an earlier run. Call restore() first to go on from "
            "them, or pass start_over=True to begin a new run there."
        )


def saved_already(location: object) -> CheckpointError:
    return CheckpointError(f"{location} is there already")


class RootWriter:
    """Writes a run's checkpoints into a root. It takes the lock at its first save, and keeps it.

    The caller's thread calls `resume` and `begin`, and then the save's thread `prepare`, `commit` and `end`, never
    both at once. Only the deletions of `end` may overlap the next `begin`, and `prepare` waits for them.
    The files of an attempt stay for as long as it is in `in_use`, even once it is pruned or replaced.
    """

    def __init__(
        self, root: Readable, rules: Sequence[Policy] | None, start_over: bool, *, in_use: Container[str] = ()
    ) -> None:
        self._lock = WriterLock(root)
        # The next commit comes after this number. A commit above it is another writer's, unless it is a failed save's.
        self._sequence = 0
        self._failed: set[str] = set()
        # Those that a restore has found damaged, which no policy should count on.
        self._rejected: set[Key] = set()
        self._store, self._rules, self._start_over, self._in_use = root, rules, start_over, in_use
        self._cache: HistoryCache | None = None
        # Whether this run has taken what was in the root as its past.
        self._has_started = False
        self._unsearched: list[str] = []
        self._attempt: Attempt | None = None
        self._link: MovedLink | None = None
        self._is_rescue = False
        # Once the attempt is committed: what `end` deletes.
        self._expired: list[Record] | None = None
        self._deleting = PerProcess(threading.Lock)

    @cached_property
    def _root(self) -> Committable:
        """A read-only root is an error only once there is something to save."""
        return committable(self._store)

    @property
    def sequence(self) -> int:
        """The number of the last commit of this run that the writer knows of."""
        return self._sequence

    def known(self) -> Sequence[Record]:
        """The checkpoints that the rules rank, as far as the writer has seen them. Any thread may ask."""
        return cache.found.records if (cache := self._cache) else ()

    def resume(self, found: History) -> None:
        """A restore has seen `found`, so saves continue that run."""
        self._sequence, self._has_started = max(self._sequence, found.sequence), True
        self._rejected |= found.rejected
        if isinstance(self._store, Committable) and all(record.folder for record in found.records):
            self._cache = HistoryCache(self._root, self._rules, found)

    def whole(self, records: Sequence[Record]) -> list[Record]:
        """Without those that a restore has found damaged."""
        return [record for record in records if record.key not in self._rejected]

    def checkpoints(self, earlier: Sequence[Record]) -> list[Record]:
        """All that the root keeps now. Those of which the writer remembers only the name are taken from `earlier`."""
        cache = self.cache
        return history.together([cache.found, History([r for r in earlier if r.folder in cache.permanent])]).records

    def check_free(self) -> None:
        """Raise a `StorageError` unless this writer has the root's lock, or could have it."""
        if not self._lock.is_held:
            self._root.lock()()

    @property
    def cache(self) -> HistoryCache:
        """The first use takes the lock."""
        if self._cache is None or (self._root.has_lock and not self._lock.is_held):
            self._cache = None
            try:
                self._lock.take()
                self._cache = self._open()
            except BaseException:
                self.release()
                raise
        return self._cache

    def _open(self) -> HistoryCache:
        files, folders = self._root.list()
        if any(map(manifest.attempt_of, files)):
            raise StorageError(f"{self._root.location} is one checkpoint, not a root. Pass another folder.")
        found = history.read(self._root, folders)
        if not self._has_started:
            if not self._start_over:
                refuse_earlier_run(self._root.location, found)
            self._sequence, self._has_started = max(self._sequence, found.sequence), True
        self._check_alone(found.records)
        self._unsearched = [record.folder for record in found.records if record.folder and self._root.has_lock]
        return HistoryCache(self._root, self._rules, found)

    def _check_alone(self, records: Sequence[Record]) -> None:
        """`records` are oldest first."""
        for record in reversed(records):
            if record.manifest.sequence <= self._sequence:
                return
            self._check_not_rival(record)

    def _check_not_rival(self, record: Record) -> None:
        if not record.manifest.standalone and record.manifest.attempt not in self._failed:
            raise second_writer(f"has committed {record.folder} to {self._root.location}", record.manifest.writer)

    def begin(self, label: Label, *, lowest_step: int = 0, after: int = 0) -> tuple[str, Manifest]:
        """A label without a step gets the next one, but none below `lowest_step`. The sequence is above `after`."""
        failed, self._attempt, self._expired = self._attempt, None, None
        self._sequence = max(self._sequence, after)
        cache = self.cache
        # In a bucket, no request is made on the training thread: the commit looks.
        if self._root.has_lock:
            self._check_alone(cache.refresh().records)
            if failed and not failed.is_committed:
                # Other ranks may have gone on writing after the leader had tidied.
                failed.end()
            self._sweep(cache.leftovers())
        step = max(cache.next_step(), lowest_step) if label.step is None else label.step
        self._check_metrics(label, cache.found)
        store, last = self._root.child(name := history.folder_name(step)), self.previous()
        self._is_rescue = label.is_rescue
        with suppress(NotFoundError, CorruptError):
            if label.is_rescue and Record(name, history.read_manifest(store)).key not in self._rejected:
                raise saved_already(store.location)
        self._link = MovedLink(store)
        self._attempt = Attempt(store, sequence=self._sequence + 1, follows=last and last[1], spare=self._in_use)
        if self._root.has_lock:
            self._attempt.announce()
        return name, self._attempt.outline(msgspec.structs.replace(label, step=step))

    def prepare(self) -> None:
        assert self._attempt is not None
        with self._deleting.get():
            self._attempt.announce()

    def _check_metrics(self, label: Label, found: History) -> None:
        for rule in (self._rules or ()) if label.metrics else ():
            if isinstance(rule, Best) and rule.metric not in label.metrics and not rule.select(found.records):
                log.warn(
                    f"keep has {rule}, but no checkpoint has that metric. This one has {log.some([*label.metrics])}."
                )

    def previous(self) -> Key | None:
        """The checkpoint that the save just begun may share files with."""
        records = self.cache.found.records
        return records[-1].key if records else None

    def commit(self, finished: Manifest, elsewhere: Manifest | None = None) -> Manifest:
        """`elsewhere` is an earlier save of this step that the root may not have."""
        assert self._attempt is not None and finished.step is not None
        attempt, cache, name = self._attempt, self.cache, history.folder_name(finished.step)
        try:
            ours = Record(name, attempt.commit(lambda: self._conclude(finished, name, attempt, elsewhere)))
            cache.record(ours)
            self._check_newest(ours, cache.refresh())
        except BaseException as error:
            self._failed.add(attempt.name)
            cache.doubt(name)
            if attempt.is_committed and isinstance(error, StorageError):
                self._blame()
            raise
        self._sequence, self._expired = ours.manifest.sequence, []
        with folder.tidying(self._root):
            self._expired = [] if self._is_rescue else cache.expired(ours, self._rejected)
        return ours.manifest

    def _conclude(self, finished: Manifest, name: str, attempt: Attempt, elsewhere: Manifest | None) -> Manifest:
        """The manifest as it is committed, unless another writer has got in first."""
        found, replaced = self.cache.refresh(), attempt.before.checkpoint
        self._check_alone(found.records)
        self._check_alone([Record(name, replaced)] if replaced else [])
        sequence = max(self._sequence, found.sequence, replaced.sequence if replaced else 0) + 1
        if (replaced := replaced or elsewhere) is None:
            return msgspec.structs.replace(finished, sequence=sequence)
        # A checkpoint that stays for its tag or its metrics must not become prunable by being saved again.
        ranking = {rule.metric for rule in self._rules or () if isinstance(rule, Best)}
        metrics = {key: value for key, value in replaced.metrics.items() if key in ranking or not finished.metrics}
        tag = finished.tag or replaced.tag
        return msgspec.structs.replace(finished, sequence=sequence, tag=tag, metrics=metrics | finished.metrics)

    def _check_newest(self, ours: Record, found: History) -> None:
        """Of two writers that commit at the same moment, the one whose checkpoint is the newer goes on."""
        for record in reversed(found.records):
            if record.manifest.order <= ours.manifest.order:
                break
            self._check_not_rival(record)
        for name in found.drafted:
            for draft in Contents(self._root.child(name)).live("save"):
                if draft.follows == ours.manifest.attempt:
                    raise second_writer(f"has gone on from {ours.store(self._root).location}", draft.writer)

    def _blame(self) -> None:
        """Files that have gone right after their commit may have been pruned by a second writer."""
        records = []
        with suppress(CheckpointError):
            records = self.cache.refresh().records
        self._check_alone(records)

    def end(self, make_room: Callable[[], None] = lambda: None) -> None:
        if self._attempt:
            self._attempt.end()
        if self._link:
            self._link.end(self._attempt is not None and self._attempt.is_committed)
        if self._expired is None:
            return
        expired, leftovers = self._expired, self.cache.leftovers()
        self.cache.compact(self._rejected)
        with self._deleting.get():
            make_room()
            with folder.tidying(self._root):
                pruning.delete(self._root, expired, self._in_use)
            self._sweep(leftovers)
            self._search()

    def _sweep(self, names: Iterable[str]) -> None:
        for name in names:
            with folder.tidying(self._root):
                folder.sweep(self._root.child(name), self._in_use)

    def _search(self) -> None:
        """A kill while a step was saved again leaves files in a folder that has a manifest."""
        self._sweep(self._unsearched.pop() for _ in range(min(_SEARCHED_PER_SAVE, len(self._unsearched))))

    def release(self) -> None:
        self._lock.release()
