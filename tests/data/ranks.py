"""One job that grows and shrinks within a pass."""

import json
import os
import warnings
from itertools import islice

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep as tk
from tests.data.parts import Noisy, seed_all


def leg(folder, name, rank, ranks, batches):
    """Restore, take some batches and save. Then see if a resume gives the rest of the pass."""
    dist.init_process_group("gloo", init_method=(folder / f"{name}.store").as_uri(), rank=rank, world_size=ranks)
    seed_all(rank)

    def fresh():
        data = Noisy(41)
        return tk.resumable(DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=1))

    loader = fresh()
    with tk.Checkpointer(folder / "root", {"data": loader}) as ckpt:
        inexact = ckpt.restore().inexact
        stream = iter(loader)
        taken = torch.cat(list(islice(stream, batches))).tolist()
        ckpt.save()
    rest = [batch.tolist() for batch in (stream if batches else loader)]
    loader = fresh()
    with tk.Checkpointer(folder / "root", {"data": loader}) as ckpt:
        exact = ckpt.restore().inexact == [] and [batch.tolist() for batch in loader] == rest
    found = {"taken": taken, "inexact": inexact, "exact": exact}
    (folder / f"{name}-{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def job(rank, folder, barrier):
    warnings.simplefilter("ignore")
    for name, (ranks, batches) in enumerate([(2, 3), (4, 1), (3, None)]):
        if rank < ranks:
            leg(folder, name, rank, ranks, batches)
        barrier.wait(120)


def run(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    barrier = torch.multiprocessing.get_context("fork").Barrier(4)
    torch.multiprocessing.start_processes(job, (folder, barrier), nprocs=4, start_method="fork")
