"""Who takes part. One process is a group of one."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist

from tensorkeep.compat.distributed import default_store
from tensorkeep.errors import RankError
from tensorkeep.ranks import rendezvous
from tensorkeep.ranks.connection import Connection
from tensorkeep.ranks.exchange import Exchange, patience
from tensorkeep.ranks.failures import store_lost
from tensorkeep.runtime import forks

Group = Any | Literal["self"] | None

_inherited: list[object] = []


class Ranks:
    """The ranks that take part in a session's calls. The thread that makes those calls uses it.

    With no `group`, these are the ranks of whichever default process group there is, or was last.
    Any thread may call `dead`, `among` and `keys`.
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
        members: tuple[int, ...] = (me,)
        # A forked child is no rank, though it has its parent's process group.
        if world and group != "self" and world not in _inherited:
            if group is not None and dist.get_rank(group) < 0:
                raise RankError(f"rank {me} is not in the group that it passed. Only its members take part.")
            members = tuple(dist.get_process_group_ranks(group or world))
        connection = None
        if len(members) > 1:
            # The store itself is held: on rank 0 it is the server, and a save may outlast the group.
            self._stores.append(default_store())
            try:
                connection = rendezvous.connection(members, patience(self.timeout))
            except dist.DistError as error:
                raise store_lost("the first call", error) from None
        self.joined = weakref.ref(world) if world else lambda: None
        self.use(members, members.index(me), connection)

    def use(self, members: tuple[int, ...], rank: int, connection: Connection | None) -> None:
        self.members, self.rank, self._connection = members, rank, connection
        self._series: Iterator[str] | None = None
        if connection:
            connection.users.add(self)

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

    def dead(self) -> frozenset[int]:
        """The members that are known to have ended or lost their machine."""
        if not (connection := self._connection):
            return frozenset()
        with suppress(dist.DistError):
            connection.look_for_deaths(patience(self.timeout))
        return frozenset(connection.members[rank] for rank in connection.dead)

    def among(self, members: tuple[int, ...], name: str = "", timeout: float | None = None) -> "Ranks":
        """Some of the members, this one included, as a group with a leader and a numbering of its own.

        It is of use until this one is closed.
        """
        group, rank, connection = Ranks("self", timeout or self.timeout), members.index(self.members[self.rank]), None
        group.joined = self.joined
        if (parent := self._connection) and len(members) > 1:
            try:
                connection = parent.subgroups.get((members, name)) or rendezvous.connect(
                    patience(group.timeout), parent.client.store, rank, members, f"among {name}", parent.is_current
                )
            except dist.DistError as error:
                raise store_lost("the first call", error) from None
            connection = parent.subgroups.setdefault((members, name), connection)
        group.use(members, rank, connection)
        return group

    def keys(self, name: str, patience: float) -> Any:
        """A store that the members share. `None` for one process, and if the leader has not come in time."""
        return self._connection and self._connection.keys(name, patience)

    def exchange(self, purpose: str) -> Exchange:
        self._follow()
        self.end_series()
        if not (connection := self._connection):
            return Exchange(purpose, self.rank, self.members, None, "", self.timeout)

        def number() -> str:
            connection.exchanges, connection.series = connection.exchanges + 1, 0
            return str(connection.exchanges)

        return Exchange(purpose, self.rank, self.members, connection, number(), self.timeout, renumber=number)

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
        # Training outlasts a gap in the network, and so must the exchanges that run beside it.
        name = next(self._series)
        return Exchange(purpose, self.rank, self.members, self._connection, name, self.timeout, is_patient=True)

    def end_series(self) -> None:
        """Release any rank that has gone further in the series, or will."""
        if self._series is None or self.joined() in _inherited:
            return
        declined, self._series = self.exchange_in_series(self._purpose), None
        declined.decline()

    def close(self) -> None:
        """Let go of the store, whose server would show the next group on its port the keys of this one."""
        self._stores.clear()
        if self._connection:
            self._connection.users.discard(self)


@forks.in_child
def _leave_group_in_child() -> None:
    if world := rendezvous.world():
        _inherited.append(world)
