"""The key-value store that all ranks share, and this process's connections to it."""

import weakref
from concurrent import futures
from typing import Any

import torch.distributed as dist

from tensorkeep.compat.distributed import default_store
from tensorkeep.ranks.client import in_background
from tensorkeep.ranks.connection import SILENT, Connection
from tensorkeep.runtime import interrupts

# By default process group, and then by members.
_connections: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Connection]] = weakref.WeakKeyDictionary()


def world() -> Any:
    """The default process group, if there is one."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def connection(members: tuple[int, ...], seconds: float) -> Connection:
    """The one of these ranks of the default process group."""
    known, group = _connections.setdefault(world(), {}), weakref.ref(world())
    if members not in known:
        rank = members.index(dist.get_rank())
        made = connect(seconds, default_store(), rank, members, is_current=lambda: world() is group())
        known.setdefault(members, made)
    return known[members]


@interrupts.held()
def connect(seconds: float, *arguments: Any, **options: Any) -> Connection:
    """A new `Connection`, unless the store's host is frozen."""
    future = in_background(lambda: Connection(*arguments, **options))
    interrupts.wait(lambda tick: futures.wait([future], tick).done, seconds)
    if not future.done():
        raise dist.DistNetworkError(SILENT)
    return future.result()


def shared_store(purpose: str, patience: float = 600) -> Any:
    """For ranks that a framework does not call together. Any thread may use it.

    It is `None` without several ranks, and if rank 0 has made no use of tensorkeep within `patience` seconds.
    """
    if not world() or dist.get_world_size() == 1:
        return None
    return connection(tuple(range(dist.get_world_size())), 600).keys(purpose, patience)
