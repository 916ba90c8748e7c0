"""Which ranks are dead, by the word of their kernels.

Each rank listens on a port, and never accepts or reads. Its neighbour holds a connection to it. The kernel resets that
when the process ends, and answers keepalives while it lives, even if it is stopped or holds the GIL. Heartbeats from
Python could not tell those apart, and would load the store.

The port is on the address by which the node reaches the rendezvous store: loopback under `torchrun` with one node.
If the store's host name stands for loopback on its own node, the ranks of that node listen on all addresses.
"""

import errno
import os
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import msgspec

from tensorkeep.ranks import hosts
from tensorkeep.runtime import forks, threads

ENDED, UNREACHABLE = "has ended", "cannot be reached"
# A machine is given up after 4 + 3 * 2 s without a keepalive's answer, and 5 s without one to a new connection.
KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPALIVE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3}
CONNECT_TIMEOUT = 5.0
# The watcher of a dead rank watches the next in its place, for more ranks than a node has.
_SUCCESSORS = 32
# The leader's death may take the store with it, so these ranks see it for themselves. Its backlog must hold them all.
_WATCHERS_OF_LEADER = 64
_NO_WAY = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)

_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class _Address(msgspec.Struct, array_like=True):
    # Empty for the store's host, by whichever name the reader knows it.
    host: str
    port: int
    machine: str


def _machine() -> str:
    return f"{socket.gethostname()} {hosts.network()}"


class Watch:
    """One rank's listening socket, and a thread for each rank that it watches. Any thread may call it.

    A rank that has never been reached, as behind a firewall, is never called dead.
    """

    def __init__(self, rank: int, size: int, store_host: str, on_change: Callable[[int], None]) -> None:
        # By rank: `ENDED` or `UNREACHABLE`. The second is taken back if the rank answers again.
        self.dead: dict[int, str] = {}
        self._rank, self._size, self._store_host, self._on_change = rank, size, store_host, on_change
        self._successors = [(rank + step) % size for step in range(1, min(size, _SUCCESSORS + 1))]
        self.watched = list(dict.fromkeys(self._successors + [0] * (0 < rank <= _WATCHERS_OF_LEADER)))
        self._addresses: dict[int, _Address] = {}
        self._own: list[socket.socket] = []
        self._begun: set[int] = set()
        self._lock, self._closed, self._owner = threading.Lock(), threading.Event(), forks.Owner()

    def listen(self) -> bytes:
        """Returns this rank's address, which is empty if it cannot be watched."""
        host = hosts.route(self._store_host) or "127.0.0.1"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # On its own machine the name of the store's host may stand for loopback, which other nodes cannot reach.
        has_other_nodes = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) != int(os.environ.get("WORLD_SIZE", 0))
        is_misled = has_other_nodes and hosts.is_loopback(host) and not hosts.is_loopback(self._store_host)
        with suppress(OSError):
            listener = socket.create_server(("" if is_misled else host, 0), family=family, backlog=socket.SOMAXCONN)
            self._keep(listener)
            port = listener.getsockname()[1]
            # On this machine a refusal counts as death at once, so nothing else may cause one.
            socket.create_connection((host, port), CONNECT_TIMEOUT).close()
            return msgspec.msgpack.encode(_Address("" if is_misled else host, port, _machine()))
        return b""

    def begin(self, addresses: list[bytes]) -> None:
        """`addresses` are those of the ranks in `watched`."""
        for rank, data in zip(self.watched, addresses, strict=True):
            if data:
                self._addresses[rank] = msgspec.msgpack.decode(data, type=_Address)
        self._start(self._successors[0], is_reachable=False)
        if self._rank <= _WATCHERS_OF_LEADER:
            self._start(0, is_reachable=False)

    def _start(self, rank: int, is_reachable: bool) -> None:
        with self._lock:
            if rank in self._begun or rank not in self._addresses:
                return
            self._begun.add(rank)
        address = self._addresses[rank]
        is_here = address.machine == _machine()
        if is_here or not hosts.is_loopback(address.host):
            target = (address.host or self._store_host, address.port)
            threads.thread("watch", lambda: self._watch(rank, target, is_reachable or is_here), daemon=True).start()

    def _watch(self, rank: int, target: tuple[str, int], is_reachable: bool) -> None:
        """A broken connection proves nothing, since routers drop them too. Only a new one that fails does."""
        while not self._closed.is_set():
            try:
                connection = socket.create_connection(target, CONNECT_TIMEOUT)
            except OSError as error:
                if not is_reachable:
                    return
                if isinstance(error, ConnectionRefusedError):
                    return self._conclude(rank, ENDED)
                if isinstance(error, TimeoutError) or error.errno in _NO_WAY:
                    self._conclude(rank, UNREACHABLE)
                self._closed.wait(1)
                continue
            is_reachable = True
            with connection, suppress(OSError):
                self._keep(connection)
                connection.settimeout(None)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in KEEPALIVE.items():
                    if hasattr(socket, name):
                        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
                self._conclude(rank, "")
                if connection.recv(1):
                    # No rank sends anything: another program has the port.
                    return
            self._closed.wait(0.01)

    def _conclude(self, rank: int, fate: str) -> None:
        if self._closed.is_set() or fate == self.dead.get(rank, ""):
            return
        self.dead = {other: text for other, text in (self.dead | {rank: fate}).items() if text}
        self._on_change(rank)
        if fate and rank in self._successors[:-1]:
            # A firewall may stand before another host.
            after = self._addresses.get(successor := (rank + 1) % self._size)
            self._start(successor, is_reachable=after is not None and after.host == self._addresses[rank].host)

    def _keep(self, kept: socket.socket) -> None:
        with self._lock:
            _sockets.add(kept)
            self._own = [*(other for other in self._own if other.fileno() >= 0), kept]
        if self._closed.is_set():
            self.close()

    def close(self) -> None:
        """The others take this for the rank's end."""
        if self._owner.is_here:
            self._closed.set()
            for kept in self._own:
                with suppress(OSError):
                    kept.shutdown(socket.SHUT_RDWR)
                kept.close()


@forks.in_child
def _close_in_child() -> None:
    """A loader's worker would keep the port open after its rank has died."""
    for kept in list(_sockets):
        kept.close()
