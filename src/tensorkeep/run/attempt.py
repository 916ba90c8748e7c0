"""One try at putting a checkpoint into a folder: its draft, the checks around its commit, and the tidying."""

from collections.abc import Callable, Container

import msgspec

from tensorkeep.errors import CheckpointError, CorruptError, StorageError, UnsupportedError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import METADATA_LIMIT, Label, Manifest, Process
from tensorkeep.run import drafts, folder, processes, stored
from tensorkeep.run.drafts import Contents, Draft
from tensorkeep.runtime.caching import cached_property
from tensorkeep.storage.store import Committable


def second_writer(what: str, writer: Process | None) -> StorageError:
    return StorageError(
        f"Another writer {what}. It is {processes.describe(writer)}. There can be only one: stop the other, then call "
        "restore() to go on from its checkpoint, or save somewhere else."
    )


class Attempt:
    """A save into a folder, or with `copy_of` a copy of that attempt. The folder may hold a checkpoint already.

    The calls are `announce`, `commit` and `end`, from the threads of its writer, one at a time. `sequence` and
    `follows` go into its draft. The files of an attempt in `spare` stay even once it is replaced.
    """

    def __init__(
        self,
        store: Committable,
        *,
        copy_of: str | None = None,
        sequence: int = 0,
        follows: str | None = None,
        spare: Container[str] = (),
    ) -> None:
        self.store, self.name, self._spare = store, copy_of or manifest.new_attempt(), spare
        self._draft = drafts.begin("save", [self.name], None if copy_of else self.name, sequence, follows)
        self._is_copy, self._is_announced = copy_of is not None, False
        self.is_committed = False
        # Whether the manifest has been sent, and whether other drafts have been seen.
        self._has_tried = self._has_company = False
        # Explains the files of the checkpoint that is replaced, should this process die after the commit.
        self._replacing: Draft | None = None

    def outline(self, label: Label) -> Manifest:
        """The manifest, as far as it is known before anything is written."""
        return Manifest(
            attempt=self.name,
            sequence=self._draft.sequence,
            created=0,
            step=label.step,
            tag=label.tag,
            metrics=label.metrics,
            writer=self._draft.writer,
        )

    @cached_property
    def before(self) -> Contents:
        """The folder as it was before this attempt touched it."""
        found = Contents(self.store)
        if found.is_damaged and not any(map(manifest.attempt_of, found.files)):
            raise StorageError(
                f"{self.store.location} has a {manifest.NAME} that tensorkeep did not write. Pass another folder."
            )
        return found

    def announce(self) -> None:
        """Before any data: if the process is killed, its draft tells whose the files are."""
        if self._is_announced:
            return
        self._is_announced = True
        self._has_company = bool(self.before.drafts)
        turn = max((draft.turn + 1 for draft in self.before.drafts), default=0)
        self._draft = msgspec.structs.replace(self._draft, turn=turn)
        if self.before.dead and not self._is_copy:
            # They may fill the disk.
            with folder.tidying(self.store):
                folder.sweep(self.store, self._spare, keep_folder=True)
        self.store.announce(self._draft.file, self._draft.encode())
        if self.before.dead and self._is_copy:
            # Only now, since what an earlier try at this copy has left is to stay.
            with folder.tidying(self.store):
                folder.sweep(self.store, keep_folder=True)

    def commit(self, conclude: Callable[[], Manifest]) -> Manifest:
        """Commit what `conclude` returns. It is called once the folder's other writers are known, and may raise."""
        self.announce()
        found = self._look()
        if (late := found.checkpoint) and not late.standalone and 0 < late.sequence < self._draft.sequence:
            # Its writer has been overtaken by this one's last save, and is the one to stop.
            self.before = found
        elif late and self.before.checkpoint and late.attempt == self.before.checkpoint.attempt:
            # It may have been tagged since.
            self.before = found
        finished = conclude()
        data = _encode(finished, self.store.location)
        pruners = found.live("prune", "unknown")
        # A bucket's conditional put decides between two saves.
        if self.store.has_lock and self._draft.file in found.files and (rivals := found.live("save", "unknown")):
            self._overrule(rivals)
            found = self._look()
        self._check_unchanged(found)
        if self._draft.file not in found.files:
            raise self._overruled(found)
        self._check_whole(found, finished)
        if data != found.stored or pruners:
            self._replace(found, data, is_at_risk=bool(pruners))
        self.is_committed = True
        self._check_whole(self._look(), finished)
        return finished

    def _look(self) -> Contents:
        found = Contents(self.store, [self._draft.name, *([self._replacing.name] if self._replacing else [])])
        self._has_company |= bool(found.drafts)
        return found

    def _overrule(self, rivals: list[Draft]) -> None:
        """Of two saves into one folder the later goes on, since the earlier may be a dead job's.

        A commit on a disk renames the draft, so one whose draft has been taken away cannot happen.
        """
        for rival in rivals:
            if _rank(rival) > _rank(self._draft):
                raise second_writer(f"is saving to {self.store.location}", rival.writer)
        # A draft that is being filled with its manifest has lost its rank, and its writer may have overruled this one.
        if self._draft.file in self.store.list().files:
            for rival in rivals:
                leftover = msgspec.structs.replace(rival, name=manifest.new_attempt(), purpose="leftover")
                self.store.announce(leftover.file, leftover.encode())
                self.store.delete([rival.file])

    def _overruled(self, found: Contents) -> StorageError:
        for rival in found.live("save"):
            return second_writer(f"is saving to {self.store.location}", rival.writer)
        return StorageError(f"Files of {self.store.location} were deleted while it was written. Stop what does that.")

    def _check_unchanged(self, found: Contents) -> None:
        """A checkpoint that has been pruned meanwhile is not in the way."""
        known = self.name, self.before.checkpoint and self.before.checkpoint.attempt
        if found.checkpoint and found.checkpoint.attempt not in known:
            raise second_writer(f"has committed {self.store.location}", found.checkpoint.writer)

    def _check_whole(self, found: Contents, finished: Manifest) -> None:
        for draft in found.live("prune", "sweep"):
            if self.name in draft.attempts:
                raise StorageError(f"{self.store.location} is being deleted by {processes.describe(draft.writer)}.")
        if lack := stored.lack(self.store, finished, found.files):
            self._check_unchanged(found)
            raise StorageError(f"Files were deleted or cut while they were written: {lack}. Stop what does that.")

    def _replace(self, found: Contents, data: bytes, is_at_risk: bool) -> None:
        store, replaces = self.store, found.stored
        unclaimed = found.attempts.difference(*(draft.attempts for draft in found.drafts))
        if old := (unclaimed if found.is_damaged else found.committed) - {self.name}:
            self._replacing = drafts.begin("sweep", old)
            store.put(self._replacing.file, self._replacing.encode())
        self._has_tried = True
        if is_at_risk and manifest.spare_name(self.name) not in found.files:
            # No store can delete a file only if it is unchanged, so a slow pruner may yet take the new manifest.
            store.put(manifest.spare_name(self.name), data)
        while True:
            try:
                return store.commit(manifest.NAME, data, attempt=self._draft.name, replaces=replaces)
            except StorageError as error:
                try:
                    now = (found := self._look()).stored
                except CheckpointError:
                    raise error from None
                self._check_unchanged(found)
                if self._draft.file not in found.files and now != data:
                    raise self._overruled(found) from None
                if now in (replaces, data) or (now is not None and found.is_damaged):
                    raise
                # The checkpoint that this one was to replace has been pruned, or has got a tag that came too late.
                replaces = now

    def end(self, *, discard: bool = True) -> None:
        """Delete what has been replaced, or else with `discard` this attempt's files. It may be called again."""
        own = [self._draft, *([self._replacing] if self._replacing else [])]
        try:
            with folder.tidying(self.store):
                self._tidy(own, discard)
        finally:
            for draft in own:
                drafts.end(draft)
        if self._has_company:
            with folder.tidying(self.store):
                folder.sweep(self.store, self._spare)

    def _tidy(self, own: list[Draft], discard: bool) -> None:
        if self.is_committed and self._has_tried and not self._replacing:
            return
        if not self.is_committed and not discard:
            return
        found = self._look()
        if self.is_committed:
            stale = folder.deletable(found, self._replacing.attempts if self._replacing else ())
        elif self._has_tried and found.stored is not None and found.stored == self.before.stored:
            # A request that seemed to fail may still replace that checkpoint. A later sweep decides.
            return
        elif self._is_copy:
            self._has_company = True
            return
        else:
            stale = folder.deletable(found, [self.name]) if self._has_tried else {self.name}
        folder.erase(found, [draft for draft in own if draft.file in found.files], stale, self._spare)


def _rank(draft: Draft) -> tuple[int, int, float, str]:
    return draft.turn, draft.sequence, draft.created, draft.name


def _encode(finished: Manifest, where: str) -> bytes:
    data = manifest.encode(finished)
    try:
        if len(data) > METADATA_LIMIT:
            raise CorruptError(f"it has {len(data)} bytes, over the limit of {METADATA_LIMIT}")
        manifest.decode(data, "it")
    except CorruptError as error:
        raise UnsupportedError(
            f"{where} is not committed, since its manifest could not be read back: {error}"
        ) from None
    return data
