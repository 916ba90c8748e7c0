"""The core as a framework needs it: each save names its own state and place, and only the memory lasts."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from tensorkeep.api import functions
from tensorkeep.api.checkpoint import Checkpoint
from tensorkeep.api.listing import StorageOptions
from tensorkeep.engine.read.restore import RestoreOptions
from tensorkeep.engine.write.job import Target
from tensorkeep.engine.write.save import Options, Pending, Saver
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.ranks.group import Group, Ranks
from tensorkeep.run.choose import Which
from tensorkeep.run.keep import Keep, policies
from tensorkeep.run.label import label
from tensorkeep.run.writer import FolderWriter, RootWriter
from tensorkeep.session import reading
from tensorkeep.session.reading import Restored
from tensorkeep.state.capture import Overlap
from tensorkeep.storage import Location, Place


class Saves:
    """Saves one after another. The lock is held only during each, and the staging memory stays warm.

    Every rank of `group` makes the same calls. The group is looked up at each call, so it may be formed later.
    A save's `then` runs on the leader after the commit, before the future is done. It must not raise.
    """

    def __init__(
        self,
        *,
        rng: bool = False,
        overlap: Overlap = "optimizer",
        group: Group = None,
        timeout: float | timedelta = 600,
        storage_options: StorageOptions = None,
    ) -> None:
        self._rng, self._overlap, self._storage_options = rng, overlap, storage_options
        self._group, self._timeout = group, timeout
        self._ranks: Ranks | None = None
        # By whether they block.
        self._savers: dict[bool, Saver[Checkpoint]] = {}
        self._last: Saver[Checkpoint] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a spawned process, has the settings alone."""
        return vars(self) | {"_ranks": None, "_savers": {}, "_last": None}

    def to_folder(
        self,
        state: dict[Any, Any],
        path: Location,
        *,
        step: int | None = None,
        blocking: bool = True,
        among_others: bool = False,
        then: Callable[[], None] | None = None,
    ) -> Pending[Checkpoint]:
        """One checkpoint at `path`, in place of one that is there. `among_others` allows other files in it."""
        place = Place(path, self._storage_options)
        visit = _Visit(FolderWriter(place.store, among_others=among_others), then)
        return self._save(state, place, visit, lambda: label(step, None, None), blocking)

    def to_root(
        self,
        state: dict[Any, Any],
        root: Location,
        *,
        step: int | None = None,
        tag: str | None = None,
        keep: Keep = None,
        blocking: bool = True,
        then: Callable[[], None] | None = None,
    ) -> Pending[Checkpoint]:
        """One more checkpoint in `root`, whoever wrote those before. No step: the next number."""
        place = Place(root, self._storage_options)
        visit = _Visit(RootWriter(place.store, policies(keep), start_over=True), then)
        return self._save(state, place, visit, lambda: label(step, tag, None), blocking)

    def restore(self, state: dict[Any, Any], path: Location, which: Which = None, **wishes: Any) -> Restored:
        """As `tk.restore`, with its options on what to take; but falsy if there is no checkpoint."""
        with Ranks(self._group, self._timeout).exchange("restore") as exchange:
            self.wait()
            place, wanted = Place(path, self._storage_options), RestoreOptions(**{"rng": self._rng, **wishes})
            return reading.restore(state, place, which, wanted, exchange)[0]

    @property
    def is_busy(self) -> bool:
        return self._last is not None and self._last.is_busy

    def wait(self) -> None:
        """Finish the save in flight, and raise its failure, once."""
        if self._last:
            self._last.wait()

    def close(self) -> None:
        """Like `wait`, then give back the memory. A later save takes it anew."""
        try:
            self.wait()
        finally:
            if not self.is_busy:
                self._release()
                self._ranks = self._last = None

    def _release(self) -> None:
        while self._savers:
            self._savers.popitem()[1].arena.release()

    def _save(
        self, state: dict[Any, Any], place: Place, target: Target, describe: Callable[[], Label], blocking: bool
    ) -> Pending[Checkpoint]:
        saver = self._saver(blocking)
        earlier, self._last = self._last, saver

        def after_the_last() -> Label:
            # Here a failure reaches the other ranks.
            if earlier:
                earlier.wait()
            return describe()

        future = saver.save(state, place, target, after_the_last)
        functions.note_background_save(future)
        if blocking:
            saver.wait()
        return future

    def _saver(self, blocking: bool) -> Saver[Checkpoint]:
        ranks = Ranks(self._group, self._timeout)
        if self._ranks is None or not ranks.is_like(self._ranks):
            self._release()
            self._ranks = ranks
        if blocking not in self._savers:
            options = Options(rng=self._rng).streaming() if blocking else Options(self._overlap, self._rng)
            self._savers[blocking] = Saver(ranks, options, Checkpoint)
        return self._savers[blocking]


class _Visit:
    """A writer for one save."""

    def __init__(self, writer: FolderWriter | RootWriter, then: Callable[[], None] | None) -> None:
        self._writer, self._then, self._has_committed = writer, then, False
        self.begin, self.previous = writer.begin, writer.previous

    def commit(self, finished: Manifest) -> None:
        self._writer.commit(finished)
        self._has_committed = True

    def end(self) -> None:
        try:
            self._writer.end()
            if self._then and self._has_committed:
                self._then()
        finally:
            self._writer.release()
