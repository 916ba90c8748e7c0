"""The helper process. It takes tasks from its rank, reports on each through a future, and ends with that rank."""

import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import util
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tensorkeep.errors import CheckpointError
from tensorkeep.peers.address import Address
from tensorkeep.peers.calls import PeerClient
from tensorkeep.peers.replicas.folder import NodeFolder
from tensorkeep.peers.server import Server
from tensorkeep.runtime.threads import run_all, thread
from tensorkeep.storage import lock
from tensorkeep.storage.local import LocalStore
from tensorkeep.wire import MPFuture

_PATROL_SECONDS = 0.05
_MOST_CALLS = 256


class Node:
    """A node's server and its clients. Its methods are the tasks, and each task runs on a thread of its own."""

    def __init__(self, root: Path, host: str, token: str, reuse: bool) -> None:
        # To every node, this one too. Their addresses are known only once all of them listen.
        self._clients: list[PeerClient] = []
        self._folder = NodeFolder(LocalStore(root), lambda node: self._clients[node], reuse)
        self.server = Server(self._folder.calls(), host, 0, token)

    def connect(self, addresses: list[Address]) -> None:
        self._clients = [PeerClient(address) for address in addresses]

    def linger(self) -> None:
        """Return once the leader can do without this node, or has gone, or has had the job's timeout."""
        started = time.monotonic()
        while not self._folder.is_free.wait(1) and time.monotonic() - started < self._clients[0].address.timeout:
            self._clients[0].value("list", None, kind=Any)

    def call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        """Call the nodes at once, each with its arguments. All have answered when this returns or raises."""
        answers: dict[int, Any] = {}

        def call_one(node: int) -> None:
            # A node that has closed has given up its lock with that.
            client = PeerClient(self._clients[node].address, retries=method != "unlock")
            try:
                answers[node] = client.value(method, *arguments[node], kind=Any)
            except CheckpointError as error:
                answers[node] = error

        run_all("nodes", min(len(arguments), _MOST_CALLS), arguments, call_one)
        for node in arguments:
            if isinstance(answers[node], CheckpointError):
                raise answers[node]
        return [answers[node] for node in arguments]


def _report(future: MPFuture[Any], task: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(task(*arguments))
    except Exception as error:
        future.set_exception(error)


def _work(pipe: Connection, parent: int) -> None:
    multiprocessing.current_process().authkey = pipe.recv_bytes()
    node: Node | None = None

    def listen(*arguments: Any) -> str:
        nonlocal node
        node = Node(*arguments)
        return node.server.target

    # The pipe does not close with the parent, if a loader's workers outlive that.
    while os.getppid() == parent:
        if pipe.poll(_PATROL_SECONDS):
            if (request := pipe.recv()) is None:
                return
            number, task, arguments = request
            ours, theirs = MPFuture[Any].make_pair()
            pipe.send((number, theirs))
            work = listen if task == "listen" else getattr(node, task)
            thread("task", partial(_report, ours, work, arguments)).start()


def main() -> None:
    # A scheduler sends these to every process of a job, and the save that they ask for needs this one.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _work(Connection(int(sys.argv[1])), int(sys.argv[2]))
    # A copy in flight is of no use to anyone now, so its threads are not waited for.
    shutil.rmtree(util.get_temp_dir(), ignore_errors=True)
    lock.delete_files()
    os._exit(0)


if __name__ == "__main__":
    main()
