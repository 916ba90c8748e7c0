"""A dead rank is known at once, and a slow one is waited for. No case can end by its timeout."""

import ctypes
import os
import signal
import socket
import threading
import time

import msgspec
import psutil
import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.ranks import hosts, liveness
from tensorkeep.ranks.group import Ranks
from tensorkeep.storage.files import LocalWriter
from tests.launch import launch, outcome

NEVER = 3600


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def ranks_that_are_stopped_or_hold_the_gil_are_waited_for(folder):
    # A machine that was as silent as these ranks would be given up after 2.2 s.
    liveness.KEEPALIVE, liveness.CONNECT_TIMEOUT = dict.fromkeys(liveness.KEEPALIVE, 1), 0.2
    dist.all_gather_object(processes := [0] * 4, os.getpid())
    with tk.Checkpointer(folder / "slow", {"x": torch.ones(2)}, timeout=NEVER) as ckpt:
        ckpt.restore()
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(processes[2], signal.SIGSTOP)
            ctypes.PyDLL(None).sleep(3)
            os.kill(processes[2], signal.SIGCONT)
        ckpt.save(1).result()
        assert ckpt._ranks.dead() == set()
    ports = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert set(ports) == {"127.0.0.1"}


def a_survivor_leaves_with_its_own_error(folder):
    state, rank = {"own": tk.PerRank(torch.ones(9))}, dist.get_rank()
    watching = Ranks(timeout=NEVER)
    with pytest.raises(RuntimeError) as caught, tk.Checkpointer(folder / "killed", state, timeout=NEVER) as ckpt:
        ckpt.save(1).result()
        if rank in (1, 2):
            # As a loader's worker, it has inherited every socket. It lets go of gloo's, so that the collective breaks.
            if (worker := os.fork()) == 0:
                for connection in psutil.Process().net_connections():
                    if connection.raddr:
                        os.close(connection.fd)
                time.sleep(120)
                os._exit(0)
            (folder / f"worker-{worker}").touch()
            LocalWriter.finish = die
        state["own"].obj.fill_(2)
        ckpt.save(2)
        time.sleep(NEVER * (rank in (1, 2)))
        dist.recv(torch.zeros(1), 1)
    assert not isinstance(caught.value, tk.CheckpointError)
    assert "has ended" in caught.value.__notes__[0]
    assert [checkpoint.step for checkpoint in tk.checkpoints(folder / "killed")] == [1]

    # Rank 2's watcher has died with it.
    while watching.dead() != {1, 2}:
        time.sleep(0.05)
    with pytest.raises(tk.RankError, match="rank 1 has ended, rank 2 has ended"):
        tk.save(state, folder / "later", timeout=NEVER)
    with watching.among((3, 0)).exchange("roll call") as exchange:
        assert exchange.ask(rank, list) == [3, 0]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deaths")
    cases = [ranks_that_are_stopped_or_hold_the_gil_are_waited_for, a_survivor_leaves_with_its_own_error]
    try:
        return launch(4, cases, folder, timeout=100)
    finally:
        for file in folder.glob("worker-*"):
            os.kill(int(file.name.removeprefix("worker-")), signal.SIGKILL)


def test_ranks_that_are_stopped_or_hold_the_gil_are_waited_for(results):
    outcome(results["ranks_that_are_stopped_or_hold_the_gil_are_waited_for"])


def test_survivors_leave_with_their_own_error_and_know_all_the_dead(results):
    first, *killed, last = results["a_survivor_leaves_with_its_own_error"]
    assert not any(passed for passed, _ in killed)
    outcome([first, last])


@pytest.mark.parametrize(("host", "dead"), [("127.0.0.1", {1, 2}), ("127.0.0.2", {1})])
def test_a_refusal_by_another_host_that_was_never_reached_is_no_death(monkeypatch, host, dead):
    """A firewall refuses as a closed port does."""
    monkeypatch.setattr(hosts, "is_loopback", lambda _: False)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as first:
        closed.bind(("127.0.0.1", 0))
        watch = liveness.Watch(0, 3, "127.0.0.1", lambda _: None)
        ports = [("127.0.0.1", first.getsockname()[1]), (host, closed.getsockname()[1])]
        before = set(threading.enumerate())
        watch.begin([msgspec.msgpack.encode([*port, "another machine"]) for port in ports])
        with first.accept()[0]:
            first.close()
        while running := [t for t in set(threading.enumerate()) - before if t.name == "tensorkeep-watch"]:
            running[0].join()
    assert watch.dead.keys() == dead
