"""A notebook's cell makes its `Checkpointer` again while the old one lives. The new one takes the root over."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime.forks import PerProcess
from tensorkeep.session.tracker import Tracker
from tensorkeep.storage.place import is_same
from tensorkeep.storage.store import Readable

# Oldest first.
_tenants: PerProcess[list["Tenant"]] = PerProcess(list)


class Tenant:
    """One open `Checkpointer` of this process. It outlives one that is dropped with a save in flight.

    A root is only taken over on the thread that has saved to it, so no two threads touch one tenant.
    """

    def __init__(self, root: Readable, ranks: Ranks, tracker: Tracker, close: Callable[[], None]) -> None:
        self.root, self.ranks, self.tracker, self.close = root, weakref.ref(ranks), tracker, weakref.WeakMethod(close)
        self.saving_thread: threading.Thread | None = None
        # One in a `with` block is still in use, so another that saves there is a second writer.
        self.is_in_block = False
        tenants = _tenants.get()
        for gone in [other for other in tenants if other.close() is None and not other.tracker.is_busy]:
            gone.leave()
        tenants.append(self)

    def wait_for_predecessors(self) -> list["Tenant"]:
        """The older ones that have saved to this root, once their saves are done."""
        tenants, mine = list(_tenants.get()), self.ranks()
        older = [
            other
            for other in tenants[: tenants.index(self) if self in tenants else 0]
            if other.saving_thread is threading.current_thread() and not other.is_in_block
            if is_same(other.root, self.root) and (not (ranks := other.ranks()) or (mine and mine.is_like(ranks)))
        ]
        for other in older:
            other.tracker.wait()
        return older

    def take_over(self) -> None:
        """Before each save."""
        for other in self.wait_for_predecessors():
            if close := other.close():
                close()
            other.leave()
        self.saving_thread = threading.current_thread()

    def leave(self) -> None:
        with suppress(ValueError):
            _tenants.get().remove(self)
