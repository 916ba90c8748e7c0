"""The loop behind `tk.follow`: look at a root, wait, and hold the checkpoint that the reader has in hand."""

import time
from collections.abc import Iterator

from tensorkeep.errors import CorruptError, StorageError
from tensorkeep.run.history import Record
from tensorkeep.run.watcher import Watcher
from tensorkeep.runtime import interrupts, log
from tensorkeep.session.pinned import Pinned, PinnedReader
from tensorkeep.storage.store import Readable

# In seconds: the pause between two looks grows with the wait, from the first to the second. Looks that are slow
# take a tenth of the time, but are no further apart than the third.
_SHORTEST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE = 0.05, 5, 60


class Follower:
    """The thread that iterates uses it."""

    def __init__(self, root: Readable, timeout: float) -> None:
        self._root, self._timeout, self._watcher = root, timeout, Watcher(root)
        self._has_answered = self._is_down = False
        # Each piece of damage gets one warning.
        self._told: set[str] = set()

    def __iter__(self) -> Iterator[PinnedReader]:
        while reader := self._wait():
            # If the loop is left here, the checkpoint is held for as long as the program refers to it.
            yield reader
            reader.store.release()

    def _wait(self) -> PinnedReader | None:
        started = time.monotonic()
        while True:
            looked, cost = time.monotonic(), 0.0
            is_last = looked - started >= self._timeout
            try:
                reader = self._take(at_all=is_last)
            except StorageError as error:
                # A first failure is more likely a wrong address, and a last one must not pass for the run's end.
                if is_last or not self._has_answered:
                    raise
                if not self._is_down:
                    log.warn(f"{self._root.location} cannot be read, and tk.follow keeps trying: {error}")
                self._is_down = True
            else:
                self._has_answered, self._is_down, cost = True, False, time.monotonic() - looked
                if reader or is_last:
                    return reader
            waited = time.monotonic() - started
            pause = max(_SHORTEST_PAUSE, min(waited / 10, _USUAL_PAUSE), min(9 * cost, _LONGEST_PAUSE))
            time.sleep(max(min(pause, self._timeout - waited), 0))

    @interrupts.held()
    def _take(self, at_all: bool) -> PinnedReader | None:
        """The newest of the new checkpoints that has all its files. One that lacks some may yet get them."""
        new = self._look(at_all)
        while new:
            record = new.pop(0)
            pinned = Pinned(record.store(self._root), record.manifest)
            if not (lack := pinned.hold()):
                self._watcher.pass_over(record)
                return PinnedReader(pinned, record.manifest)
            if pinned.is_gone():
                # It has made way for a newer one.
                self._watcher.forget(record)
                interrupts.deliver()
                new = self._look(at_all)
            else:
                self._tell(lack)
        return None

    def _look(self, at_all: bool) -> list[Record]:
        try:
            new = self._watcher.look(at_all=at_all)
        except CorruptError as error:
            # The root is one checkpoint's folder.
            self._tell(str(error))
            return []
        for why in self._watcher.found.damaged.values():
            self._tell(why)
        return new

    def _tell(self, damage: str) -> None:
        if damage not in self._told:
            self._told.add(damage)
            log.warn(f"tk.follow passes over a checkpoint that is not whole: {damage.rstrip('.')}.")
