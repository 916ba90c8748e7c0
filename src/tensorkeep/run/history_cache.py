"""What a writer knows of its root, at a cost that does not grow with the root."""

import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from tensorkeep.run import history, keep, pruning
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

    A large root on a file system is listed now and then, not at every refresh, and nothing is pruned on the word of
    the cache alone. Of old checkpoints that stay for good, it keeps just the names: to rank the others without them
    can only keep more.
    """

    def __init__(self, root: Committable, rules: Sequence[Policy] | None, found: History) -> None:
        self.found = replace(found, records=list(found.records))
        # The folders of the checkpoints that have been dropped from `found`.
        self.permanent: set[str] = set()
        self._root, self._rules = root, rules
        # The checkpoints that were there from the start or are this writer's, and so are not still being moved in.
        self._familiar = {record.key for record in found.records}
        # Folders in a bucket that hold neither a checkpoint nor a draft, in the order in which they are read again.
        self._idle: dict[str, None] = {}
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
        self._idle = dict.fromkeys([name for name in self._idle if name in listed][1:])
        found = history.read(self._root, listed.difference(self.permanent, self._idle), self._trusted())
        self.found = found
        if not self._root.has_lock:
            self._idle |= dict.fromkeys(sorted(set(found.uncommitted).difference(found.drafted)))
        self._until_listing = len(listed) + _NAMES_PER_READ * (len(found.uncommitted) + len(found.damaged))

    def _trusted(self) -> list[Record]:
        """Those that are not read again. A second writer that saves a step again adds no name to the listing."""
        records = self.found.records
        if self._root.is_exclusive():
            return records[:-1]
        # Those that stay for good grow in number, so all but two of them are taken on trust.
        lasting = {record.key for record in keep.lasting(records[-_FEW:], self._rules, ())}
        return records[:-_FEW] + [record for record in records[-_FEW:] if record.key in lasting][:-2]

    def next_step(self) -> int:
        step = max(self.found.next_step, self._after_permanent)
        # The user may have moved a checkpoint there since the last listing.
        if self._root.has_lock and os.path.lexists(self._root.child(history.folder_name(step)).location):
            self._list()
        return max(self.found.next_step, self._after_permanent)

    def forget(self, names: Iterable[str | None]) -> None:
        """These folders are about to change, and are read again at the next listing."""
        if not (gone := set(names)):
            return
        found = self.found
        self.permanent -= gone
        self._familiar -= {record.key for record in found.records if record.folder in gone}
        self._idle = {name: None for name in self._idle if name not in gone}
        found.records = [record for record in found.records if record.folder not in gone]
        found.drafted = [name for name in found.drafted if name not in gone]
        found.empty = [name for name in found.empty if name not in gone]

    def doubt(self, name: str) -> None:
        """Even a commit that fails may have happened, so then the folder is read again."""
        self.forget([name])
        self._until_listing = 0

    def record(self, new: Record) -> None:
        self.forget([new.folder])
        self.found.records = sorted([*self.found.records, new], key=history.order)
        self._familiar.add(new.key)

    def expired(self, ours: Record, rejected: Container[Key]) -> list[Record]:
        """What may be deleted now that `ours` is committed. It is forgotten."""
        verdict = pruning.judge(
            self._root,
            self.found.records,
            self._rules,
            rejected=rejected,
            whole=[ours.key],
            familiar=self._familiar,
            most=_FEW,
        )
        for key, lack in verdict.incomplete.items():
            if key not in verdict.changed:
                log.logger.warning("Pruning does not count on %s: %s.", key[0], lack)
        for name, _ in verdict.changed:
            self.doubt(name or "")
        expired = [record for record in verdict.expired if record.key != ours.key]
        self.forget(record.folder for record in expired)
        return expired

    def leftovers(self) -> list[str]:
        """The folders in which killed saves and deletions may have left something. Each is named once."""
        names = [*self.found.drafted, *(self.found.empty if self._root.has_lock else ())]
        self.forget(names)
        return names

    def compact(self, rejected: Container[Key]) -> None:
        records = self.found.records
        if len(records) >= self._compact_at:
            needed = {record.folder for record in (*keep.ranked(records, self._rules, rejected), *records[-_FEW:])}
            lasting = {r.folder for r in keep.lasting(records, self._rules, rejected) if r.folder} - needed
            self.forget(lasting)
            self.permanent |= lasting
            self._after_permanent = max(self._after_permanent, history.step_after(lasting))
            self._compact_at = len(self.found.records) + _FEW
