"""A writer's hold on its store's lock."""

import os
import weakref

from tensorkeep.storage.store import Store


class Claim:
    """It ends with `release`, or when it is dropped. A forked child does not have it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # By process.
        self._releases: dict[int, weakref.finalize[[], Claim]] = {}

    @property
    def is_held(self) -> bool:
        release = self._releases.get(os.getpid())
        return release is not None and release.alive

    def take(self) -> None:
        if self.is_held:
            return
        unlock = self._store.lock()
        try:
            release = self._releases[os.getpid()] = weakref.finalize(self, unlock)
            # The exit waits for a save in flight, which needs the lock.
            release.atexit = False
        except BaseException:
            self.release()
            unlock()
            raise

    def release(self) -> None:
        if release := self._releases.get(os.getpid()):
            release()
