"""Which ranks share a folder, and so are one node, and at which address each node can be reached."""

import os
import secrets
import socket
from collections.abc import Callable

from tensorkeep.errors import StorageError
from tensorkeep.ranks import hosts
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.hosts import is_loopback
from tensorkeep.storage.store import Writable

MARK = ".tensorkeep-node-"

# This machine's address on the way to a host, if there is a way.
Route = Callable[[str], str | None]


def group(root: Writable, exchange: Exchange) -> list[int]:
    """By rank, the lowest rank that sees the same folder. Host names cannot tell: containers share disks."""
    prefix = exchange.ask(None, lambda _: f"{MARK}{secrets.token_hex(8)}-")
    mine = f"{prefix}{exchange.rank}"
    try:
        root.put(mine, b"")
        exchange.ask(None, lambda _: None)
        seen = [int(name.removeprefix(prefix)) for name in root.list().files if name.startswith(prefix)]
        return exchange.ask(min([exchange.rank, *seen]), list)
    finally:
        root.delete([mine])


def own_host(exchange: Exchange) -> str:
    """Where this rank's node listens. A job on one machine never leaves loopback."""
    if exchange.ask(hosts.network(), lambda networks: len(set(networks)) == 1):
        return "127.0.0.1"
    found = hosts.route(os.environ.get("MASTER_ADDR") or socket.gethostname())
    return choose_host(found, exchange.ask(found, list), hosts.route)


def choose_host(mine: str | None, everyones: list[str | None], route: Route) -> str:
    """From the addresses on the way to the master. On the master itself, its name often stands for loopback."""
    if mine and not is_loopback(mine):
        return mine
    for other in everyones:
        if other and not is_loopback(other) and (found := route(other)):
            return found
    raise StorageError(
        "replicas cannot tell at which address this node is reached. Set MASTER_ADDR to an address of rank 0's "
        "node that all nodes can reach."
    )
