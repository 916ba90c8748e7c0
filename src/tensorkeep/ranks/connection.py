"""One rank's way to the other members of a group."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
import xxhash

from tensorkeep.compat.distributed import innermost, reconnect
from tensorkeep.ranks.broadcast import Broadcast
from tensorkeep.ranks.client import Client, in_background
from tensorkeep.ranks.generation import Generation
from tensorkeep.ranks.liveness import ENDED, Watch
from tensorkeep.runtime import threads

Result = TypeVar("Result")

SILENT = "it does not answer"
# How long the store may be silent once a rank is known to be dead, whose machine may have had the store.
_PATIENCE_AFTER_DEATH = 5.0
# A death is not posted sooner than this. At the end of a job, this process has mostly ended too by then.
_DELAY = 0.5
# By all ranks together.
_LOOKS_A_SECOND = 5_000


class Connection:
    """Any thread may use it. Its threads do not keep it alive, and the other ranks take its end for this rank's.

    Groups with the same members keep apart by `name`. `is_current` says whether their process group still counts.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        members: tuple[int, ...],
        name: str = "",
        is_current: Callable[[], bool] = lambda: True,
    ) -> None:
        self.rank, self.members, self.is_current = rank, members, is_current
        client = self.client = Client(store)
        myself = weakref.ref(self)
        watch = self._watch = Watch(rank, len(members), _host(store), lambda rank: _tell(myself, rank))

        def introduce(prefix: str) -> None:
            client.store.set(f"{prefix}/at/{rank}", watch.listen())

        root = f"tensorkeep/{xxhash.xxh3_64_hexdigest(repr((members, name)).encode())}"
        self.generation = Generation(client, root, rank, len(members), introduce, is_current, store)
        self.broadcast = Broadcast(client, self.generation)
        self.is_watching, self._next_look = False, 0.0
        # Those that are open. Without any, no rank waits for this one's news.
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        # All members make their calls in the same order, so counts tell which belong together:
        # how many exchanges there have been, and how many series since the last.
        self.exchanges = self.series = 0
        self.subgroups: dict[tuple[tuple[int, ...], str], Connection] = {}
        weakref.finalize(self, self.generation.stop).atexit = False
        weakref.finalize(self, watch.close).atexit = False

    def wait_for_generation(self, seconds: float) -> str | None:
        generation = self.generation
        self.client.wait(lambda: generation.prefix or generation.error, seconds)
        if not generation.prefix and generation.error:
            raise generation.error
        return generation.prefix

    def keys(self, name: str, patience: float) -> Any:
        """A store for other uses than exchanges, with a connection of its own. `None` if the leader has not come."""
        prefix = self.wait_for_generation(patience)
        return prefix and dist.distributed_c10d.PrefixStore(f"{prefix}/{name}", reconnect(self.client.store))

    def call(self, work: Callable[[], Result], seconds: float, unreachable_after: float = 0) -> Result:
        """Do `work` on another thread, and give the store up if that takes too long."""
        future, deadline = self.client.start(work), time.monotonic() + seconds
        if not self.client.wait(
            lambda: future.done() or ENDED in self._watch.dead.values(), min(unreachable_after, seconds)
        ):
            self.client.wait(lambda: future.done() or self._watch.dead, max(deadline - time.monotonic(), 0))
        if not self.client.wait(future.done, min(deadline - time.monotonic(), _PATIENCE_AFTER_DEATH)):
            raise dist.DistNetworkError(SILENT)
        return future.result()

    def begin_watching(self) -> None:
        """Once all ranks have been heard from, and so have left their addresses. It blocks on the store."""
        keys = [f"{self.generation.prefix}/at/{rank}" for rank in self._watch.watched]
        self._watch.begin(self.client.store.multi_get(keys))
        self.is_watching = True

    @property
    def dead(self) -> dict[int, str]:
        """By rank, as far as this one has seen or read."""
        return self.broadcast.dead | self._watch.dead

    def look_for_deaths(self, seconds: float) -> None:
        """However often all ranks call it, the store gets few requests."""
        if self.generation.prefix and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + len(self.members) / _LOOKS_A_SECOND
            self.call(self.broadcast.catch_up, seconds)

    def tell_of(self, rank: int) -> None:
        """For the ranks that wait while this one does not. A rank that waits tells the others by failing."""
        is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        has_lost_store = self.members[0] == 0 and 0 in self._watch.dead and not is_agents
        if self.users and not has_lost_store:
            broadcast, watch = self.broadcast, self._watch
            in_background(lambda: broadcast.post_fate(rank, lambda: watch.dead.get(rank, "")))


def _tell(reference: "weakref.ref[Connection]", rank: int) -> None:
    def later() -> None:
        time.sleep(_DELAY)
        if (connection := reference()) and threading.main_thread().is_alive():
            connection.tell_of(rank)

    if connection := reference():
        connection.client.notify()
        threads.thread("watch", later, daemon=True).start()


def _host(store: Any) -> str:
    """Ranks listen on their way to this host, so a job that has only one machine stays on loopback."""
    store = innermost(store)
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
    return (not is_one_node and (getattr(store, "host", None) or os.environ.get("MASTER_ADDR"))) or "127.0.0.1"
