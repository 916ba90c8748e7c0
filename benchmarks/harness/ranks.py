"""Ranks that are threads, around a real TCPStore that has its requests counted."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from tensorkeep.compat.distributed import reconnect
from tensorkeep.ranks.connection import Connection
from tensorkeep.ranks.group import Ranks

HOST = "127.0.0.1"
# Torch sends these as a wait and then a read. Every other call is one request.
_TWO_REQUESTS = ("get", "multi_get")


def listen():
    """A socket for `serve`. The store's own would listen on every interface."""
    return socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)


def serve(listener):
    port = listener.getsockname()[1]
    # In older versions of torch, only the legacy server takes a socket.
    return dist.TCPStore(
        HOST,
        port,
        None,
        True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",
    )


def client(port):
    return dist.TCPStore(HOST, port, timeout=timedelta(seconds=600))


class Counted:
    """One rank's store, which notes its requests and those of its clones.

    The first clone never waits, so the ranks of a process share its socket. The server has only so many descriptors.
    """

    host = HOST

    def __init__(self, store, requests=None):
        self._store, self._is_clone = store, requests is not None
        self.requests = [] if requests is None else requests

    def clone(self):
        return Counted(reconnect(self._store) if self._is_clone else self._store, self.requests)

    def __getattr__(self, name):
        def call(*arguments):
            self.requests += [name] * (1 + (name in _TWO_REQUESTS))
            return getattr(self._store, name)(*arguments)

        return call


def join(store, rank, members, timeout=600):
    """What `Ranks()` is in a process of its own."""
    ranks = Ranks("self", timeout)
    ranks.use(members, rank, Connection(store, rank, members))
    return ranks


def each(work, *columns):
    """Like `map`, with all calls at once."""
    with ThreadPoolExecutor(len(columns[0])) as pool:
        return list(pool.map(work, *columns))


class Job:
    """`size` ranks in this process. `requests` has a list for each."""

    def __init__(self, port, size, timeout=600):
        shared, members = client(port), tuple(range(size))
        stores = [Counted(shared) for _ in members]
        self.requests = [store.requests for store in stores]
        self.ranks = [join(store, rank, members, timeout) for rank, store in enumerate(stores)]

    def run(self, work):
        """`work(ranks)` on every rank. Afterwards `requests` has the requests of this call alone."""
        for made in self.requests:
            made.clear()
        return each(work, self.ranks)
