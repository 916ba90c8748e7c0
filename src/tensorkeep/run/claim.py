"""A writer's hold on its store's lock."""

import os
import weakref
from collections.abc import Callable

from tensorkeep.storage.store import Store


class Claim:
    """It ends with `release`, or when it is dropped. A forked child does not have it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: tuple[int, Callable[[], object]] | None = None

    @property
    def is_held(self) -> bool:
        return self._held is not None and self._held[0] == os.getpid()

    def take(self) -> None:
        if not self.is_held:
            release = weakref.finalize(self, self._store.lock())
            self._held = os.getpid(), release
            # The exit waits for a save in flight, which needs the lock.
            release.atexit = False

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            held[1]()
