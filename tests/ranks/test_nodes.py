"""Jobs of several torchrun agents, which form their groups as examples/restarts.py does."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks.agents import REPOSITORY, Agents, undisturbed

# Without it, torch's own agent waits in vain for the store's address when its node joins a running job.
ELASTIC = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def test_a_job_goes_on_in_the_same_store_after_a_worker_of_one_agent_fails(tmp_path):
    with Agents(tmp_path, "2", [tmp_path / "run", "0", "2", "2"]) as agents:
        agents.start("a")
        agents.start("b")
        first = agents.hear("start-0", [0, 1])
        os.kill(first[1]["pid"], signal.SIGKILL)
        last = agents.hear("start-1", [0, 1])
        agents.finish()
    assert [(rank["port"], rank["count"]) for rank in last] == [(first[0]["port"], 0), (first[0]["port"], 1)]
    assert [rank["weights"] for rank in last] == [undisturbed(4)] * 2


def test_a_job_goes_on_after_a_node_is_lost_and_after_a_node_joins(tmp_path):
    with Agents(tmp_path, "1:2", [tmp_path / "run", "0", "2+", "1", "2"], **ELASTIC) as agents:
        agents.start("a")
        agents.start("b")
        agents.kill(agents.hear("start-0", [0, 1])[1]["node"])
        assert "rank 1 has ended" in agents.hear("error-0", [0])[0]["text"]
        agents.hear("start-1", [0])
        agents.start("c")
        last = agents.hear("start-2", [0, 1])
        agents.finish()
    assert last[0]["count"] != last[1]["count"]
    assert [rank["weights"] for rank in last] == [undisturbed(6)] * 2


_BRIDGE = (
    "ip link set lo up && ip link add name hub type bridge && ip addr add 192.0.2.9/24 dev hub && ip link set hub up"
)
_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c"]


def run_in_own_network(module, argument):
    """It has a bridge, and no way out."""
    probe = [*_OWN_NETWORK, f"{_BRIDGE} && ip link add name v0 type veth peer name v1"]
    if (
        not (shutil.which("unshare") and shutil.which("nsenter"))
        or subprocess.run(probe, capture_output=True).returncode
    ):
        pytest.skip("this machine makes no network namespaces with a bridge and veth pairs")
    command = [*_OWN_NETWORK, f'{_BRIDGE} && exec "$@"', "-", sys.executable, "-m", module, argument]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr


def test_ranks_that_could_not_be_reached_take_part_again_once_they_can(tmp_path):
    run_in_own_network("tests.ranks.outage", tmp_path / "store")


def test_replicas_in_network_namespaces_outlive_a_node_that_falls_silent(tmp_path):
    run_in_own_network(__name__, tmp_path)


def _plug_in(number):
    """A new network namespace on the bridge. Returns the process that holds it until its input ends."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    outside = f"ip link add name port{number} type veth peer name eth0 netns {holder.pid}"
    subprocess.run(f"{outside} && ip link set port{number} master hub up", shell=True, check=True)
    inside = f"ip link set lo up && ip addr add 192.0.2.{number}/24 dev eth0 && ip link set eth0 up"
    subprocess.run([*_within(holder), "sh", "-c", inside], check=True)
    return holder


def _within(holder):
    return ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


def _lose_a_node(folder):
    holders = {number: _plug_in(number) for number in (1, 2, 3)}
    with Agents(folder, "2:3", ["run", "1", "3+", "2"], "192.0.2.9", GLOO_SOCKET_IFNAME="eth0", **ELASTIC) as agents:
        for number, holder in holders.items():
            agents.start(str(number), f"192.0.2.{number}", _within(holder))
        lost = agents.hear("start-0", range(3))[2]["node"]
        assert not list((folder / "1/run/checkpoint_2").glob("*-1.index")), "every node has every file"

        # No reset tells of its end.
        subprocess.run(["ip", "link", "set", f"port{lost}", "nomaster"], check=True)
        agents.kill(lost)
        shutil.rmtree(folder / lost)
        assert "rank 2 cannot be reached" in agents.hear("error-0", [1])[0]["text"]

        last = agents.hear("start-1", range(2))
        agents.finish()
    assert [rank["weights"] for rank in last] == [undisturbed(4)] * 2


if __name__ == "__main__":
    _lose_a_node(Path(sys.argv[1]))
