"""One rank goes wrong. The others hear of it, nothing is committed, and the last good checkpoint stays."""

import os
import pickle
import resource
import signal
from contextlib import chdir, contextmanager

import pytest
import torch
import torch.distributed as dist

import tensorkeep as tk
from tensorkeep.ranks import exchange
from tests.launch import launch, outcome
from tests.training import flip

# So long that a case which had to wait for it would end the launch.
NEVER = 3600
SOON = 3


class Fragile:
    def __init__(self):
        self.fails_in = None

    def state_dict(self):
        if self.fails_in == "state_dict":
            raise ZeroDivisionError("no state today")
        return {}

    def load_state_dict(self, _):
        if self.fails_in == "load_state_dict":
            raise ZeroDivisionError("no load today")


@contextmanager
def after_step_10(root, timeout=NEVER):
    state = {"own": tk.PerRank(torch.full((5000,), 10.0)), "fragile": Fragile()}
    with tk.Checkpointer(root, state, keep=2) as ckpt:
        ckpt.save(10)
    with tk.Checkpointer(root, state, keep=1) as ckpt:
        ckpt.restore()
        ckpt._ranks.timeout = timeout
        state["own"].obj.fill_(20)
        yield ckpt, state
    assert [checkpoint.step for checkpoint in tk.checkpoints(root)] == [10]
    assert tk.load(root)["own"][0] == 10


def is_rank(rank):
    return dist.get_rank() == rank


def a_rank_raises_in_state_dict(folder):
    for culprit in (1, 0):
        with after_step_10(folder / f"raises-{culprit}") as (ckpt, state):
            state["fragile"].fails_in = "state_dict" if is_rank(culprit) else None
            expected = (
                (ZeroDivisionError, "no state") if is_rank(culprit) else (tk.RankError, f"rank {culprit}.*no state")
            )
            with pytest.raises(expected[0], match=expected[1]):
                ckpt.save(20)


def a_rank_raises_in_load_state_dict(folder):
    with after_step_10(folder / "load") as (ckpt, state):
        state["fragile"].fails_in = "load_state_dict" if is_rank(2) else None
        with pytest.raises(ZeroDivisionError if is_rank(2) else tk.RankError, match="no load today"):
            ckpt.restore()


def a_rank_cannot_write(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with after_step_10(folder / "full") as (ckpt, _):
        if is_rank(1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            future = ckpt.save(20)
            with pytest.raises(tk.StorageError, match="too large" if is_rank(1) else "rank 1 failed.*too large"):
                ckpt.wait()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        error = future.exception()
        assert isinstance(error, tk.RankError) != is_rank(1)
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy)) == (type(error), str(error))
    dist.barrier()
    assert os.listdir(folder / "full") == ["checkpoint_10"]


def a_rank_passes_another_step(folder):
    with after_step_10(folder / "step") as (ckpt, _), pytest.raises(tk.RankError, match="rank 2 step 21"):
        ckpt.save(20 + is_rank(2))


def a_rank_passes_a_bad_metric(folder):
    with after_step_10(folder / "metric") as (ckpt, _), pytest.raises(tk.UnsupportedError, match="'loss'"):
        ckpt.save(20, metrics={"loss": "high" if is_rank(1) else 1.0})


def only_rank_0_calls_save(folder):
    exchange.WARN_AFTER, usual = 1, exchange.WARN_AFTER
    with after_step_10(folder / "alone", SOON) as (ckpt, _):
        if is_rank(0):
            with (
                pytest.warns(match="Still waiting for rank 1, rank 2"),
                pytest.raises(tk.RankError, match=r'rank 1, rank 2.*Every rank must.*group="self"'),
            ):
                ckpt.save(20)
    exchange.WARN_AFTER = usual
    dist.barrier()
    # The ranks find each other again.
    assert tk.save({"x": 1}, folder / "afterwards")["x"] == 1


def a_checkpoint_that_does_not_fit_one_rank_touches_none(folder):
    with after_step_10(folder / "mismatch") as (ckpt, state):
        if is_rank(1):
            state["own"] = tk.PerRank(torch.full((3,), 20.0))
        with pytest.raises(tk.MismatchError, match=r"stored \[5000\], wanted \[3\]"):
            ckpt.restore()
        assert state["own"].obj[0] == 20


def damage_on_one_rank_makes_all_fall_back(folder):
    state = {"own": tk.PerRank(torch.zeros(5))}
    with tk.Checkpointer(folder / "damage", state) as ckpt:
        for step, pattern in [(10, None), (20, "*-1-0.safetensors"), (30, "*-2.index")]:
            state["own"].obj.fill_(step)
            ckpt.save(step).result()
            if pattern and is_rank(0):
                flip(next((folder / "damage" / f"checkpoint_{step}").glob(pattern)))
        dist.barrier()
        with pytest.raises(tk.CorruptError, match="found by rank 1"):
            ckpt.restore(20)
        with pytest.warns(match="checkpoint_30.*rank 2.*checkpoint_20.*rank 1"):
            assert ckpt.restore().step == 10
    assert state["own"].obj.tolist() == [10] * 5


def a_root_that_is_not_shared_is_found_at_the_first_save(folder):
    (node := folder / f"node-{is_rank(2)}").mkdir(exist_ok=True)
    with chdir(node), pytest.raises(tk.StorageError, match=r"not shared.*rank 2.*that all nodes mount"):
        tk.save({"x": torch.ones(2)}, "relative")
    assert tk.checkpoints(node / "relative") == []
    assert tk.save({"x": torch.ones(2)}, folder / "shared")["x"].tolist() == [1, 1]


def a_rank_is_killed_in_the_middle_of_a_save(folder):
    with after_step_10(folder / "killed") as (ckpt, _):
        dist.barrier()
        if is_rank(1):
            # Its first write past this size kills it.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        ckpt.save(20)
        with pytest.raises(tk.RankError, match="rank 1 has ended"):
            ckpt.wait()


CASES = [
    a_rank_raises_in_state_dict,
    a_rank_raises_in_load_state_dict,
    a_rank_cannot_write,
    a_rank_passes_another_step,
    a_rank_passes_a_bad_metric,
    only_rank_0_calls_save,
    a_checkpoint_that_does_not_fit_one_rank_touches_none,
    damage_on_one_rank_makes_all_fall_back,
    a_root_that_is_not_shared_is_found_at_the_first_save,
]


def the_leader_is_killed(folder):
    with after_step_10(folder / "leader") as (ckpt, _):
        dist.barrier()
        if is_rank(0):
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tk.RankError, match="rank 0"):
            ckpt.save(20)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(3, [*CASES, a_rank_is_killed_in_the_middle_of_a_save], tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_all_ranks_hear_of_it(results, case):
    outcome(results[case])


def test_the_survivors_name_a_rank_that_was_killed(results):
    first, killed, last = results["a_rank_is_killed_in_the_middle_of_a_save"]
    assert not killed[0]
    outcome([first, last])


def test_the_survivor_names_the_leader_that_hosted_the_store(tmp_path):
    outcome(launch(2, [the_leader_is_killed], tmp_path)["the_leader_is_killed"][1:])
