"""A DDP job for several torchrun agents. Each start saves two more steps, tells of it, and waits for its fate."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tensorkeep as tk
from examples import restarts
from tensorkeep.ranks import exchange, liveness


def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())}


def train(model, optim, step):
    """Gradients are small whole multiples of six, so their mean over up to three ranks is exact."""
    batch = 6.0 * torch.randint(9, (4, 8), generator=torch.Generator().manual_seed(step))
    model(batch).sum().backward()
    optim.step()
    optim.zero_grad()


def tell(folder, name, **news):
    (draft := folder / f"draft-{os.getpid()}").write_text(json.dumps(news))
    draft.rename(folder / f"{name}-{dist.get_rank()}.json")


def main(folder, root, replicas, *starts):
    """Each of `starts` is a number of ranks. With a `+` behind it, all but the last rank go on into a third save."""
    exchange.UNREACHABLE_AFTER = 2
    liveness.KEEPALIVE, liveness.CONNECT_TIMEOUT = dict.fromkeys(liveness.KEEPALIVE, 1), 2
    restarts.init_process_group("gloo")
    folder, rank, size, state = Path(folder), dist.get_rank(), dist.get_world_size(), build()
    model = DistributedDataParallel(state["model"])
    with tk.Checkpointer(root, state, keep=1, rng=False, replicas=int(replicas), timeout=3600) as ckpt:
        first = ckpt.restore().step
        start = starts[first // 2]
        if size != int(start.rstrip("+")):
            # Another node is on its way.
            time.sleep(3600)
        for step in (first + 1, first + 2):
            train(model, state["optim"], step)
            ckpt.save(step).result()
        news = {"pid": os.getpid(), "node": Path.cwd().name, "weights": state["model"].weight.tolist()}
        news |= {"count": int(os.environ["TORCHELASTIC_RESTART_COUNT"]), "port": os.environ["MASTER_PORT"]}
        tell(folder, f"start-{first // 2}", **news)
        if first // 2 == len(starts) - 1:
            return
        time.sleep(3600 * (rank == size - 1 or not start.endswith("+")))
        try:
            ckpt.save(first + 3)
        except tk.RankError as error:
            tell(folder, f"error-{first // 2}", text=str(error))
            raise


if __name__ == "__main__":
    main(*sys.argv[1:])
    dist.destroy_process_group()
