"""Calls a function in a process that shares nothing with the tests but its imports."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_fresh_process(function, *arguments):
    # The server that `tests.launch` uses, so that torch is imported once for all.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    # Loaders there start their workers as they do here.
    start = multiprocessing.get_start_method()
    with ProcessPoolExecutor(1, context, initializer=_start_with, initargs=(start,)) as pool:
        return pool.submit(function, *arguments).result(300)


def _start_with(method):
    multiprocessing.set_start_method(method, force=True)
