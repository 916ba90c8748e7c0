"""A writer's hold on its store's lock."""

import weakref

from tensorkeep.runtime.forks import Owner
from tensorkeep.storage.store import Readable, committable


class WriterLock:
    """Held from `take` until `release`, or until it is dropped. A forked child does not hold it.

    One thread at a time takes it, and any may release it. Taking that of a read-only store is an error.
    """

    def __init__(self, store: Readable) -> None:
        self._store = store
        self._taken: tuple[Owner, weakref.finalize[[], WriterLock]] | None = None

    @property
    def is_held(self) -> bool:
        return self._taken is not None and self._taken[0].is_here and self._taken[1].alive

    def take(self) -> None:
        if self.is_held:
            return
        unlock = committable(self._store).lock()
        try:
            self._taken = Owner(), weakref.finalize(self, unlock)
            # The exit waits for a save in flight, which needs the lock.
            self._taken[1].atexit = False
        except BaseException:
            self.release()
            unlock()
            raise

    def release(self) -> None:
        if self._taken and self._taken[0].is_here:
            self._taken[1]()
