import time
from datetime import timedelta

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.session.schedule import Auto, Interval, Meter, Since, Steps, cadence


def steps_in(root):
    return [checkpoint.step for checkpoint in tk.checkpoints(root)]


@pytest.mark.parametrize(
    ("every", "meaning"),
    [
        (500, Steps(500)),
        (np.int64(7), Steps(7)),
        ("90s", Interval(90)),
        ("10min", Interval(600)),
        ("10 Minutes", Interval(600)),
        ("1.5 h", Interval(5400)),
        (" .5H ", Interval(1800)),
        ("1h 30m", Interval(5400)),
        ("2 days", Interval(172800)),
        ("250ms", Interval(0.25)),
        (timedelta(minutes=2), Interval(120)),
        ("auto", Auto()),
        ("AUTO", Auto()),
    ],
)
def test_every_takes_the_ordinary_spellings(every, meaning):
    assert cadence(every) == meaning


REFUSED = [0, -1, True, 1.5, "", "500", "min", "0s", "-5s", "10 months", "1e3s", "1,5h", "5s!", "nans", [5], b"5s"]


@pytest.mark.parametrize("every", [*REFUSED, timedelta(0), np.array([1, 2]), pytest.param("1s" * 10**6, id="long")])
def test_anything_else_is_refused_with_examples(root, every):
    with pytest.raises(ValueError, match=r'500.*"10min".*"auto"') as caught:
        tk.Checkpointer(root, {"x": 1}, every=every)
    assert len(str(caught.value)) < 300
    assert not root.exists()


@pytest.mark.parametrize(
    ("calls", "due"),
    [(range(10), [3, 6, 9]), (range(2, 11, 2), [4, 6, 10]), ([2, 3, 3, 3, 4], [3]), ([100, 101, 102], [102])],
)
def test_steps_save_once_at_each_multiple_that_is_reached(root, calls, due):
    with tk.Checkpointer(root, {"x": 1}, every=3) as ckpt:
        futures = [ckpt.maybe_save(step, metrics={"loss": step}) for step in calls]
    assert [future.result().metrics["loss"] for future in futures if future] == due == steps_in(root)


def test_steps_keep_their_beat_after_a_resume_and_a_rollback(root):
    with tk.Checkpointer(root, {"x": 1}, every=3) as ckpt:
        ckpt.save(3)
        ckpt.save(4)
    with tk.Checkpointer(root, {"x": 1}, every=3) as ckpt:
        for which in (None, 3):
            assert [step for step in range(ckpt.restore(which).step, 8) if ckpt.maybe_save(step)] == [6]


def test_a_duration_counts_from_the_last_save_of_any_kind(root, monkeypatch):
    real, passed = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: real() + passed)
    with tk.Checkpointer(root, {"x": 1}, every="10h") as ckpt:
        for hour in range(1, 30):
            passed += 3600
            ckpt.save(hour) if hour == 15 else ckpt.maybe_save(hour)
            ckpt.wait()
    assert steps_in(root) == [10, 15, 25]


def test_auto_measures_one_save_and_waits_a_hundred_times_its_cost(root, monkeypatch):
    class Slow:
        def state_dict(self):
            time.sleep(0.2)
            return {}

        def load_state_dict(self, state):
            pass

    real, passed = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: real() + passed)
    with tk.Checkpointer(root, {"slow": Slow()}, every="auto") as ckpt:
        for step, seconds in enumerate([0, 15, 86400], 1):
            passed += seconds
            ckpt.maybe_save(step)
            ckpt.wait()
    assert steps_in(root) == [1, 3]


@pytest.mark.parametrize("every", ["auto", "1s"])
def test_the_clock_never_queues_a_save_behind_the_last(every):
    assert cadence(every).is_due(Since(seconds=1000, cost=1, in_flight=False))
    assert not cadence(every).is_due(Since(seconds=1000, cost=1, in_flight=True))


@pytest.mark.parametrize("cost", [0.001, 0.3, 40])
def test_auto_stays_under_one_percent_and_not_far_under(cost):
    assert not Auto().is_due(Since(100 * cost, cost, False))
    assert Auto().is_due(Since(200 * cost, cost, False))


@pytest.mark.parametrize(("slowed", "cost"), [(10, 1), (11, 3), (9, 1), (3600, 5)])
def test_steps_that_a_save_slows_count_as_its_cost_within_bounds(monkeypatch, slowed, cost):
    now, in_flight = 0, True
    monkeypatch.setattr(time, "monotonic", lambda: now)
    meter = Meter(lambda: (1, in_flight))
    for _ in range(2):
        meter.restart()
        for seconds, in_flight in [(slowed, True), (slowed, False), (10, False), (10, False)]:  # noqa: B007
            now += seconds
            meter.tick()
        assert meter.since() == Since(2 * slowed + 20, cost, False)


def test_maybe_save_without_every_says_that_it_never_saves(root):
    with tk.Checkpointer(root, {"x": 1}) as ckpt, pytest.warns(UserWarning, match="every="):
        assert ckpt.maybe_save(1) is None
