"""Workers that outlive a preemption signal, and not their parent.

A scheduler signals the whole process group, and the parent needs its workers until it has saved.
The parent's own `terminate()` is the same SIGTERM, so it is replaced with SIGKILL.
"""

import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import BaseContext
from typing import Any

from torch.utils.data import DataLoader

_SIGNALS = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGUSR1)
_PARENT_CHECK_SECONDS = 0.25


@contextmanager
def starting_workers(context: BaseContext | None) -> Iterator[None]:
    """Surrounds the start of workers that will call `settle_worker`, and holds their signals till then."""
    if not _SIGNALS:
        yield
        return
    method = (context or multiprocessing).get_start_method()
    others = set(multiprocessing.active_children())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        if method != "fork":
            # Starting the tracker unblocks SIGTERM, so it must not start along with a worker.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        with _own_fork_server() if method == "forkserver" else nullcontext():
            yield
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            # At exit, multiprocessing goes straight to this object and then waits without limit.
            handle = worker._popen  # type: ignore[attr-defined]
            handle.terminate = partial(_kill, weakref.proxy(handle))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _own_fork_server() -> Iterator[None]:
    """Workers end with their server, so it must hold the signals too. The program's own would pass that on to all."""
    module: Any = forkserver
    server, connect = _fork_server(os.getpid()), module.connect_to_new_process
    server.set_forkserver_preload(module._forkserver._preload_modules)
    module.connect_to_new_process = server.connect_to_new_process
    try:
        yield
    finally:
        module.connect_to_new_process = connect


@cache
def _fork_server(process: int) -> forkserver.ForkServer:
    """One for each process: a forked child cannot look after its parent's."""
    return forkserver.ForkServer()


@contextmanager
def lasting_workers(loader: object) -> Iterator[None]:
    """Settle the workers that `loader` itself starts within the block, if it is a `DataLoader`."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        yield
        return
    own = loader.worker_init_fn
    loader.worker_init_fn = partial(settle_worker, own)
    try:
        with starting_workers(loader.multiprocessing_context):
            yield
    finally:
        loader.worker_init_fn = own


def _kill(handle: Any) -> None:
    # torch's SIGCHLD handler raises if it finds a killed worker before `wait` has collected it.
    with suppress(RuntimeError):
        handle.kill()
        handle.wait()
    handle.wait()


def settle_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn`, given the one to run after it."""
    if _SIGNALS:
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            # Not SIG_IGN, which programs that the dataset starts would inherit.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    if then is not None:
        then(worker)


def _follow_parent(parent_id: int) -> None:
    # torch's own check comes only between batches, and its exit can wait for ever on a full pipe.
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The parent's other children keep its pipe open, so `is_alive` alone would wait for them.
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(_PARENT_CHECK_SECONDS)
    os._exit(0)
