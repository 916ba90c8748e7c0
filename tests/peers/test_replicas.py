import os
import shutil
import signal
import time

import pytest
import torch

import tensorkeep as tk
from tensorkeep.format.manifest import Manifest, Seal, index_name
from tensorkeep.peers.replicas import cluster, nodes
from tensorkeep.wire.event_log import has_died
from tests.children import PATIENCE
from tests.peers.nodes import torchrun
from tests.peers.replica_cases import CASES
from tests.roots import fill, resumed
from tests.training import assert_same


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    return folder, torchrun([folder / name for name in "xyz"], "tests.peers.replica_cases", folder)[1]


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_three_nodes(three_nodes, name):
    folder, printed = three_nodes
    outcomes = [file.read_text() for file in folder.glob(f"{name}-*")]
    assert outcomes == ["passed"] * 3, "\n".join(outcomes) or printed


def test_a_killed_job_goes_on_bit_for_bit_without_rank_0s_disk(tmp_path):
    def end(start, rank):
        return torch.load(tmp_path / f"end-{start}-{rank}.pt")

    try:
        codes, printed = torchrun([tmp_path / "a", tmp_path / "b"], "tests.peers.training")
        assert all(codes) and len(list(tmp_path.glob("worker-*"))) == 2, printed
        deadline = time.monotonic() + PATIENCE
        while not all(has_died(int((tmp_path / f"helpers-0-{rank}").read_text())) for rank in (0, 1)):
            assert time.monotonic() < deadline, "a helper has outlived its rank"
            time.sleep(0.05)
    finally:
        for file in tmp_path.glob("worker-*"):
            os.kill(int(file.read_text()), signal.SIGKILL)
    shutil.rmtree(tmp_path / end(0, 0)[0])
    disks = [tmp_path / "new", tmp_path / end(0, 1)[0]]

    codes, printed = torchrun(disks, "tests.peers.training")

    assert codes == [0, 0], printed
    for rank in (0, 1):
        assert_same(end(3, rank)[1], end(0, rank)[1])
        assert sorted(os.listdir(disks[rank] / "run")) == ["checkpoint_5", "checkpoint_6"]


def test_one_process_is_told_that_it_has_no_copies_and_saves(root):
    with pytest.warns(UserWarning, match="makes no copies"):
        fill(root, [1, 2], replicas=1)
    assert resumed(root) == 2


@pytest.mark.parametrize("count", [-1, 1.5, True, "1", None])
def test_a_count_that_is_no_count_is_refused(root, count):
    with pytest.raises(ValueError, match="replicas"):
        tk.Checkpointer(root, {}, replicas=count)


def test_a_root_that_is_no_folder_is_refused():
    with pytest.raises(ValueError, match="own disk"):
        tk.Checkpointer("tk://127.0.0.1:1", {}, replicas=1)


@pytest.mark.parametrize(
    ("held", "homes", "replicas", "wanted"),
    [
        ([[0, 1], [2, 3]], [0, 0, 1, 1], 1, {1: {0: 0, 1: 0}, 0: {2: 1, 3: 1}}),
        ([[0, 2], [], [1, 2]], [0, 1, 2], 1, {1: {0: 0, 1: 2}}),
        ([[1, 2], [0, 2], [0, 1]], [0, 1, 2], 1, {}),
        ([[0, 1, 2], []], [0, 1], 5, {1: {0: 0, 1: 0, 2: 0}}),
    ],
)
def test_only_the_copies_that_are_lacking_are_made(held, homes, replicas, wanted):
    seals = [Seal(0, "0" * 32)] * len(set().union(*held))
    described = Manifest(attempt="0" * 16, sequence=1, created=0, step=1, tag=None, metrics={}, indexes=seals)
    files = [{index_name(described.attempt, rank) for rank in ranks} for ranks in held]
    assert cluster.plan(described, files, homes, replicas) == wanted


def test_a_master_whose_name_is_loopback_listens_where_the_others_can_reach_it():
    routes = {"192.0.2.2": "192.0.2.1"}
    assert nodes.choose_host("127.0.1.1", ["127.0.1.1", "192.0.2.2"], routes.get) == "192.0.2.1"
    assert nodes.choose_host("192.0.2.2", ["127.0.1.1", "192.0.2.2"], routes.get) == "192.0.2.2"
    with pytest.raises(tk.StorageError, match="MASTER_ADDR"):
        nodes.choose_host("127.0.0.1", ["127.0.0.1", None], routes.get)
