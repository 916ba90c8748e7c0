"""The leader's side of a save to a path of the user's choosing, which may be a checkpoint's folder in a root."""

import os

import msgspec

from tensorkeep.errors import StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.run import history
from tensorkeep.run.attempt import Attempt
from tensorkeep.run.history import Key
from tensorkeep.run.links import MovedLink, is_link
from tensorkeep.run.lock import WriterLock
from tensorkeep.runtime import log
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import committable


class FolderWriter:
    """Writes one checkpoint, and holds the folder's lock only for that.

    The caller's thread calls `begin`, and then the save's thread `commit` and `end`.
    """

    def __init__(self, place: Place, *, among_others: bool = False) -> None:
        self._place, self._store, self._among_others = place, place.store, among_others
        self._lock = WriterLock(place.store)
        self._attempt: Attempt | None = None
        self._link: MovedLink | None = None

    def begin(self, label: Label) -> tuple[None, Manifest]:
        if not self._among_others and not is_link(self._store):
            self._refuse_others()
        self._link = MovedLink(self._store)
        self._lock.take()
        self._attempt = Attempt(committable(self._store))
        self._attempt.announce()
        return None, self._attempt.outline(label)

    def _refuse_others(self) -> None:
        files, folders = self._store.list()
        others = folders + [name for name in files if not manifest.attempt_of(name)]
        if others and not manifest.is_checkpoint(files):
            what = "a root of checkpoints" if any(history.step_of(n) is not None for n in folders) else "not empty"
            raise StorageError(
                f"{self._store.location} is {what}: it holds {log.some(sorted(others), 3)}. Save to a new folder."
            )

    def previous(self) -> Key | None:
        replaced = self._attempt.before.checkpoint if self._attempt else None
        return (None, replaced.attempt) if replaced else None

    def prepare(self) -> None:
        """`begin` has put the draft."""

    def commit(self, finished: Manifest) -> Manifest:
        assert self._attempt is not None
        attempt = self._attempt

        def conclude() -> Manifest:
            replaced = attempt.before.checkpoint
            tagged = msgspec.structs.replace(finished, tag=finished.tag or (replaced.tag if replaced else None))
            return self._in_its_run(tagged, replaced)

        return attempt.commit(conclude)

    def _in_its_run(self, finished: Manifest, replaced: Manifest | None) -> Manifest:
        """In a run's root, one that is saved back keeps its place in the order."""
        root, name = os.path.split(self._store.location)
        if (step := history.step_of(name)) is None:
            return finished
        if not (sequence := (replaced and replaced.sequence) or self._next_sequence(root, name, step)):
            return finished
        return msgspec.structs.replace(
            finished,
            sequence=sequence,
            standalone=True,
            step=step if finished.step is None else finished.step,
            metrics=finished.metrics or (replaced.metrics if replaced else {}),
        )

    def _next_sequence(self, location: str, own: str, step: int) -> int:
        """0 where the folders beside this one are no run's, and where the run is past `step` and must not go back."""
        root = self._place.resolve(location)
        try:
            names = [name for name in root.list().folders if name != own and history.step_of(name) is not None]
        except StorageError as error:
            log.logger.warning("%s is not numbered as part of a run: %s", self._store.location, error)
            return 0
        names.sort(key=lambda name: history.step_of(name) or 0)
        # A few tell whether this is a run, however many there are.
        sample = history.read(root, names[:1] + names[-2:])
        if sample.records and not sample.sequence:
            return 0
        found = history.read(root, names, sample.records)
        return found.sequence + 1 if found.sequence and (found.records[-1].manifest.step or 0) <= step else 0

    def end(self) -> None:
        has_committed = self._attempt is not None and self._attempt.is_committed
        try:
            if self._attempt:
                self._attempt.end()
        finally:
            if not has_committed:
                self._give_up()
            if self._link:
                self._link.end(has_committed)

    def _give_up(self) -> None:
        self.release()
        if self._attempt:
            self._attempt.store.remove()

    def release(self) -> None:
        self._lock.release()
