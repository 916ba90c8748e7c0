"""Programs that need a process in which the device has not been used yet."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_new_process(program, *args):
    """`program` is a function of an importable module."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(program, *args).result()
