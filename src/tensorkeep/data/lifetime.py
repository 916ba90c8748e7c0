"""Workers that outlive a preemption signal, and not their parent.

A scheduler signals the whole process group, and the parent needs its workers until it has saved.
The parent's own `terminate()` is the same SIGTERM, so it is replaced with SIGKILL.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import BaseContext

from torch.utils.data import DataLoader

from tensorkeep.compat import loaders
from tensorkeep.runtime import forks, threads

_SIGNALS = () if sys.platform == "win32" else (signal.SIGTERM, signal.SIGUSR1)
_PARENT_CHECK_SECONDS = 0.25
# Workers end with their server, so it must hold the signals too. The program's own would pass that on to all.
_fork_server = forks.PerProcess(forkserver.ForkServer)


@contextmanager
def starting_workers(context: BaseContext | None) -> Iterator[None]:
    """Surrounds the start of workers that will call `protect_worker`, and holds their signals till then."""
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
        with loaders.using_fork_server(_fork_server.get()) if method == "forkserver" else nullcontext():
            yield
    finally:
        for worker in set(multiprocessing.active_children()) - others:
            loaders.kill_on_terminate(worker)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def protecting_workers(loader: object) -> Iterator[None]:
    """Protect the workers that `loader` itself starts within the block, if it is a `DataLoader`."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        yield
        return
    own = loader.worker_init_fn
    loader.worker_init_fn = partial(protect_worker, own)
    try:
        with starting_workers(loader.multiprocessing_context):
            yield
    finally:
        loader.worker_init_fn = own


def protect_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """A `worker_init_fn`, given the one to run after it."""
    if _SIGNALS:
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            # Not SIG_IGN, which programs that the dataset starts would inherit.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        threads.thread("parent-watch", partial(_follow_parent, os.getppid()), daemon=True).start()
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
