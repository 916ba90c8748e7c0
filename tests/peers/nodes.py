"""Real `torchrun` nodes on this machine, each in a working directory of its own. They meet through files."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist

REPOSITORY = Path(__file__).parents[2]


def torchrun(folders, module, *arguments, ranks_per_node=1):
    """One node in each folder, in that order. Returns their exit codes, and all that they printed."""
    exchange = folders[0].parent / f"exchange-{time.monotonic_ns()}"
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(folders)}", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks_per_node}", "--rdzv-backend=c10d", f"--rdzv-endpoint={exchange}"]
    command += ["--rdzv-conf=store_type=file,keep_alive_interval=60", "-m", module, *map(str, arguments)]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)])),
        # That store would listen on every interface.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "RANKS_MEET_AT": f"file://{exchange}-ranks",
    }
    agents, printed = [], Path(f"{exchange}.log")
    with printed.open("a") as log:
        try:
            for folder in folders:
                folder.mkdir(exist_ok=True)
                agents.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
            return [agent.wait(550) for agent in agents], printed.read_text()
        finally:
            for agent in agents:
                agent.terminate()


def join():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["RANKS_MEET_AT"], rank=rank, world_size=size)
    return rank
