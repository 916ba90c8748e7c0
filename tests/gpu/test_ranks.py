"""Two ranks, each with a GPU of its own, in a group that refuses CPU tensors as NCCL does."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tensorkeep as tk
from tests.gpu.device import (
    DEVICE,
    IS_SIMULATED,
    assert_never_blocked,
    busy,
    counted,
    lag,
    local,
    make_model,
    settle,
    slow_copies,
    train,
    two_devices,
)
from tests.launch import launch, outcome
from tests.roots import held_up, steps
from tests.simgpu import control
from tests.training import assert_same, frozen

pytestmark = two_devices


def join():
    torch.accelerator.set_device_index(dist.get_rank())
    slow_copies(0.001)
    return dist.new_group(backend=f"{DEVICE}:gloo" if IS_SIMULATED else dist.get_default_backend_for_device(DEVICE))


def replicated(seed):
    group, model = join(), make_model(seed)
    model.register_buffer("same", torch.arange(5, device=DEVICE))
    model.spread = nn.Parameter(torch.ones(8, 4, 3, 3, device=DEVICE).permute(0, 2, 3, 1), requires_grad=False)
    model = DistributedDataParallel(model, process_group=group)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}


def sharded(seed):
    mesh, model = DeviceMesh.from_group(join(), DEVICE), make_model(seed)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}


def resumes_without_a_wait(make, root):
    state = make(0)
    torch.manual_seed(dist.get_rank())
    with tk.Checkpointer(root, train(state)) as ckpt:
        ckpt.save(1).result()
        train(state)
        settle()
        with counted() as counts:
            with busy():
                ckpt.save(2)
            ckpt.wait()
    assert_never_blocked(counts)
    train(state)
    with tk.Checkpointer(root, other := make(1)) as ckpt:
        assert ckpt.restore().inexact == []
    assert_same(local(train(other)), local(state))


def ddp_with_batch_norm_resumes_and_never_waits(folder):
    resumes_without_a_wait(replicated, folder / "ddp")


def fsdp_with_a_fused_optimizer_resumes_and_never_waits(folder):
    resumes_without_a_wait(sharded, folder / "fsdp")


def only_buffers_that_differ_are_per_rank(folder):
    join()
    for size in (4, 3 << 20):
        root = folder / f"buffers{size}"
        state = {"same": torch.ones(size, device=DEVICE), "own": torch.zeros(4, device=DEVICE)}
        lag()
        state["own"][-1:] += dist.get_rank()
        tk.save(state, root)
        live = {name: torch.full_like(tensor, 7) for name, tensor in state.items()}
        tk.restore(live, root)
        assert_same(live, state)
        with warnings.catch_warnings(action="ignore"):
            assert tk.restore(live, root, group="self").inexact == ["own"]


def replicas_that_differ_fail_the_save(folder):
    join()
    state = {"model": make_model()}
    with tk.Checkpointer(folder / "drift", state) as ckpt:
        ckpt.save(1).result()
        lag()
        state["model"][0].weight.data[77] += dist.get_rank()
        with pytest.raises(tk.RankError, match=r"differ: model/0.weight \(rank 0 and rank 1\)"):
            ckpt.save(2).result()
    assert steps(folder / "drift") == [1]


def a_rank_on_the_cpu_has_the_same_replicas(folder):
    join()
    model = make_model(device=DEVICE if dist.get_rank() else "cpu")
    tk.save({"model": model}, folder / "mixed")
    assert tk.restore({"model": model}, folder / "mixed", group="self").inexact == []


def no_context_is_on_the_other_ranks_gpu(folder):
    if IS_SIMULATED:
        assert [control.call("has_context", index) for index in (0, 1)] == [dist.get_rank() == 0, dist.get_rank() == 1]
    elif DEVICE == "cuda":
        assert not torch._C._cuda_hasPrimaryContext(1 - dist.get_rank())


def ranks_whose_streams_are_stuck_are_rescued(folder):
    for make in (replicated, sharded):
        state = train(make(0))
        ckpt = tk.Checkpointer(folder / f"rescue-{make.__name__}", state, rescue=True)
        ckpt.maybe_save(1)
        settle()
        wanted = frozen(local(state))
        with busy(), pytest.raises(ZeroDivisionError), ckpt:
            raise ZeroDivisionError
        tk.restore(other := make(1), folder / f"rescue-{make.__name__}")
        assert_same(local(other), wanted)


def a_device_that_fails_is_news_to_the_other_rank(folder):
    """Last, since the device stays broken."""
    state = train(replicated(0))
    with tk.Checkpointer(folder / "broken", state, timeout=30) as ckpt:
        with held_up():
            saving = ckpt.save(1)
            if dist.get_rank():
                control.call("break")
        with pytest.raises(RuntimeError if dist.get_rank() else tk.RankError, match="illegal memory access"):
            saving.result()


CASES = [
    ddp_with_batch_norm_resumes_and_never_waits,
    fsdp_with_a_fused_optimizer_resumes_and_never_waits,
    only_buffers_that_differ_are_per_rank,
    replicas_that_differ_fail_the_save,
    a_rank_on_the_cpu_has_the_same_replicas,
    ranks_whose_streams_are_stuck_are_rescued,
    no_context_is_on_the_other_ranks_gpu,
    *[a_device_that_fails_is_news_to_the_other_rank] * IS_SIMULATED,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, CASES, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_two_ranks(case, results):
    outcome(results[case])
