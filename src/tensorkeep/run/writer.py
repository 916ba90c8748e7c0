"""The leader's side of a save: the lock, the checkpoint's name and number, the commit, and pruning."""

from collections.abc import Container, Sequence
from functools import cached_property

import msgspec

from tensorkeep.errors import CheckpointError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.run import folder, history
from tensorkeep.run.folder import Attempt
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.history_cache import HistoryCache
from tensorkeep.run.keep import Best, Policy
from tensorkeep.run.lock import WriterLock
from tensorkeep.runtime import log
from tensorkeep.storage.store import Committable, Readable, committable

# How many of an earlier writer's checkpoints each save searches for leftovers, the newest first.
_SEARCHED_PER_SAVE = 16


def refuse_earlier_run(location: str, found: History) -> None:
    if found.records or found.damaged:
        raise CheckpointError(
            f"{location} has checkpoints of an earlier run. Call restore() first to go on from "
            "them, or pass start_over=True to begin a new run there."
        )


class RootWriter:
    """Writes a run's checkpoints into a root. It takes the lock at its first save, and keeps it.

    The caller's thread calls `resume` and `begin`, and then the save's thread `commit` and `end`, never both at once.
    The files of an attempt stay for as long as it is in `in_use`, even once it is pruned or replaced.
    """

    def __init__(
        self, root: Readable, rules: Sequence[Policy] | None, start_over: bool, *, in_use: Container[str] = ()
    ) -> None:
        self._lock = WriterLock(root)
        # The next commit comes after this number. A commit above it is another writer's.
        self._sequence = 0
        # Those that a restore has found damaged, which no policy should count on.
        self._rejected: set[Key] = set()
        self._store, self._rules, self._start_over, self._in_use = root, rules, start_over, in_use
        self._cache: HistoryCache | None = None
        # Whether this run has taken what was in the root as its past.
        self._has_started = False
        self._unsearched: list[str] = []
        self._attempt: Attempt | None = None
        # Once the attempt is committed: what `end` deletes.
        self._expired: list[Record] | None = None

    @cached_property
    def _root(self) -> Committable:
        """A read-only root is an error only once there is something to save."""
        return committable(self._store)

    @property
    def sequence(self) -> int:
        """The number of the last commit of this run that the writer knows of."""
        return self._sequence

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
        self._check_alone(found)
        self._unsearched = [record.folder for record in found.records if record.folder and self._root.has_lock]
        return HistoryCache(self._root, self._rules, found)

    def _check_alone(self, found: History, ours: Record | None = None) -> None:
        for record in reversed(found.records):
            if record.manifest.sequence < self._sequence + (ours is None):
                return
            if record is not ours:
                raise StorageError(
                    f"Another writer has committed {record.folder} to {self._root.location}. A root has one writer: "
                    "stop the other, then call restore() to go on from its checkpoint."
                )

    def begin(self, label: Label, *, lowest_step: int = 0, after: int = 0) -> tuple[str, Manifest]:
        """A label without a step gets the next one, but none below `lowest_step`. The sequence is above `after`."""
        self._attempt = self._expired = None
        self._sequence = max(self._sequence, after)
        cache = self.cache
        # Without a lock, no request is made on the training thread: the commit looks.
        if self._root.has_lock:
            self._check_alone(cache.refresh())
            cache.sweep(self._in_use)
        step = max(cache.next_step(), lowest_step) if label.step is None else label.step
        self._check_metrics(label, cache.found)
        name, label = history.folder_name(step), msgspec.structs.replace(label, step=step)
        is_new = not (self._root.has_lock or cache.has(name))
        self._attempt = Attempt(self._root.child(name), label, self._sequence + 1, is_new=is_new)
        return name, self._attempt.draft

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

    def commit(self, finished: Manifest) -> None:
        assert self._attempt is not None and finished.step is not None
        cache, ours = self.cache, Record(history.folder_name(finished.step), finished)
        # Where there is no lock, this is how a second writer is found.
        self._check_alone(cache.refresh())
        self._sequence = finished.sequence
        cache.record(ours, self._attempt.commit)
        # Of two writers that commit at the same moment, at least one sees the other now.
        self._check_alone(cache.refresh(), ours)
        self._expired = []
        with folder.tidying(self._root):
            self._expired = cache.expired(self._rejected)
        cache.forget(record.folder for record in self._expired)

    def end(self) -> None:
        if self._attempt:
            self._attempt.tidy(self._in_use)
        if self._expired is None:
            return
        self.cache.sweep(self._in_use)
        self.cache.delete(self._expired, self._in_use)
        self.cache.compact(self._rejected)
        self._search()

    def _search(self) -> None:
        """A kill while a step was saved again leaves files in a folder that has a manifest."""
        for _ in range(min(_SEARCHED_PER_SAVE, len(self._unsearched))):
            store = self._root.child(self._unsearched.pop())
            with folder.tidying(self._root):
                if len(set(map(manifest.attempt_of, store.list().files)) - {None}) > 1:
                    folder.sweep(store, spare=self._in_use)

    def release(self) -> None:
        self._lock.release()


class FolderWriter:
    """Writes one checkpoint at a path of the user's choosing, and holds the lock only for that.

    The caller's thread calls `begin`, and then the save's thread `commit` and `end`.
    """

    def __init__(self, store: Readable, *, among_others: bool = False) -> None:
        self._store, self._among_others = store, among_others
        self._lock = WriterLock(store)
        self._attempt: Attempt | None = None

    def begin(self, label: Label) -> tuple[None, Manifest]:
        files, folders = self._store.list()
        is_checkpoint = manifest.NAME in files and any(map(manifest.attempt_of, files))
        others = folders + [name for name in files if not manifest.attempt_of(name)]
        if others and not is_checkpoint and not self._among_others:
            what = "a root of checkpoints" if any(history.step_of(n) is not None for n in folders) else "not empty"
            raise StorageError(
                f"{self._store.location} is {what}: it holds {log.some(sorted(others), 3)}. Save to a new folder."
            )
        self._lock.take()
        if (store := committable(self._store)).has_lock:
            folder.sweep(store, keep_folder=True)
        self._attempt = Attempt(store, label, 0)
        return None, self._attempt.draft

    def previous(self) -> Key | None:
        return (None, self._attempt.replaced.attempt) if self._attempt and self._attempt.replaced else None

    def commit(self, finished: Manifest) -> None:
        assert self._attempt is not None
        self._attempt.commit(finished)

    def end(self) -> None:
        try:
            if self._attempt:
                self._attempt.tidy()
        finally:
            self.release()

    def release(self) -> None:
        self._lock.release()
