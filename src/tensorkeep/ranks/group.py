"""Who takes part. One process is a group of one."""

import itertools
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist
import xxhash

from tensorkeep.compat.distributed import default_store
from tensorkeep.errors import RankError
from tensorkeep.ranks import rendezvous
from tensorkeep.ranks.exchange import Exchange, in_time, lost
from tensorkeep.runtime import forks

Group = Any | Literal["self"] | None


class _Connection:
    """The way to the other members, used by the calling thread.

    All members make their calls in the same order, so a count tells which belong together.
    """

    def __init__(self, store: Any, members: tuple[int, ...]) -> None:
        name = f"{rendezvous.prefix()}/{xxhash.xxh3_64_hexdigest(repr(members).encode())}"
        # A connection of our own, so that no wait of the training code's can hold up ours.
        self._store = store.clone()
        # A store may also serve one process group after another.
        self._name = f"{name}/{self._store.add(f'{name}/groups/{dist.get_rank()}', 1)}"
        # How many exchanges there have been, and how many series since the last.
        self.exchanges = self.series = 0

    def keys(self, name: object) -> Any:
        return dist.distributed_c10d.PrefixStore(f"{self._name}/{name}", self._store)


# By default process group, and then by members.
_connections: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], _Connection]] = weakref.WeakKeyDictionary()
_inherited: list[object] = []


class Ranks:
    """The ranks that take part in a session's calls. The thread that makes those calls uses it.

    With no `group`, these are the ranks of whichever default process group there is, or was last.
    """

    def __init__(self, group: Group = None, timeout: float | timedelta = 600) -> None:
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"timeout is a positive number of seconds or a timedelta, not {timeout!r}")
        if isinstance(group, str) and group != "self":
            raise ValueError(f'group is a process group, "self" or None for all ranks, not {group!r}')
        self._follows = group is None
        self._purpose = ""
        self._stores: list[object] = []
        self._join(group)

    def _join(self, group: Group) -> None:
        world = rendezvous.world()
        me = dist.get_rank() if world else 0
        self.members: tuple[int, ...] = (me,)
        # A forked child is no rank, though it has its parent's process group.
        if world and group != "self" and world not in _inherited:
            if group is not None and dist.get_rank(group) < 0:
                raise RankError(f"rank {me} is not in the group that it passed. Only its members take part.")
            self.members = tuple(dist.get_process_group_ranks(group or world))
        self.rank = self.members.index(me)
        self.joined = weakref.ref(world) if world else lambda: None
        self._connection: _Connection | None = None
        self._series: Iterator[str] | None = None
        self._declined: Exchange | None = None
        if len(self.members) > 1:
            # The store itself is held: on rank 0 it is the server, and a save may outlast the group.
            self._stores.append(store := default_store())
            connections = _connections.setdefault(world, {})
            try:
                if self.members not in connections:
                    connections[self.members] = in_time(lambda: _Connection(store, self.members), self.timeout)
            except dist.DistError as error:
                raise lost("the first call", error) from None
            self._connection = connections[self.members]

    @property
    def size(self) -> int:
        self._follow()
        return len(self.members)

    def is_like(self, other: "Ranks") -> bool:
        """Whether both are the same ranks of the same process group, or of none."""
        return self.members == other.members and self.joined() is other.joined()

    def _follow(self) -> None:
        if self._follows and (world := rendezvous.world()) and world is not self.joined():
            self._join(None)

    def exchange(self, purpose: str) -> Exchange:
        self._follow()
        self.end_series()
        while self._connection:
            self._connection.exchanges, self._connection.series = self._connection.exchanges + 1, 0
            exchange = self._make_exchange(purpose, self._connection.keys(self._connection.exchanges))
            if not exchange.was_missed():
                return exchange
        return self._make_exchange(purpose, None)

    def _make_exchange(self, purpose: str, keys: Any) -> Exchange:
        return Exchange(purpose, self.rank, self.members, keys, self.timeout)

    @property
    def is_in_series(self) -> bool:
        return self._series is not None

    def exchange_in_series(self, purpose: str) -> Exchange:
        """One of the exchanges between two of `exchange`. They are counted apart, since a rank may stop early."""
        assert self._connection is not None
        if self._series is None:
            self._connection.series += 1
            name = f"{self._connection.exchanges}.{self._connection.series}"
            self._series = (f"{name}.{position}" for position in itertools.count())
        self._purpose = purpose
        return self._make_exchange(purpose, self._connection.keys(next(self._series)))

    def end_series(self) -> None:
        """Release any rank that has gone further in the series, or will."""
        if self._series is None or self.joined() in _inherited:
            return
        if self._declined and self.rank == 0:
            self._declined.forget()
        self._declined, self._series = self.exchange_in_series(self._purpose), None
        self._declined.decline()

    def close(self) -> None:
        """Let go of the store, whose server would show the next group on its port the keys of this one."""
        self._stores.clear()


@forks.in_child
def _leave_group_in_child() -> None:
    if world := rendezvous.world():
        _inherited.append(world)
