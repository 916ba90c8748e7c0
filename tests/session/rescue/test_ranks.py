"""What a lost rank takes with it. A rank that has turned its alarm off counts as lost, so none has to die."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import tensorkeep as tk
from tensorkeep.session import stuck
from tests.children import PATIENCE
from tests.launch import launch, outcome
from tests.roots import steps
from tests.session.rescue.parts import Boom, failing, logged

pytestmark = pytest.mark.filterwarnings("ignore")


def build(**entries):
    torch.manual_seed(0)
    model = nn.Linear(200, 200)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters())} | entries


def step(state):
    state["model"](torch.ones(200)).sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()


def wait_for_announcements():
    for thread in threading.enumerate():
        if thread.name == "tensorkeep-holds":
            thread.join()


def without(lost, root, state, **options):
    """The lines that this rank logs when the others fail after step 1."""
    with logged() as lines:
        ckpt = tk.Checkpointer(root, state, rescue=True, **options)
        ckpt.restore()
        step(state)
        ckpt.maybe_save(1)
        wait_for_announcements()
        if dist.get_rank() in lost:
            ckpt._rescuer.close()
        dist.barrier()
        with pytest.raises(Boom), ckpt:
            raise Boom
    dist.barrier()
    return [] if dist.get_rank() in lost else lines


def each_survivor_gets_its_own_and_the_lost_rank_is_told(folder):
    rank = dist.get_rank()
    state = build(seen=10 * rank, small=torch.full((3,), rank))
    torch.manual_seed(rank)
    lines = without([0], folder / "own", state, mirror=folder / "mirror")
    assert lines == (["Rescued step 1, without rank 0."] if rank else []) and steps(folder / "mirror") == [1]
    drawn, other = torch.rand(3), build(seen=-1, small=torch.zeros(3, dtype=torch.int64))
    with tk.Checkpointer(folder / "own", other) as ckpt, pytest.warns(tk.CheckpointWarning, match="without rank 0"):
        assert set(ckpt.restore().inexact) == ({"rng"} if rank else {"rng", "seen", "small"})
    assert (other["seen"], other["small"][0]) == (10 * max(rank, 1), max(rank, 1))
    assert torch.equal(torch.rand(3), drawn) == bool(rank)
    assert torch.equal(other["model"].weight, state["model"].weight)
    with tk.Checkpointer(folder / "own", other, rng=False) as ckpt:
        assert "ranks" in ckpt.restore().inexact
    with tk.Checkpointer(folder / "own", other, group="self") as ckpt:
        assert {"rng", "seen"} <= set(ckpt.restore().inexact)


def a_part_that_only_the_lost_ranks_had_is_gone(folder):
    rank, zero = dist.get_rank(), build()
    zero["optim"] = ZeroRedundancyOptimizer(zero["model"].parameters(), torch.optim.AdamW)
    states = {
        "stage": build(**{f"stage{rank}": nn.Linear(2, 2)}),
        "entry": build(**{"best": 1.0} if rank == 1 else {}),
        "expert": build(expert=tk.PerRank(nn.Linear(2, 2))),
        "table": build(table=torch.full((200, 200), float(rank))),
        "zero": zero,
    }
    for name, state in states.items():
        lines = without([1, 2], folder / name, state)
        assert rank or (len(lines) == 1 and lines[0].endswith("a part of the state is gone.")), name
        assert not (folder / name).exists()


def a_step_waits_for_the_rescue_and_a_rank_may_still_be_on_its_way_to_the_mark(folder):
    state, rank = build(), dist.get_rank()
    with failing(folder / "late", state) as ckpt:
        ckpt.restore()
        time.sleep(0.5 * (rank == 2))
        step(state)
        ckpt.maybe_save(1)
        weight = state["model"].weight.clone()
        while rank and not ckpt._rescuer._is_fenced and not ckpt.lines:
            time.sleep(0.001)
        if rank:
            step(state)
            assert ckpt.lines
    assert ckpt.lines == ["Rescued step 1."]
    assert torch.equal(tk.load(folder / "late")["model"]["weight"], weight)


def ranks_that_wait_in_a_save_for_the_failed_one_are_rescued_too(folder):
    state = build()
    ckpt = tk.Checkpointer(folder / "saving", state, rescue=True, timeout=8)
    with logged() as lines, pytest.raises((Boom, tk.RankError)), ckpt:
        ckpt.restore()
        step(state)
        ckpt.maybe_save(1)
        if dist.get_rank() == 1:
            time.sleep(0.3)
            raise Boom
        ckpt.save(1, tag="never")
    assert lines == ["Rescued step 1."] and tk.open(folder / "saving").tag is None


def without_the_option_sigterm_ends_a_rank_that_waits_for_a_dead_one(folder):
    stuck.PATIENCE = 0.2
    with pytest.raises(SystemExit, match="143"), tk.Checkpointer(folder / "plain", build(), every=100) as ckpt:
        ckpt.restore()
        dist.barrier()
        if dist.get_rank() == 2:
            os._exit(0)
        signal.raise_signal(signal.SIGTERM)
        (weight := torch.ones((), requires_grad=True)).register_hook(lambda _: time.sleep(seconds))
        # Neither work of the script's own nor its handling of an error is cut short.
        time.sleep(seconds := 2)
        try:
            raise Boom
        except Boom:
            weight.backward()
        seconds = PATIENCE
        weight.backward()
    assert seconds == PATIENCE


CASES = [
    each_survivor_gets_its_own_and_the_lost_rank_is_told,
    a_part_that_only_the_lost_ranks_had_is_gone,
    a_step_waits_for_the_rescue_and_a_rank_may_still_be_on_its_way_to_the_mark,
    ranks_that_wait_in_a_save_for_the_failed_one_are_rescued_too,
    without_the_option_sigterm_ends_a_rank_that_waits_for_a_dead_one,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(3, CASES, tmp_path_factory.mktemp("rescue"), timeout=150)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_three_ranks(case, results):
    outcome(results[case.__name__][: 2 if case is CASES[-1] else 3])
