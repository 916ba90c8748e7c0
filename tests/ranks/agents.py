"""Real torchrun agents that run `elastic.py`, each in a folder of its own."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch.distributed as dist

from tests.ranks import elastic
from tests.versions import LIBUV

REPOSITORY = Path(__file__).parents[2]
PATIENCE = 300


class Agents:
    """The rendezvous of the agents is served here, so that it outlives any of them."""

    def __init__(self, folder, nodes, arguments, host="127.0.0.1", **environment):
        self.folder, self._nodes, self._arguments, self._host = folder, nodes, arguments, host
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach(), use_libuv=LIBUV
        )
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
        self._environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        self._environment |= environment
        self.running = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.running):
            self.kill(name)

    def start(self, name, address="127.0.0.1", prefix=()):
        settings = "is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", f"--nnodes={self._nodes}"]
        command += ["--max-restarts=5", "--rdzv-backend=c10d", f"--rdzv-endpoint={self._host}:{self._store.port}"]
        command += [f"--rdzv-conf={settings}", f"--local-addr={address}", "-m", elastic.__name__, self.folder]
        (self.folder / name).mkdir()
        with (self.folder / "log").open("a") as log:
            self.running[name] = subprocess.Popen(
                [*command, *self._arguments], cwd=self.folder / name, env=self._environment, stdout=log, stderr=log
            )

    def kill(self, name):
        agent = self.running.pop(name)
        with suppress(psutil.NoSuchProcess):
            for process in [found := psutil.Process(agent.pid), *found.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        agent.wait()

    def hear(self, name, ranks):
        """What these ranks tell."""
        files, deadline = [self.folder / f"{name}-{rank}.json" for rank in ranks], time.monotonic() + PATIENCE
        while not all(file.exists() for file in files):
            has_failed = any(agent.poll() for agent in self.running.values())
            assert time.monotonic() < deadline and not has_failed, (self.folder / "log").read_text()
            time.sleep(0.05)
        return [json.loads(file.read_text()) for file in files]

    def finish(self):
        codes = [self.running[name].wait(PATIENCE) for name in self.running]
        self.running.clear()
        assert not any(codes), (self.folder / "log").read_text()


def undisturbed(steps):
    state = elastic.build()
    for step in range(1, steps + 1):
        elastic.train(state["model"], state["optim"], step)
    return state["model"].weight.tolist()
