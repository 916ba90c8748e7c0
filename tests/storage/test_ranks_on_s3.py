"""Two ranks on one s3:// root, each through a proxy of its own. One launch runs every case."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorkeep as tk
from tests.minio import Server
from tests.storage.proxy import LISTING, PART, proxied


def whole():
    return torch.arange(7_000_000, dtype=torch.int32).reshape(7, -1)


def outcome(call):
    try:
        return call()
    except tk.CheckpointError as error:
        return ["StorageError" if isinstance(error, tk.StorageError) else type(error).__name__, str(error)]


def run_rank(rank, exchange, root, proxy):
    dist.init_process_group("gloo", f"file://{exchange}", rank=rank, world_size=2)
    weight = distribute_tensor(whole(), init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None)
    state = {"weight": weight, "own": [rank]}
    shard = weight.to_local().clone()
    seen = {}

    def checkpointer():
        proxy.heal()
        proxy.requests.clear()
        return tk.Checkpointer(root, state, keep=1, storage_options=proxy.options, timeout=120)

    with checkpointer() as ckpt:
        for step in (1, 2):
            ckpt.save(step)
    seen["listed in saves"] = len(proxy.seen(LISTING))

    weight.to_local().zero_()
    state["own"] = []
    with checkpointer() as ckpt:
        proxy.spoil(LISTING, "busy", times=3)
        seen["restored"] = [ckpt.restore().step, torch.equal(weight.to_local(), shard), state["own"]]
        seen["listed in restore"] = len(proxy.seen(LISTING))
        seen["share read"] = sum(request.received for request in proxy.requests) / shard.nbytes

        if rank == 1:
            proxy.spoil(PART, "busy")
        weight.to_local().neg_()
        ckpt.save(3)
        seen["failed upload"] = outcome(ckpt.wait)

    with checkpointer() as ckpt:
        proxy.spoil(LISTING, "busy")
        seen["failed listing"] = outcome(lambda: ckpt.restore().step)
    dist.destroy_process_group()
    return seen


@pytest.fixture(scope="module")
def root(minio):
    return minio.new_root()


@pytest.fixture(scope="module")
def ranks(minio, root, tmp_path_factory):
    """What each rank saw, by case."""
    folder = tmp_path_factory.mktemp("ranks")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(rank), folder, root, str(minio.port)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    seen = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {case: [own[case] for own in seen] for case in seen[0]}


def test_each_rank_gets_its_own_back_and_reads_little_else(ranks):
    assert ranks["restored"] == [[2, True, [0]], [2, True, [1]]]
    assert all(1 <= share < 1.1 for share in ranks["share read"])


@pytest.mark.parametrize("case", ["listed in saves", "listed in restore"])
def test_only_the_first_rank_lists(ranks, case):
    assert [count > 0 for count in ranks[case]] == [True, False]


@pytest.mark.parametrize(("case", "culprit"), [("failed upload", 1), ("failed listing", 0)])
def test_one_ranks_lasting_fault_is_every_ranks_error(ranks, case, culprit):
    assert all(kind == "StorageError" and "503" in text for kind, text in ranks[case])
    assert f"rank {culprit}" in ranks[case][1 - culprit][1]


def test_one_process_loads_what_two_ranks_saved(ranks, root, minio):
    assert [found.step for found in tk.checkpoints(root, storage_options=minio.options)] == [2]
    assert torch.equal(tk.load(root, storage_options=minio.options)["weight"], whole())


if __name__ == "__main__":
    number, place, address, port = sys.argv[1:]
    with proxied(Server(int(port), Path(place))) as own_proxy:
        found = run_rank(int(number), f"{place}/exchange", address, own_proxy)
    Path(place, f"{number}.json").write_text(json.dumps(found))
