"""What is new in a root, for a reader that looks again and again."""

import itertools

from tensorkeep.run import history
from tensorkeep.run.history import History, Record
from tensorkeep.storage.store import Readable

# A look reads this many manifests again on each side of the newest, and as many of the others in turn.
_AGAIN = 8


class Watcher:
    """A look costs a listing and a few reads, however many checkpoints the root has. One thread uses it.

    A checkpoint is new if it is newer than all that the reader has had or has passed over. Those are remembered by
    their attempts and not by their order, which begins again when a root is deleted.
    """

    def __init__(self, root: Readable) -> None:
        self._root, self.found = root, History()
        self._passed: set[str] = set()
        self._turn = 0

    def look(self, *, at_all: bool = False) -> list[Record]:
        """The new checkpoints, newest first. Only a look `at_all` is sure to see every step that is saved again."""
        doubted = self.found.records if at_all else self._doubted()
        folders = {record.folder for record in doubted}
        found = history.browse(self._root, [record for record in self.found.records if record.folder not in folders])
        again = {record.key for record in found.records if record.folder in folders}
        if len(doubted) < len(self.found.records) and again.difference(record.key for record in doubted):
            # Where one step has been saved again, others may have been too.
            found = history.browse(self._root)
        self.found = found
        return list(itertools.takewhile(lambda r: r.manifest.attempt not in self._passed, reversed(found.records)))

    def _doubted(self) -> list[Record]:
        """Saving a step again adds no name to the listing. After a rollback, that happens near the newest step."""
        if not (records := self.found.records):
            return []
        by_step = sorted(records, key=lambda record: record.number or 0)
        at = next(at for at, record in enumerate(by_step) if record is records[-1])
        self._turn = self._turn + _AGAIN if self._turn + _AGAIN < len(records) else 0
        near, in_turn = by_step[max(at - _AGAIN, 0) : at + _AGAIN + 1], by_step[::-1][self._turn :][:_AGAIN]
        return list({record.key: record for record in near + in_turn}.values())

    def forget(self, gone: Record) -> None:
        self.found.records.remove(gone)

    def pass_over(self, taken: Record) -> None:
        """Neither this one nor any before it is new from now on."""
        records = self.found.records
        self._passed.update(record.manifest.attempt for record in records[: records.index(taken) + 1])
