"""What ranks share and what each keeps for itself."""

import json
import os
import random
import signal
import time
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import nn
from torch.distributed.checkpoint.planner_helpers import _create_chunk_from_dtensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep.cli import app
from tensorkeep.state import sharded
from tests.launch import launch, outcome
from tests.ranks import layouts
from tests.training import assert_same, frozen, make_state, train


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def own_state(seed):
    state = make_state(width=128)
    state["model"] = DistributedDataParallel(state["model"], broadcast_buffers=False)
    sampler = DistributedSampler(range(48), seed=3)
    data = DataLoader(TensorDataset(torch.arange(48)), batch_size=2, sampler=sampler)
    for seeded in (random.seed, np.random.seed, torch.manual_seed):
        seeded(seed + dist.get_rank())
    return state | {"data": tk.resumable(data), "seen": [], "counts": {}, "total": torch.zeros(2)}


def run(state, ckpt, stop_after=None):
    for (batch,) in state["data"]:
        train(state)
        state["seen"] += batch.tolist()
        state["counts"][int(batch[0])] = draws()
        state["total"] += batch
        if len(state["seen"]) == stop_after:
            ckpt.save(1)


def each_rank_resumes_its_own_generators_buffers_values_and_position(folder):
    first = own_state(10)
    with tk.Checkpointer(folder / "own", first) as ckpt:
        run(first, ckpt, stop_after=8)
    second = own_state(20)
    with tk.Checkpointer(folder / "own", second) as ckpt:
        assert ckpt.restore().inexact == []
        run(second, ckpt)
    assert_same(frozen(second | {"data": None}), frozen(first | {"data": None}))
    torch.save(first["seen"][:8], folder / f"seen-{dist.get_rank()}.pt")


def other_ranks_finish_the_pass_with_distinct_streams(folder):
    state = own_state(0)
    with tk.Checkpointer(folder / "own", state) as ckpt, pytest.warns(match="bit for bit"):
        inexact = ckpt.restore().inexact
    assert {"seen", "counts", "total", "model/1.running_mean", "rng"} <= set(inexact)
    assert not [path for path in inexact if "weight" in path or path.startswith(("sched", "data/"))]
    assert state["seen"] == torch.load(folder / "seen-0.pt")
    first_draws = draws()
    rest = [int(index) for (batch,) in state["data"] for index in batch]
    everyone = [None] * 4
    dist.all_gather_object(everyone, (rest, first_draws))
    before = [index for rank in range(2) for index in torch.load(folder / f"seen-{rank}.pt")]
    assert sorted(before + [index for indices, _ in everyone for index in indices]) == list(range(48))
    assert len({number for _, numbers in everyone for number in numbers}) == 12


def per_rank_modules_and_optimizers_stay_apart(folder):
    def make(seed):
        inner = train(make_state(seed + dist.get_rank()), 1 + dist.get_rank())
        return inner, {name: tk.PerRank(entry) for name, entry in inner.items()}

    (first, marked), (second, fresh) = make(0), make(50)
    with pytest.raises(tk.RankError, match=r"model/0\.weight \(rank 0 and rank 1\).*tk\.PerRank"):
        tk.save(first, folder / "per-rank")
    tk.save(marked, folder / "per-rank")
    tk.restore(fresh, folder / "per-rank")
    assert_same(frozen(second), frozen(first))
    assert_same(tk.load(folder / "per-rank")["model"]["0.bias"], make_bias_of_rank_0())


def diff_looks_at_what_each_rank_has_of_its_own(folder):
    rank = dist.get_rank()
    for name, more in (("before", 0), ("after", 1)):
        state = {"own": tk.PerRank(torch.full((2,), rank + more * (rank == 2))), "count": rank + more * (rank == 3)}
        tk.save(state, folder / name)
    same, other = (
        CliRunner().invoke(app, ["diff", str(folder / "before"), str(folder / name), "--json"])
        for name in ("before", "after")
    )
    assert (same.exit_code, other.exit_code) == (0, 1)
    assert [change["path"] for change in json.loads(other.stdout)["changes"]] == ["own (rank 2)", "count (rank 3)"]


def make_bias_of_rank_0():
    return train(make_state(0))["model"][0].bias.detach()


def sparse_gradients_resume(folder):
    def make(seed):
        torch.manual_seed(seed)
        model = DistributedDataParallel(nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1)))
        return {"model": model, "optim": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(state, offset):
        state["optim"].zero_grad()
        state["model"](torch.tensor([offset, 3 + dist.get_rank()])).sum().backward()
        state["optim"].step()
        return state

    first, second = step(step(make(0), 0), 1), make(1)
    tk.save(first, folder / "sparse")
    tk.restore(second, folder / "sparse")
    assert_same(frozen(step(second, 7)), frozen(step(first, 7)))


def rank_0s_path_counts_for_an_oss_made_from_existing_groups(folder):
    torch.manual_seed(0)
    net = layouts.Net()
    groups = [
        {"params": [*net.first.parameters()], "lr": 0.5},
        {"params": [*net.second.parameters(), *net.head.parameters()]},
    ]
    made = torch.optim.Adam(groups, lr=0.01)
    optim = OSS(made.param_groups, type(made), **made.defaults)
    state = layouts.train({"model": ShardedDataParallel(net, optim, reduce_buffer_size=0), "optim": optim}, 2)
    saved = tk.save(state, folder / f"oss-{dist.get_rank()}")
    assert saved.path == str(folder / "oss-0")
    assert not (folder / "oss-1").exists()
    fresh = layouts.Net()
    groups = [
        {"params": [*fresh.first.parameters()]},
        {"params": [*fresh.second.parameters(), *fresh.head.parameters()]},
    ]
    alone = {"model": fresh, "optim": torch.optim.Adam(groups)}
    tk.restore(alone, saved, group="self")
    assert len(alone["optim"].state) == 10
    assert [group["lr"] for group in alone["optim"].param_groups] == [0.5, 0.01]
    assert_same(layouts.whole(alone), layouts.whole(state))


def replicated_data_is_spread_evenly(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9001, 256), *(nn.Linear(256, 256) for _ in range(6)))
    saved = tk.save({"model": model}, folder / "spread")
    sizes = Counter()
    for file in (folder / "spread").glob("*.safetensors"):
        sizes[file.name.split("-")[1]] += file.stat().st_size
    assert len(sizes) == dist.get_world_size()
    assert max(sizes.values()) < 1.15 * min(sizes.values())
    assert_same(tk.load(saved)["model"], model.state_dict())


def subgroups_and_single_ranks_save_on_their_own(folder):
    rank = dist.get_rank()
    halves = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    state, fresh = {"rank": rank, "half": torch.full((3,), rank % 2)}, {"rank": None}
    with tk.Checkpointer(folder / f"half-{rank % 2}", state, group=halves[rank % 2]) as ckpt:
        assert len(os.listdir(ckpt.save(5).result())) == 4
    tk.restore(fresh, folder / f"half-{rank % 2}", group=halves[rank % 2])
    assert fresh == {"rank": rank}
    with pytest.raises(tk.RankError, match="not in the group"):
        tk.save(state, folder / "outside", group=halves[1 - rank % 2])
    shards = layouts.build(layouts.fsdp2, 0)
    if rank == 1:
        assert tk.save(state, folder / "alone", group="self")["rank"] == 1
        with pytest.raises(tk.UnsupportedError, match=r"sharded over ranks that take no part.* Call it on all of them"):
            tk.save(shards, folder / "part", group="self")
    tk.restore(other := layouts.build(layouts.fsdp2, 1), tk.save(shards, folder / "part"))
    assert_same(layouts.whole(other), layouts.whole(shards))


def saves_with_random_delays_are_each_committed_once(folder):
    delays, state = random.Random(dist.get_rank()), {"own": tk.PerRank(torch.zeros(4))}
    with tk.Checkpointer(folder / "delays", state) as ckpt:
        for step in range(20):
            time.sleep(delays.random() / 50)
            state["own"].obj.fill_(step + dist.get_rank())
            future = ckpt.save(step)
            if delays.random() < 0.5:
                assert len([name for name in os.listdir(future.result()) if name.endswith(".index")]) == 4
    listed = tk.checkpoints(folder / "delays")
    assert [(c.step, c._reader.manifest.sequence) for c in listed] == [(step, step + 1) for step in range(20)]
    for checkpoint in listed[::6]:
        tk.restore(state, checkpoint)
        assert state["own"].obj.tolist() == [checkpoint.step + dist.get_rank()] * 4


def a_structure_that_changes_on_one_rank_is_planned_anew(folder):
    state = {"shared": nn.Parameter(torch.ones(3))}
    with tk.Checkpointer(folder / "changing", state) as ckpt:
        ckpt.save(1)
        if dist.get_rank() == 1:
            ckpt.register(extra=torch.arange(3), big=bytes(9_000_000))
        assert set(ckpt.save(2).result().keys()) == {"shared", "extra", "big"}


def saves_leave_no_keys_in_the_rendezvous_store(folder):
    store = dist.distributed_c10d._get_default_store()
    tk.save({"x": 0}, folder / "keys")
    dist.barrier()
    before = store.num_keys()
    dist.barrier()
    for _ in range(3):
        tk.restore({"x": 1}, tk.save({"x": 0}, folder / "keys"))
    dist.barrier()
    assert store.num_keys() <= before


def a_timer_fires_at_the_same_steps_on_all_ranks(folder):
    saved, step = [], 0
    with tk.Checkpointer(folder / "timer", {"x": 0}, every="0.05s") as ckpt:
        while len(saved) < 3:
            step += 1
            time.sleep(0.002 * (1 + dist.get_rank()))
            if ckpt.maybe_save(step):
                saved.append(step)
    assert [checkpoint.step for checkpoint in tk.checkpoints(folder / "timer")] == saved


def a_signal_to_one_rank_stops_all_at_one_step(folder):
    with pytest.raises(tk.Preempted) as stop, tk.Checkpointer(folder / "signal", {"x": 0}, every=10**6) as ckpt:
        for step in range(1, 1000):
            dist.all_reduce(torch.zeros(1))
            if step == 20 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            ckpt.maybe_save(step)
    assert [checkpoint.step for checkpoint in tk.checkpoints(folder / "signal")] == [step] == [stop.value.step]


def boxes_are_those_that_dcp_finds(folder):
    grid, checked = layouts.mesh(2, 2, names=("dp", "tp")), 0
    choices = [Replicate(), Shard(0), Shard(1)]
    tensors = [*layouts.build(layouts.fsdp2_over_tensor_parallel, 0)["model"].parameters()]
    for shape in [(7, 5), (1, 3), (8, 1)]:
        full = torch.arange(shape[0] * shape[1]).view(shape)
        tensors += [distribute_tensor(full, grid, [a, b]) for a in choices for b in choices]
    for tensor in tensors:
        theirs, full = _create_chunk_from_dtensor(tensor), tensor.full_tensor()
        shards = sharded.of_dtensor(tensor, "x").shards
        assert len(shards) == bool(theirs.sizes.numel())
        for box, part in shards:
            assert (box.offset, box.size) == (theirs.offsets, theirs.sizes)
            assert torch.equal(part, full[tuple(slice(o, o + n) for o, n in zip(box.offset, box.size, strict=True))])
            checked += 1
    assert checked > 20
    with pytest.raises(tk.UnsupportedError, match="Partial"):
        tk.save({"x": DTensor.from_local(torch.ones(2), grid, [Partial(), Shard(0)])}, folder / "partial")


def dtensors_that_differ_between_submeshes_are_refused(folder):
    local = torch.full((2,), float(dist.get_rank()))
    tensor = DTensor.from_local(local, layouts.mesh(2, 2, names=("dp", "tp"))["tp"], [Shard(0)])
    with pytest.raises(tk.RankError, match="rank 0 and rank 2"):
        tk.save({"expert": tensor}, folder / "experts")


def a_sharded_model_built_on_meta_gets_only_its_shards(folder):
    state = layouts.train(layouts.build(layouts.fsdp2, 0), 1)
    tk.save(state, folder / "meta")
    with torch.device("meta"):
        net = layouts.Net()
    fresh = layouts.fsdp2(net)
    tk.restore(fresh, folder / "meta")
    assert net.first.up.weight.to_local().untyped_storage().nbytes() == 12 * 7 * 4 // dist.get_world_size()
    assert_same(layouts.whole(layouts.train(fresh, 2)), layouts.whole(layouts.train(state, 2)))


def nan_on_one_rank_marks_the_checkpoint(folder):
    state = layouts.build(layouts.fsdp2, 0)
    with tk.Checkpointer(folder / "nan", state, keep=1) as ckpt, warnings.catch_warnings(action="ignore"):
        ckpt.save(1)
        if dist.get_rank() == 1:
            state["model"].first.up.weight._local_tensor.data[0, 0] = float("nan")
        ckpt.save(2)
        assert ckpt.restore().step == 1


CASES = {
    2: [
        each_rank_resumes_its_own_generators_buffers_values_and_position,
        per_rank_modules_and_optimizers_stay_apart,
        sparse_gradients_resume,
        rank_0s_path_counts_for_an_oss_made_from_existing_groups,
        a_structure_that_changes_on_one_rank_is_planned_anew,
        saves_leave_no_keys_in_the_rendezvous_store,
        a_timer_fires_at_the_same_steps_on_all_ranks,
        a_sharded_model_built_on_meta_gets_only_its_shards,
        nan_on_one_rank_marks_the_checkpoint,
    ],
    4: [
        diff_looks_at_what_each_rank_has_of_its_own,
        other_ranks_finish_the_pass_with_distinct_streams,
        replicated_data_is_spread_evenly,
        subgroups_and_single_ranks_save_on_their_own,
        saves_with_random_delays_are_each_committed_once,
        a_signal_to_one_rank_stops_all_at_one_step,
        boxes_are_those_that_dcp_finds,
        dtensors_that_differ_between_submeshes_are_refused,
    ],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    return launch(2, CASES[2], folder) | launch(4, CASES[4], folder)


@pytest.mark.parametrize("case", [case.__name__ for cases in CASES.values() for case in cases])
def test_on_real_ranks(results, case):
    outcome(results[case])
