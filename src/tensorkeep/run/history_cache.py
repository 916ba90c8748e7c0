"""What a writer knows of its root, at a cost that does not grow with the root."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace

from tensorkeep.format.manifest import Manifest
from tensorkeep.run import folder, history, keep
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.keep import Policy
from tensorkeep.runtime import log
from tensorkeep.storage.store import Committable

# Each refresh pays for listing this many names. A folder that must be read each time costs as much as several.
_NAMES_PER_REFRESH, _NAMES_PER_READ = 128, 16
# How many checkpoints are cheap to remember, and to read again.
_FEW = 32


class HistoryCache:
    """A root's history as its writer knows it. It is used by the threads that use the writer, one at a time.

    Under a lock only the user changes a root, so a large one is listed now and then, not at every refresh.
    Nothing is pruned on the word of the cache alone. Of old checkpoints that stay for good, it keeps just the names:
    to rank the others without them can only keep more.
    """

    def __init__(self, root: Committable, rules: Sequence[Policy] | None, found: History) -> None:
        self.found = replace(found, records=list(found.records), uncommitted=list(found.uncommitted))
        # The folders of the checkpoints that have been dropped from `found`.
        self.permanent: set[str] = set()
        self._root, self._rules = root, rules
        self._after_permanent = 0
        self._compact_at = 2 * _FEW
        # What is left to pay before the next listing.
        self._until_listing = len(found.records)

    def refresh(self) -> History:
        self._until_listing -= _NAMES_PER_REFRESH
        if self._until_listing <= 0 or not self._root.has_lock:
            self._list()
        return self.found

    def _list(self) -> None:
        listed = set(self._root.list().folders)
        if not self.permanent <= listed:
            self.permanent &= listed
            self._after_permanent = history.step_after(self.permanent)
        found = self.found = history.read(self._root, listed - self.permanent, self.found.records)
        self._until_listing = len(listed) + _NAMES_PER_READ * (len(found.uncommitted) + len(found.damaged))

    def next_step(self) -> int:
        step = max(self.found.next_step, self._after_permanent)
        # The user may have moved a checkpoint there since the last listing.
        if self._root.has_lock and any(self._root.child(history.folder_name(step)).list()):
            self._list()
        return max(self.found.next_step, self._after_permanent)

    def has(self, name: str) -> bool:
        found, committed = self.found, (record.folder for record in self.found.records)
        return name in self.permanent or name in (*found.damaged, *found.uncommitted, *committed)

    def forget(self, names: Iterable[str | None]) -> None:
        """These folders are about to change, and are read again at the next listing."""
        if not (gone := set(names)):
            return
        self.permanent -= gone
        self.found.records = [record for record in self.found.records if record.folder not in gone]
        self.found.uncommitted = [name for name in self.found.uncommitted if name not in gone]
        self.found.orphans = {name: why for name, why in self.found.orphans.items() if name not in gone}

    def record(self, new: Record, commit: Callable[[Manifest], None]) -> None:
        """Even a commit that fails may have happened, so then the folder is read again."""
        assert new.folder is not None
        until_listing, self._until_listing = self._until_listing, 0
        self.forget([new.folder])
        self.found.uncommitted.append(new.folder)
        commit(new.manifest)
        self.found.records.append(new)
        self.found.uncommitted.pop()
        self._until_listing = until_listing

    def expired(self, rejected: Container[Key]) -> list[Record]:
        """What may be deleted, once it and the checkpoints that outrank it are seen to be what they were."""
        while expired := keep.expired(self.found.records, self._rules, rejected):
            ranked = keep.ranked(self.found.records, self._rules, rejected)
            checked = {record.key for record in (*expired, *ranked[-_FEW:])}
            now = history.read(self._root, (name for name, _ in checked if name))
            changed = {name for name, _ in checked - {record.key for record in now.records}}
            if len(ranked) > _FEW:
                # For those that are too many to read, a folder's name has to do.
                changed |= {record.folder for record in ranked}.difference(self._root.list().folders)
            if not changed:
                break
            self.forget(changed)
            self._until_listing = 0
        return expired

    def sweep(self, spare: Container[str]) -> None:
        """Delete what killed saves and deletions have left."""
        names, orphans = keep.leftovers(self.found, self._rules), self.found.orphans
        self.forget(names)
        for name in names:
            if name in orphans:
                log.logger.warning("%s. Its files are deleted now.", orphans[name])
            with folder.tidying(self._root):
                folder.sweep(self._root.child(name), spare=spare)

    def delete(self, records: Iterable[Record], spare: Container[str]) -> None:
        """A folder that cannot be deleted is remembered, since its step may be saved again before the next listing."""
        for record in records:
            assert record.folder is not None
            self.found.uncommitted.append(record.folder)
            with folder.tidying(self._root):
                folder.delete(record.store(self._root), spare)
                self.found.uncommitted.pop()

    def compact(self, rejected: Container[Key]) -> None:
        records = self.found.records
        if len(records) >= self._compact_at:
            needed = {record.folder for record in (*keep.ranked(records, self._rules, rejected), *records[-_FEW:])}
            lasting = {r.folder for r in keep.lasting(records, self._rules, rejected) if r.folder} - needed
            self.forget(lasting)
            self.permanent |= lasting
            self._after_permanent = max(self._after_permanent, history.step_after(lasting))
            self._compact_at = len(self.found.records) + _FEW
