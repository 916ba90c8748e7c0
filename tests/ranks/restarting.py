"""A job for torchrun. On its first attempt, rank 1 can be made to die in the middle of a save."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep as tk
from examples.restarts import init_process_group
from tensorkeep.storage.files import LocalWriter
from tests.ranks import layouts


def job(root, dies_at=None):
    state = layouts.build(layouts.fsdp2, 0)
    samples = torch.randn(24, 7)
    loader = state["data"] = tk.resumable(DataLoader(samples, batch_size=2, sampler=DistributedSampler(samples)))
    torch.manual_seed(dist.get_rank())
    with tk.Checkpointer(root, state, every=4, keep=1) as ckpt:
        first = step = ckpt.restore().step
        for epoch in range(loader.epoch, 2):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                state["model"](torch.dropout(batch, 0.3, True)).square().mean().backward()
                state["optim"].step()
                state["optim"].zero_grad()
                step += 1
                if step == dies_at and dist.get_rank() == 1:
                    ckpt.wait()
                    # Its data is in the file by then, and its index is not written.
                    LocalWriter.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
                ckpt.maybe_save(step)
    return first, layouts.whole(state)


def main():
    folder, restarts = Path(sys.argv[1]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    init_process_group("gloo")
    rank = dist.get_rank()
    if restarts == "0":
        torch.save(job(folder / "calm"), folder / f"calm-{rank}.pt")
    torch.save(job(folder / "rough", 8 if restarts == "0" else None), folder / f"rough-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
