"""What a `Checkpointer` tells of its saves: their cost, and a metric that it has dropped."""

import inspect
import json
import threading
import time
from fractions import Fraction

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.roots import fill, held_up, steps, weights
from tests.training import make_state, train

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")
BEST = tk.Best("loss", "min")


def test_stats_are_those_of_the_last_finished_save_and_outlast_close(root):
    state = weights() | {"base": torch.nn.Linear(1024, 1024).requires_grad_(False)}
    with tk.Checkpointer(root, state) as ckpt:
        with held_up():
            ckpt.save(1)
            assert ckpt.stats is None
        ckpt.wait()
        assert ckpt.stats.written == ckpt.stats.size
        ckpt.save(2)
        ckpt.save(3)
    files = [file.stat() for file in (root / "checkpoint_3").iterdir() if file.name != "manifest.json"]
    assert ckpt.stats.size == sum(file.st_size for file in files)
    assert ckpt.stats.written == sum(file.st_size for file in files if file.st_nlink == 1) < 1 << 20
    assert 0 == ckpt.stats.stalled < ckpt.stats.blocked < ckpt.stats.durable


def test_stats_are_a_dict_of_numbers_that_a_tracker_may_change(root):
    with tk.Checkpointer(root, weights()) as ckpt:
        ckpt.save(1)
    assert isinstance(ckpt.stats, dict) and json.loads(json.dumps(ckpt.stats)) == ckpt.stats
    ckpt.stats["epoch"] = 1
    assert list(ckpt.stats) == ["blocked", "stalled", "durable", "size", "written"]
    assert not hasattr(ckpt.stats, "epoch")


def test_a_wait_in_step_is_stalled(root):
    state = train(make_state(width=256))
    with tk.Checkpointer(root, state) as ckpt, held_up() as has_waited:
        ckpt.save(1)
        train(state)
        assert has_waited.is_set()
    assert 0 < ckpt.stats.stalled < ckpt.stats.durable


def test_a_wait_for_the_save_before_is_blocked(root):
    with tk.Checkpointer(root, weights()) as ckpt, held_up() as gate:
        ckpt.save(1)
        threading.Timer(0.3, gate.set).start()
        started = time.perf_counter()
        ckpt.save(2)
        call = time.perf_counter() - started
    assert call / 2 < ckpt.stats.blocked <= call


def test_a_failed_save_leaves_the_stats(root):
    state = train(make_state(width=256))
    with tk.Checkpointer(root, state) as ckpt:
        ckpt.save(1).result()
        before = ckpt.stats
        with held_up():
            saving = ckpt.save(2)
            for moments in state["optim"].state.values():
                moments["exp_avg"].add_(1)
        with pytest.raises(tk.CheckpointError, match="changed outside"):
            saving.result()
        assert ckpt.stats == before


LOSSES = {2: 0.9, 4: 0.8, 5: 0.1, 7: 0.05, 8: 0.5}


@pytest.mark.parametrize("kind", [float, torch.tensor, np.float32, np.array, Fraction])
def test_a_dropped_best_gets_one_warning_at_the_callers_line(root, kind):
    with tk.Checkpointer(root, weights(), every=2, keep=[1, BEST]) as ckpt:
        with pytest.warns(tk.CheckpointWarning, match=r"step 5.*loss=0.1, .* would have kept. Call save\(") as caught:
            for step in range(1, 9):
                line = inspect.currentframe().f_lineno
                ckpt.maybe_save(step, metrics={"loss": kind(LOSSES[step])} if step in LOSSES else None)
        assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line + 1)]
    assert steps(root) == [8]


def test_the_advice_keeps_the_best(root):
    with tk.Checkpointer(root, weights(), every=2, keep=[1, BEST]) as ckpt:
        for step in range(1, 9):
            if step in LOSSES:
                ckpt.save(step, metrics={"loss": LOSSES[step]})
            else:
                ckpt.maybe_save(step)
    assert steps(root) == [7, 8]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize(
    ("rule", "passed", "kept"),
    [(BEST, [2, 3, 9], 1.5), (tk.Best("loss", "max"), [4, 1], 5), (tk.Best("loss", "min", 2), [2, 3, 4], 2.5)],
)
def test_it_goes_by_the_earlier_runs_checkpoints_and_by_the_save_in_flight(root, rule, passed, kept, is_mirrored):
    options = {"keep": rule, "mirror": root.with_name("mirror") if is_mirrored else None}
    fill(root, [{"step": 1, "metrics": {"loss": 2}}, {"step": 2, "metrics": {"loss": 4}}], **options)
    with tk.Checkpointer(root, weights(), every=100, **options) as ckpt:
        ckpt.restore()
        ckpt.maybe_save(3, metrics={"loss": 4})
        with held_up():
            ckpt.save(3, metrics={"loss": 3})
            for loss in passed:
                ckpt.maybe_save(4, metrics={"loss": loss})
            with pytest.warns(tk.CheckpointWarning, match=f"loss={kept}"):
                ckpt.maybe_save(5, metrics={"loss": kept})


@pytest.mark.parametrize(
    "metrics", [{"other": 1}, {"loss": float("nan")}, {"loss": "low"}, {"loss": torch.ones(2)}, {"loss": 10**400}, [1]]
)
def test_what_best_would_not_keep_is_dropped_in_silence(root, metrics):
    with tk.Checkpointer(root, weights(), every=100, keep=BEST) as ckpt:
        assert ckpt.maybe_save(1, metrics=metrics) is None


@pytest.mark.parametrize(("mode", "worst"), [("min", float("inf")), ("max", -float("inf"))])
def test_a_metric_that_starts_as_infinity_and_changes_only_at_saves_gets_no_warning(root, mode, worst):
    with tk.Checkpointer(root, weights(), every=2, keep=tk.Best("loss", mode)) as ckpt:
        for step, loss in enumerate([worst, 1, 1, 2, 2], 1):
            ckpt.maybe_save(step, metrics={"loss": loss})
        with pytest.warns(tk.CheckpointWarning, match="inf"):
            ckpt.maybe_save(5, metrics={"loss": -worst})


def test_without_best_nothing_is_said(root):
    with tk.Checkpointer(root, weights(), every=100, keep=2) as ckpt:
        assert ckpt.maybe_save(1, metrics={"loss": 0.1}) is None
