"""Ranks that hold different things, and restores of a part."""

import warnings

import pytest
import torch
import torch.distributed as dist
from fairscale.optim import OSS
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

import tensorkeep as tk
from tests.launch import launch, outcome
from tests.ranks import layouts
from tests.training import assert_same, frozen


def build(layout, seed):
    with warnings.catch_warnings(action="ignore"):
        return layouts.build(layout, seed)


def stages_with_schedules_and_entries_of_their_own_resume(folder):
    rank = dist.get_rank()

    def make(seed):
        state = build(layouts.pipeline, seed)
        optim = state["optim"]
        state["sched"] = lr_scheduler.StepLR(optim, 1, 0.5) if rank else lr_scheduler.CosineAnnealingLR(optim, 9)
        return state | ({"losses": []} if rank else {"tokens": torch.zeros(1)})

    def train(state, steps):
        stage = PipelineStage(state["model"], rank, 2, torch.device("cpu"))
        schedule, data = ScheduleGPipe(stage, 2, nn.functional.mse_loss), torch.Generator().manual_seed(steps)
        for _ in range(steps):
            state["optim"].zero_grad()
            if rank:
                schedule.step(target=torch.ones(4, 1), losses=(losses := []))
                state["losses"] += [loss.item() for loss in losses]
            else:
                schedule.step(torch.randn(4, 7, generator=data))
                state["tokens"] += 4
            state["optim"].step()
            state["sched"].step()
        return state

    first, second = train(make(0), 2), make(1)
    saved = tk.save(first, folder / "stages")
    restored = tk.restore(second, saved)
    assert (restored.missing, restored.unexpected, restored.inexact) == ([], [], [])
    assert_same(frozen(train(second, 3)), frozen(train(first, 3)))
    assert set(tk.load(saved)) == {"model", "optim", "sched", "losses", "tokens"}


def an_expert_that_got_no_gradient_gets_no_other_ranks_moments(folder):
    def make(seed):
        torch.manual_seed(seed + dist.get_rank())
        experts = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
        return {"experts": experts, "optim": torch.optim.Adam(experts.parameters())}

    def marked(state):
        return {name: tk.PerRank(entry) for name, entry in state.items()}

    first, second = make(0), make(10)
    first["experts"][dist.get_rank()](torch.ones(3)).sum().backward()
    first["optim"].step()
    tk.save(marked(first), folder / "experts")
    tk.restore(marked(second), folder / "experts")
    assert_same(frozen(second), frozen(first))
    if dist.get_rank() == 0:
        with pytest.warns(match="rank 0's"):
            tk.restore(marked(alone := make(20)), folder / "experts", group="self")
        assert_same(frozen(alone), frozen(first))


def a_rank_that_owns_no_parameter_follows_the_schedule(folder):
    def make(kind, seed):
        torch.manual_seed(seed)
        model = DistributedDataParallel(nn.Linear(7, 1, bias=False))
        optim = kind(model.parameters(), torch.optim.Adam, lr=0.1)
        return {"model": model, "optim": optim, "sched": lr_scheduler.StepLR(optim, 1, 0.5)}

    def train(state):
        for _ in range(2):
            layouts.train(state, 1)["sched"].step()
        return layouts.whole(state), state["optim"].param_groups[0]["lr"]

    for kind in (ZeroRedundancyOptimizer, OSS):
        first, second = make(kind, 0), make(kind, 1)
        train(first)
        tk.restore(second, tk.save(first, folder / "idle"))
        assert_same(train(second), train(first))


def parts_are_restored_into_every_layout(folder):
    source = layouts.train(build(layouts.fsdp2, 0), 1)
    saved, stored = tk.save({"net": source["model"]}, folder / "renamed"), layouts.whole(source)
    whole = tk.save(source, folder / "whole")
    kinds = layouts.fsdp2, layouts.fsdp1, layouts.fsdp1_original_parameters, layouts.oss, layouts.pipeline
    for layout in kinds:
        for path, options, is_taken in [
            (whole, {"only": "model/first.*"}, lambda path: path.startswith("model/first.")),
            (whole, {"skip": "model/head.*"}, lambda path: "head." not in path),
            (saved, {"rename": {"net": "model"}, "strict": False}, lambda path: path.startswith("model/")),
        ]:
            state = layouts.train(build(layout, 1), 1, seed=3)
            expected = {key: stored[key] if is_taken(key) else old for key, old in layouts.whole(state).items()}
            tk.restore(state, path, **options)
            assert_same(layouts.whole(state), expected, f"{layout.__name__} {options}: ")


def dicts_of_dtensors_are_filled_in_place(folder):
    def dicts(state):
        return dict(zip(("model", "optim"), get_state_dict(state["model"], state["optim"]), strict=True))

    first, second = layouts.train(build(layouts.fsdp2, 0), 2), build(layouts.tensor_parallel, 1)
    tk.restore(filled := dicts(second), tk.save(dicts(first), folder / "dicts"))
    set_state_dict(second["model"], second["optim"], model_state_dict=filled["model"], optim_state_dict=filled["optim"])
    assert_same(layouts.whole(second), layouts.whole(first))


def one_row_that_differs_between_replicas_is_found(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5000, 16), nn.Conv2d(300, 300, 3), nn.LayerNorm(1000))
    model.to(memory_format=torch.channels_last)
    for parameter in (model[0].weight, model[1].weight, model[2].bias):
        before = parameter.detach().clone()
        parameter.data[207] += dist.get_rank()
        with pytest.raises(tk.RankError, match=r"differ: model/\d\.\w+ \(rank 0 and rank 1\)\. If"):
            tk.save({"model": model}, folder / "row")
        parameter.data.copy_(before)


def flat_parameters_of_different_stages_under_one_name_are_refused(folder):
    own, _ = dist.new_subgroups(2)
    torch.manual_seed(dist.get_rank() // 2)
    stage = FullyShardedDataParallel(nn.Linear(4, 4), process_group=own, device_id=torch.device("cpu"))
    with pytest.raises(tk.RankError, match=r"model/weight \(rank 0 and rank 2\)"):
        tk.save({"model": stage}, folder / "same-names")


def uneven_fsdp2_over_tensor_parallel_restores_elsewhere(folder):
    grid = layouts.mesh(2, 2, names=("dp", "tp"))
    for hidden in (1, 3, 6, 7):
        torch.manual_seed(hidden)
        net = nn.Sequential(nn.Linear(3, hidden), nn.Linear(hidden, 5))
        expected = frozen({"model": net})
        parallelize_module(net, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(net, mesh=grid["dp"])
        assert_same(tk.load(tk.save({"model": net}, folder / "uneven")), expected)
        for parameter in net.parameters():
            parameter.to_local().data.zero_()
        tk.restore({"model": net}, folder / "uneven")
        assert_same(tk.load(tk.save({"model": net}, folder / "uneven-again")), expected)


def one_rank_grows_to_many_with_distinct_streams(folder):
    if dist.get_rank() == 0:
        with tk.Checkpointer(folder / "grown", layouts.train(build(layouts.plain, 0), 1), group="self") as ckpt:
            ckpt.save(1)
    dist.barrier()
    with tk.Checkpointer(folder / "grown", build(layouts.hsdp, 1)) as ckpt, pytest.warns(match="bit for bit"):
        assert ckpt.restore().inexact == ["rng"]
    dist.all_gather(draws := [torch.zeros(1) for _ in range(4)], torch.rand(1))
    assert len(torch.cat(draws).unique()) == 4


def shards_that_do_not_add_up_are_saved_with_a_group_that_has_them_all(folder):
    rank = dist.get_rank()
    state = {"w": tk.Sharded(torch.arange(4.0)[2 * rank :][:2], (4,), (2 * rank,))}
    with pytest.raises(tk.RankError, match="with a group that has them all"):
        tk.save(state, folder / f"half-{rank}", group="self")
    assert tk.save(state, folder / "whole")["w"].tolist() == [0, 1, 2, 3]


CASES = {
    2: [
        stages_with_schedules_and_entries_of_their_own_resume,
        an_expert_that_got_no_gradient_gets_no_other_ranks_moments,
        a_rank_that_owns_no_parameter_follows_the_schedule,
        parts_are_restored_into_every_layout,
        dicts_of_dtensors_are_filled_in_place,
        one_row_that_differs_between_replicas_is_found,
        shards_that_do_not_add_up_are_saved_with_a_group_that_has_them_all,
    ],
    4: [
        flat_parameters_of_different_stages_under_one_name_are_refused,
        uneven_fsdp2_over_tensor_parallel_restores_elsewhere,
        one_rank_grows_to_many_with_distinct_streams,
    ],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return launch(2, CASES[2], folder) | launch(4, CASES[4], folder)


@pytest.mark.parametrize("case", [case.__name__ for cases in CASES.values() for case in cases])
def test_on_real_ranks(results, case):
    outcome(results[case])
