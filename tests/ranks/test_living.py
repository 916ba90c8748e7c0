"""`stats`, the warning of a dropped metric, and `tk.follow`, on a run of two ranks."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tests.launch import launch, outcome

SIZE = 1 << 19


def shard(value):
    return tk.Sharded(torch.full((SIZE,), float(value + dist.get_rank())), (2 * SIZE,), (SIZE * dist.get_rank(),))


def run(folder):
    ckpt = tk.Checkpointer(folder / "run", {"w": shard(10)}, every=100, keep=tk.Best("loss", "min"))
    with ckpt, warnings.catch_warnings(record=True, action="always") as caught:
        ckpt.save(1, metrics={"loss": 0.5})
        ckpt.maybe_save(2, metrics={"loss": 0.1})
    return ckpt.stats, sum("dropped" in str(warning.message) for warning in caught)


def evaluate(folder):
    checkpoint = next(tk.follow(folder / "run"))
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "run")
    dist.barrier()
    whole, part = torch.zeros(2 * SIZE), torch.zeros(SIZE)
    tk.restore({"w": whole}, checkpoint, group="self")
    tk.restore({"w": tk.Sharded(part, (2 * SIZE,), (SIZE * dist.get_rank(),))}, checkpoint)
    return whole.unique().tolist(), part.unique().tolist()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, [run, evaluate], tmp_path_factory.mktemp("living"))


def test_the_times_are_each_ranks_and_the_bytes_are_all_ranks(results):
    first, second = (stats for stats, _ in outcome(results["run"]))
    assert first.size == second.size == first.written == second.written > 8 * SIZE
    assert first.blocked != second.blocked


def test_only_the_leader_warns_of_a_dropped_metric(results):
    assert [count for _, count in outcome(results["run"])] == [1, 0]


def test_the_files_of_all_ranks_are_held(results):
    assert outcome(results["evaluate"]) == [([10, 11], [10]), ([10, 11], [11])]
