"""A mirror as a root: what it has, what it is owed, and its one writer's copying and pruning."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from tensorkeep.run import folder, history, keep, processes, pruning, tagging
from tensorkeep.run.copying import Copier
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.keep import Last, Policy
from tensorkeep.run.lock import WriterLock
from tensorkeep.run.stored import Advance
from tensorkeep.runtime import log, threads
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Committable, Readable, committable

# How long a run's first save waits to hear what the mirror has, in seconds.
_PEEK_SECONDS = 5.0


def _keys(records: Iterable[Record]) -> set[Key]:
    return {record.key for record in records}


def _with_roots_tag(root: Readable, mirror: Committable, record: Record) -> Record | None:
    """If the root's checkpoint has been tagged since it was copied, tag the mirror's too, and return that."""
    try:
        original = history.read_manifest(record.store(root))
    except (NotFoundError, CorruptError):
        return None
    if original.attempt != record.manifest.attempt or original.tag is None:
        return None
    try:
        return Record(record.folder, tagging.tag(record.store(mirror), original.attempt, original.tag))
    except CheckpointError as error:
        log.logger.warning("The mirror keeps %s, but could not give it the root's tag: %s", record.folder, error)
        return record


class MirrorRoot:
    """What is known of a mirror, and the changes to it. To a restore it is a `choose.Mirror`.

    The uploader's thread calls `deliver`. The caller's thread surveys and resumes, and both ask what is `owed`.
    """

    def __init__(self, place: Place, rules: Sequence[Policy] | None, reuse: bool) -> None:
        self.location = place.store.location
        self._lock, self._copier = WriterLock(place.store), Copier(reuse=reuse)
        # As last seen; empty before that.
        self.found = History()
        self._place, self._store, self._rules = place, place.store, rules
        self._surveyed: History | None = None
        # Whether `found` can be gone by. After a failure, anything may have happened.
        self._is_current = False
        self._rejected: set[Key] = set()
        # Where this run went on from. A later commit that is neither in the root nor known is another writer's.
        self._base = 0
        self._local: set[Key] = set()
        self._known: set[Key] = set()
        # Those that were there from the start or are this writer's copies.
        self._familiar: set[Key] = set()
        # The attempts whose arrival prunes nothing.
        self.rescues: set[str] = set()

    def survey(self) -> History:
        self._surveyed = None
        found = self._surveyed = self._list()
        return found

    def address(self, record: Record) -> str:
        return self._place.spelling

    def open(self, address: str, record: Record) -> Readable:
        return record.store(self._place.of_leader(address))

    def _list(self) -> History:
        with suppress(CorruptError):
            found = history.survey(self._store)
            if all(record.folder for record in found.records):
                return found
        raise StorageError(f"{self.location} has a manifest.json, so it is no root. Pass another folder as the mirror.")

    def peek(self) -> History | None:
        """What the mirror has, unless it is down or slow to say: training is waiting."""
        answer: list[History] = []

        def ask() -> None:
            with suppress(CheckpointError):
                answer.append(self._list())

        thread = threads.thread("mirror-look", ask, daemon=True)
        thread.start()
        thread.join(_PEEK_SECONDS)
        self._surveyed = answer[0] if answer else None
        return self._surveyed

    def resume(self, sequence: int) -> int:
        """Take what `survey` or `peek` saw as this run's past. Returns the last sequence number of both roots."""
        found, self._surveyed = self._surveyed, None
        if found is not None:
            self.found, self._is_current = found, True
            self._rejected |= found.rejected
            self._familiar |= _keys(found.records)
        self._base = max([sequence, *(record.manifest.sequence for record in self.found.records)])
        return self._base

    def owed(self, local: Sequence[Record]) -> list[Record]:
        """Which of the root's checkpoints the mirror lacks and may not skip, oldest first.

        Those are the ones that would stay if `keep` had no `Last`: a count is made up by later saves.
        """
        self._local = _keys(local)
        both = history.current(history.together([History(list(local)), self.found]).records)
        rules = [rule for rule in self._rules or () if not isinstance(rule, Last)]
        wanted = _keys(both) - _keys(keep.expired(both, rules, self._rejected))
        tags = {record.key: record.manifest.tag for record in self.found.records}
        # One that has been tagged since it was copied is owed again, which sends only its manifest.
        held = {r.key for r in local if r.key in tags and (r.manifest.tag is None or tags[r.key] is not None)}
        return [record for record in local if record.key in wanted and record.key not in held]

    def deliver(self, root: Readable, record: Record, later: Iterable[Record], advance: Advance) -> int:
        """Copy one checkpoint, prune, and return the bytes sent. What has arrived of those to copy `later` stays."""
        assert record.folder is not None
        self._lock.take()
        store, sent = committable(self._store), self._copier.sent
        spared = {record.folder, *(other.folder for other in later)}
        found = self._refresh(again=record.folder)
        self._is_current = False
        self._known.add(record.key)
        if store.has_lock:
            # Copies that were given up must not fill the disk that this one needs.
            self._tidy(store, [], {*found.drafted, *found.empty} - spared)
        if found.records:
            self._copier.learn(found.records[-1].store(self._store), found.records[-1].manifest)
        self._copier.copy(record.store(root), record.manifest, record.store(store), advance, replace=True)
        self._is_current = True
        found = self._refresh(again=record.folder)
        self._familiar.add(record.key)
        verdict = pruning.judge(
            store,
            found.records,
            None if record.manifest.attempt in self.rescues else self._rules,
            rejected=self._rejected,
            whole=[record.key],
            familiar=self._familiar,
            most=32,
        )
        tagged = {old.key: new for old in verdict.expired if (new := _with_roots_tag(root, store, old))}
        expired = [old for old in verdict.expired if old.key not in tagged]
        gone = _keys(expired) | verdict.changed
        self._familiar -= gone
        self.found = History([tagged.get(r.key, r) for r in found.records if r.key not in gone], found.damaged)
        self._tidy(store, expired, set(found.drafted) - spared)
        return self._copier.sent - sent

    def release(self) -> None:
        self._lock.release()

    def _refresh(self, again: str) -> History:
        """The mirror as it is now. Of the manifests that are known, only the one in `again` is read."""
        known = [record for record in self.found.records if record.folder != again]
        found = history.scan(self._store, known) if self._is_current else self._list()
        ours = self._known | self._local
        for record in found.records:
            if record.manifest.sequence > self._base and record.key not in ours:
                raise StorageError(
                    f"{self.location} has {record.folder} from another writer or an earlier run, saved by "
                    f"{processes.describe(record.manifest.writer)}. Stop any other "
                    "writer, then call restore() to go on from the newest of both roots, or pass another mirror."
                )
        self.found, self._is_current, self._known = found, True, _keys(found.records)
        return found

    def _tidy(self, store: Committable, expired: Sequence[Record], leftovers: Iterable[str]) -> None:
        try:
            pruning.delete(store, expired)
            for name in leftovers:
                folder.sweep(store.child(name))
        except CheckpointError as error:
            self._is_current = False
            log.logger.warning("Could not tidy the mirror, so it takes more space than it should: %s", error)
