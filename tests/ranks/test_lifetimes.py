"""Process groups come and go around a Checkpointer, under `torch.multiprocessing`."""

import multiprocessing
import os
import signal
import socket
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk


def spawn(function, *arguments):
    multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    ranks = torch.multiprocessing.start_processes(function, arguments, 2, join=False, start_method="forkserver")
    try:
        # It returns once for each rank that ends.
        assert ranks.join(60) or ranks.join(60)
    finally:
        for process in ranks.processes:
            process.kill()


def join(address, rank, size=2):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", address, timedelta(seconds=60), size, rank)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


def three_groups_in_turn(rank, folder, addresses):
    state = {"own": tk.PerRank(torch.full((1 << 20,), float(rank)))}
    early = tk.Checkpointer(folder / "run", state, every="1h", timeout=20)
    join(addresses[0], rank)
    with early:
        early.maybe_save(1)
        early.save(1)
        dist.destroy_process_group()
    # A store that lived on would show the next group on its port the addresses of the last.
    if rank == 0 and (port := urlsplit(addresses[0]).port):
        socket.create_server(("127.0.0.1", port)).close()

    join(addresses[1], rank)
    later = tk.Checkpointer(folder / "run", state, timeout=20)
    state["own"].obj.zero_()
    assert later.restore().step == 1
    assert state["own"].obj[0] == rank
    later.save(2).result()
    dist.destroy_process_group()

    join(addresses[2], rank)
    later.save(3)
    dist.destroy_process_group()


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_saves_outlast_their_group_and_checkpointers_follow_the_next(tmp_path, scheme):
    addresses = [free_address() if scheme == "tcp" else f"file://{tmp_path}/store-{n}" for n in range(3)]
    spawn(three_groups_in_turn, tmp_path, addresses)
    assert [(c.step, len(c._reader.manifest.indexes)) for c in tk.checkpoints(tmp_path / "run")] == [
        (1, 2),
        (2, 2),
        (3, 2),
    ]


def the_host_freezes(rank, folder, address):
    join(address, rank)
    dist.all_gather_object(processes := [0, 0], os.getpid())
    ckpt = tk.Checkpointer(folder, {"x": 0}, timeout=2)
    dist.barrier()
    if rank == 1:
        os.kill(processes[0], signal.SIGSTOP)
        try:
            with pytest.raises(tk.RankError, match="rank 0"):
                ckpt.save(1)
        finally:
            os.kill(processes[0], signal.SIGCONT)
    dist.barrier()


def test_a_frozen_host_of_the_store_holds_nobody_for_ever(tmp_path):
    spawn(the_host_freezes, tmp_path, free_address())
