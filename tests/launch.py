"""Runs cases on real ranks. A launch takes seconds, so one launch runs many cases, each reported on its own."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.versions import LIBUV, skip_if_torch_lacks


def launch(ranks, cases, folder, timeout=400):
    """Run each `case(folder)` on all ranks, in order. Returns, by case name, what each rank returned.

    `cases` are functions of an importable module. Pass a result to `outcome` to raise what failed.
    """
    # Ranks are forked from a server that has imported torch once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    results = folder / f"results-{time.monotonic_ns()}"
    results.mkdir(parents=True)
    ports = context.SimpleQueue()
    processes = [context.Process(target=_run, args=(r, ranks, cases, folder, results, ports)) for r in range(ranks)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    return {case.__name__: [_read(results / f"{case.__name__}-{rank}") for rank in range(ranks)] for case in cases}


def outcome(result):
    failures = [f"rank {rank}: {value}" for rank, (passed, value) in enumerate(result) if not passed]
    skip_if_torch_lacks("".join(failures))
    assert not failures, "\n".join(failures)
    return [value for _, value in result]


def _read(file):
    return pickle.loads(file.read_bytes()) if file.exists() else (False, "it did not finish this case")


def _run(rank, ranks, cases, folder, results, ports):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    # As under `torch.multiprocessing.spawn`, rank 0 hosts the store.
    if rank:
        store = dist.TCPStore("127.0.0.1", ports.get(), ranks)
    else:
        # A socket of its own, since the store would listen on every interface.
        server = socket.create_server(("127.0.0.1", 0))
        port = server.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, ranks, True, wait_for_workers=False, master_listen_fd=server.detach(), use_libuv=LIBUV
        )
    for _ in range(ranks - 1 if rank == 0 else 0):
        ports.put(store.port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60))
    between_cases = dist.new_group(timeout=timedelta(seconds=180))
    for case in cases:
        try:
            result = True, case(folder)
        except BaseException:
            result = False, traceback.format_exc()
        (results / f"{case.__name__}-{rank}").write_bytes(pickle.dumps(result))
        try:
            dist.barrier(between_cases)
        except RuntimeError:
            # A case has ended a rank.
            return
