"""Real ranks that cost little: forks of a process that has imported torch, and has started no thread."""

import ctypes
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch._dynamo  # Each fork would import it for its first optimizer.
import torch.distributed as dist

Item = TypeVar("Item")
Result = TypeVar("Result")

# Seconds until a call counts as hung.
PATIENCE = 60.0
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)

# A fork cannot use a pool of threads that its parent has started.
torch.set_num_threads(1)


class Hung(Exception):
    """A rank did not answer in time."""


class Died(Exception):
    """A rank ended during a call."""


class Raised(Exception):
    """A call raised. `args` has the traceback of each rank that it raised on."""

    def __str__(self) -> str:
        return " ".join(self.args[0].strip().splitlines()[-1].split())[:400]


class Ranks:
    """`count` processes, in a gloo group on loopback if there are several. Each holds what `make(rank)` returns.

    They and their children are one process group, which is killed and reaped at the end. With `has_agent`, a process
    of its own hosts the store, as `torchrun`'s agent does, and rank 0 may die.
    """

    def __init__(self, count: int, make: Callable[[int], object], *, has_agent: bool = False) -> None:
        self._has_agent = has_agent and count > 1
        self.pids: list[int] = []
        self._pipes: list[Connection] = []
        # Killed processes leave their temporary files behind.
        self._temporary = tempfile.mkdtemp(prefix="torture-")
        # Orphans become this process's children, so that it can wait until they are gone.
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
        # A socket of our own, since the store would listen on every interface.
        with socket.create_server(("127.0.0.1", 0)) as server:
            for rank in range(count):
                ours, theirs = multiprocessing.Pipe()
                if not (pid := os.fork()):
                    self._live(rank, count, server, theirs, make)
                theirs.close()
                self.pids.append(pid)
                self._pipes.append(ours)
                os.setpgid(pid, self.pids[0])
            if self._has_agent:
                os.setpgid(os.fork() or _host(server), self.pids[0])
        try:
            # No rank starts a child before it is in the group.
            self.start("")
            self.results()
        except BaseException:
            self.end()
            raise

    def _live(
        self, rank: int, count: int, server: socket.socket, pipe: Connection, make: Callable[[int], object]
    ) -> NoReturn:
        try:
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            gc.freeze()
            tempfile.tempdir = self._temporary
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), 2)
            held = None
            while True:
                method, arguments = pipe.recv()
                try:
                    if held is None:
                        _join(rank, count, server, is_host=rank == 0 and not self._has_agent)
                        held = make(rank)
                    pipe.send((getattr(held, method)(*arguments) if method else None, None))
                except BaseException:
                    pipe.send((None, traceback.format_exc()))
        finally:
            os._exit(1)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """By rank, what that method of the held object returns. Raises `Raised`, `Died` or `Hung`."""
        self.start(method, *arguments)
        return self.results()

    def start(self, method: str, *arguments: object) -> None:
        for pipe in self._pipes:
            # A rank that is dead shows in the results.
            with suppress(ConnectionError):
                pipe.send((method, arguments))

    def results(self, patience: float = PATIENCE) -> list[Any]:
        deadline = time.monotonic() + patience
        answers: dict[Connection, tuple[Any, str | None]] = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                errors = "".join(error or "" for _, error in answers.values())
                raise Hung(f"rank {self._pipes.index(waiting[0])} gave no answer in {patience:g} s {errors}".strip())
            for pipe in set(waiting).intersection(ready):
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise Died(f"rank {self._pipes.index(pipe)} has died") from None
        if raised := [error for pipe in self._pipes if (error := answers[pipe][1])]:
            raise Raised(*raised)
        return [answers[pipe][0] for pipe in self._pipes]

    def wait_for_ends(self, count: int, unless: Callable[[], bool] = bool, patience: float = PATIENCE) -> None:
        """Until so many of the processes have ended. Their ids stay taken until `end`."""
        deadline, flags = time.monotonic() + patience, os.WEXITED | os.WNOHANG | os.WNOWAIT
        while len(running := [p for p in self.pids if not os.waitid(os.P_PID, p, flags)]) > len(self.pids) - count:
            if unless():
                return
            if time.monotonic() > deadline:
                raise Hung(f"rank {self.pids.index(running[0])} has not ended in {patience:g} s")
            time.sleep(0.01)

    def end(self) -> None:
        """SIGKILL for all. When this returns, none of them holds a file or a lock."""
        if not self._pipes:
            return
        os.killpg(self.pids[0], signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                os.waitpid(-self.pids[0], 0)
        while self._pipes:
            self._pipes.pop().close()
        shutil.rmtree(self._temporary)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


def _host(server: socket.socket) -> NoReturn:
    try:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        port = server.getsockname()[1]
        _store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=server.detach())
        while True:
            signal.pause()
    finally:
        os._exit(1)


def _join(rank: int, count: int, server: socket.socket, is_host: bool) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    port = server.getsockname()[1]
    listening = server.detach() if count > 1 and is_host else None
    server.close()
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        store = dist.TCPStore("127.0.0.1", port, count, is_host, wait_for_workers=False, master_listen_fd=listening)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=PATIENCE))


def spread(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` over the cores. Each worker is a fork with one thread, so it can start `Ranks`."""
    # A trial spends about as long waiting for the disk and for other ranks as it does computing.
    pool = ProcessPoolExecutor(2 * len(os.sched_getaffinity(0)), multiprocessing.get_context("fork"))
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
