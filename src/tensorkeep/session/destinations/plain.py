"""Destinations in one store."""

from collections.abc import Callable, Sequence

import msgspec

from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.run import history
from tensorkeep.run.folder_writer import FolderWriter
from tensorkeep.run.history import History, Record
from tensorkeep.run.keep import Policy
from tensorkeep.run.writer import RootWriter
from tensorkeep.session.destinations.base import Destination
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable

# Runs on the leader after the commit, under the lock, before the save is acknowledged. It must not raise.
AfterCommit = Callable[[], None] | None


class Root(Destination):
    """A run's root. It is locked from the first save until `close`."""

    writer: RootWriter

    def __init__(self, place: Place, store: Readable, keep: Sequence[Policy] | None, start_over: bool) -> None:
        self.place, self.writer = place, RootWriter(store, keep, start_over)

    def resume(self, found: History, exchange: Exchange) -> None:
        self.writer.resume(found)

    def known(self) -> Sequence[Record]:
        return self.writer.known()

    def take_lead(self) -> None:
        self.writer.resume(history.survey(self.place.store))

    def close(self) -> None:
        self.writer.release()


class RootForOneSave(Destination):
    """One more checkpoint in a root, whoever wrote those before."""

    def __init__(self, place: Place, keep: Sequence[Policy] | None = None, then: AfterCommit = None) -> None:
        self.place, self.writer = place, _OneSave(RootWriter(place.store, keep, start_over=True), then)


class Folder(Destination):
    """One checkpoint at a path of the user's choosing, in place of one that is there. A restore also takes a root.

    `among_others` allows other files in it. `origin` is the tool that the values were imported from.
    """

    def __init__(
        self, place: Place, *, among_others: bool = False, origin: str | None = None, then: AfterCommit = None
    ) -> None:
        self.place, self.writer = place, _OneSave(FolderWriter(place, among_others=among_others), then, origin)


class _OneSave:
    """A writer that holds the lock for one save. The call begins that save, and its thread ends it."""

    def __init__(self, writer: FolderWriter | RootWriter, then: AfterCommit, origin: str | None = None) -> None:
        self._writer, self._then, self._origin, self._has_committed = writer, then, origin, False
        self.previous, self.prepare = writer.previous, writer.prepare

    def begin(self, label: Label) -> tuple[str | None, Manifest]:
        folder, draft = self._writer.begin(label)
        return folder, msgspec.structs.replace(draft, origin=self._origin)

    def commit(self, finished: Manifest) -> Manifest:
        committed = self._writer.commit(finished)
        self._has_committed = True
        return committed

    def end(self, make_room: Callable[[], None] = lambda: None) -> None:
        try:
            self._writer.end()
            if self._then and self._has_committed:
                self._then()
        finally:
            self._writer.release()
