"""Private names of torch's data loading and of `multiprocessing`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import forkserver
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info


def has_torchs_iterator(kind: type[DataLoader[Any]]) -> bool:
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


def wrap_error(worker: int) -> object:
    """The exception being handled, in a form that can leave a worker in place of a batch."""
    return ExceptionWrapper(where=f"in DataLoader worker process {worker}")


def raise_if_error(batch: Any) -> Any:
    if isinstance(batch, ExceptionWrapper):
        batch.reraise()
    return batch


def set_worker_dataset(dataset: object) -> None:
    """Change what `get_worker_info().dataset` is in this worker. torch freezes that record."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def kill_on_terminate(process: Any) -> None:
    """Make `terminate()` of a started process send SIGKILL."""
    # At exit, multiprocessing goes straight to this object and then waits without limit.
    handle = process._popen
    handle.terminate = partial(_kill, weakref.proxy(handle))


def _kill(handle: Any) -> None:
    # torch's SIGCHLD handler raises if it finds a killed worker before `wait` has collected it.
    with suppress(RuntimeError):
        handle.kill()
        handle.wait()
    handle.wait()


@contextmanager
def using_fork_server(server: forkserver.ForkServer) -> Iterator[None]:
    """Within the block, the "forkserver" method starts processes from `server`, with the program's preloads."""
    module: Any = forkserver
    connect = module.connect_to_new_process
    server.set_forkserver_preload(module._forkserver._preload_modules)
    module.connect_to_new_process = server.connect_to_new_process
    try:
        yield
    finally:
        module.connect_to_new_process = connect
