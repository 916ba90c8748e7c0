"""A root's writer with a mirror: the run is numbered over both roots, and each commit is handed to the uploader."""

import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tensorkeep.errors import StorageError
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.run import history
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.keep import Policy
from tensorkeep.run.mirror.uploader import MirrorUploader
from tensorkeep.run.writer import RootWriter, refuse_earlier_run
from tensorkeep.storage.store import Store


class MirroredWriter:
    def __init__(self, root: Store, rules: Sequence[Policy] | None, start_over: bool, uploader: MirrorUploader) -> None:
        self._writer = RootWriter(root, rules, start_over, in_use=uploader.in_use)
        self._root, self._start_over, self._uploader, self._mirror = root, start_over, uploader, uploader.root
        self._has_started = False
        # All of the root's checkpoints, of which the writer remembers only some.
        self._records: list[Record] = []

    def go_on_from(self, found: History) -> None:
        self._writer.go_on_from(found)
        self._writer.sequence, self._has_started = self._mirror.go_on_from(self._writer.sequence), True
        # Mirror what an earlier process has not, unless a writer holds the root: that one will.
        if all(record.folder for record in found.records) and self._mirror.owed(whole := self._whole(found.records)):
            with suppress(StorageError):
                if not self._writer.claim.is_held:
                    self._root.lock()()
                self._uploader.offer(whole)

    def _whole(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.key not in self._writer.rejected]

    def _start(self) -> None:
        """A run with no restore."""
        mirrored = self._mirror.peek()
        if mirrored and not self._start_over:
            refuse_earlier_run(self._mirror.location, mirrored)
        # A new run must come after whatever the mirror has, and no count of saves keeps up with this clock.
        unseen = time.time_ns() // 1000 if self._start_over and not mirrored else 0
        self._writer.sequence, self._has_started = self._mirror.go_on_from(unseen), True

    def begin(self, label: Label) -> tuple[str, Manifest]:
        if not self._has_started:
            self._start()
        mirrored = self._mirror.found
        name, draft = self._writer.begin(label, mirrored.next_step if label.step is None else 0)
        self._uploader.expect(name)
        # A step that is saved again keeps its tag, also where only the mirror has it.
        tag = draft.tag or next((record.manifest.tag for record in mirrored.records if record.folder == name), None)
        return name, msgspec.structs.replace(draft, tag=tag)

    def previous(self) -> Key | None:
        return self._writer.previous()

    def commit(self, finished: Manifest) -> None:
        self._writer.commit(finished)
        # Before `end` deletes anything, so that the uploader takes up nothing that is about to go.
        ledger = self._writer.ledger
        settled = History([record for record in self._records if record.folder in ledger.settled])
        self._records = history.together([ledger.found, settled]).records
        self._uploader.offer(self._whole(self._records), Record(history.folder_name(finished.step or 0), finished))

    def end(self) -> None:
        self._writer.end()

    def release(self) -> None:
        self._uploader.release()
        self._writer.release()
