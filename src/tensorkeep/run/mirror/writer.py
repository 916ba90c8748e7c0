"""A root's writer with a mirror: the run is numbered over both roots, and each commit is handed to the uploader."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from tensorkeep.errors import StorageError
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.run import history
from tensorkeep.run.history import History, Key, Record
from tensorkeep.run.keep import Policy
from tensorkeep.run.mirror.uploader import MirrorUploader
from tensorkeep.run.writer import RootWriter, refuse_earlier_run, saved_already
from tensorkeep.storage.store import Readable


class MirroredWriter:
    """A `RootWriter` that keeps a mirror's uploader informed. It is called as that one is, by the same threads."""

    def __init__(
        self, root: Readable, rules: Sequence[Policy] | None, start_over: bool, uploader: MirrorUploader
    ) -> None:
        self._writer = RootWriter(root, rules, start_over, in_use=uploader.in_use)
        self.known = self._writer.known
        self._start_over, self._uploader, self._mirror = start_over, uploader, uploader.root
        # The last sequence number of both roots when this run started or resumed; `None` before that.
        self._after: int | None = None
        # All of the root's checkpoints, of which the writer remembers only some.
        self._records: list[Record] = []
        # What the mirror has under the name of the save that is under way.
        self._mirrored: Manifest | None = None

    def resume(self, found: History) -> None:
        self._writer.resume(found)
        self._after = self._mirror.resume(max(self._writer.sequence, self._after or 0))
        # Mirror what an earlier process has not, unless a writer holds the root: that one will.
        whole = self._writer.whole(found.records)
        if all(record.folder for record in found.records) and self._mirror.owed(whole):
            with suppress(StorageError):
                self._writer.check_free()
                self._uploader.offer(whole)

    def _start(self) -> int:
        """A run with no restore."""
        mirrored = self._mirror.peek()
        if mirrored and not self._start_over:
            refuse_earlier_run(self._mirror.location, mirrored)
        # A new run must come after whatever the mirror has, and no count of saves keeps up with this clock.
        unseen = time.time_ns() // 1000 if self._start_over and not mirrored else 0
        return self._mirror.resume(unseen)

    def begin(self, label: Label) -> tuple[str, Manifest]:
        if self._after is None:
            self._after = self._start()
        mirrored = self._mirror.found
        lowest_step = mirrored.next_step if label.step is None else 0
        name, draft = self._writer.begin(label, lowest_step=lowest_step, after=self._after)
        self._uploader.expect(name)
        self._mirrored = next((record.manifest for record in mirrored.records if record.folder == name), None)
        if label.is_rescue:
            if self._mirrored and (name, self._mirrored.attempt) not in mirrored.rejected:
                raise saved_already(f"{self._mirror.location}/{name}")
            self._mirror.rescues.add(draft.attempt)
        return name, draft

    def prepare(self) -> None:
        self._writer.prepare()

    def previous(self) -> Key | None:
        return self._writer.previous()

    def commit(self, finished: Manifest) -> Manifest:
        finished = self._writer.commit(finished, self._mirrored)
        # Before `end` deletes anything, so that the uploader takes up nothing that is about to go.
        self._records = self._writer.checkpoints(self._records)
        saved = Record(history.folder_name(finished.step or 0), finished)
        self._uploader.offer(self._writer.whole(self._records), saved)
        return finished

    def end(self, make_room: Callable[[], None] = lambda: None) -> None:
        self._writer.end()

    def release(self) -> None:
        self._uploader.release()
        self._writer.release()
