"""Private names of `torch.distributed`, and what its stores lack in older versions."""

import uuid
from typing import Any

import torch.distributed as dist

_PREFIX = "tensorkeep/prefix"


def default_store() -> Any:
    """The rendezvous store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def innermost(store: Any) -> Any:
    """The store below all prefixes."""
    while isinstance(store, dist.distributed_c10d.PrefixStore):
        store = store.underlying_store
    return store


def reconnect(store: Any) -> Any:
    """Another connection, which no wait in `store` holds up.

    All that come from stores of one prefix share their keys. `store` itself may not see them.
    """
    if hasattr(store, "clone"):
        return store.clone()
    c10d: Any = dist
    server = innermost(store)
    if not isinstance(server, c10d.TCPStore):
        # A wait in a store of files or of memory holds up nobody.
        return store
    connection = c10d.TCPStore(server.host, server.port, timeout=server.timeout)
    if store is server:
        return connection
    # A store does not tell its prefix, so all who have that prefix agree on a random one in its place.
    prefix = store.compare_set(_PREFIX, "", uuid.uuid4().hex)
    made = c10d.PrefixStore(prefix.decode(), connection)
    # For the connections that are made from this one.
    made.set(_PREFIX, prefix)
    return made
