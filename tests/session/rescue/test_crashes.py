"""Real jobs that lose a rank, or in which one fails while the others wait in a collective."""

import functools
import sys

import pytest

import tensorkeep as tk
from tests.roots import steps
from torture.harness.crashes import Crash, Job, crash
from torture.harness.rows import Outcome
from torture.rescues import Bench, judge

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness needs Linux")

DDP, PAIR, FSDP, HSDP = Job("DDP", 3, 1), Job("DDP", 2), Job("FSDP2", 3), Job("HSDP", 4)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    made = []
    yield functools.cache(lambda job: made.append(Bench(job, tmp_path_factory.mktemp("bench"))) or made[-1])
    for one in made:
        one.close()


def outcome(what, bench, folder):
    """The ranks' lines about the rescue, and their resumes up to the next epoch, which are as they claim."""
    accounts, resumed = crash(what, folder), bench(what.job).resume(folder, 5)
    trial = judge(what, accounts, resumed, bench(what.job).reference)
    assert trial, trial.story
    return [[line for line in account.log if "escue" in line] for account in accounts], resumed


@pytest.mark.parametrize(
    "what",
    [
        Crash(DDP, "exception", 8, "loader", 1),
        Crash(DDP, "Ctrl-C", 6, "backward", 0),
        Crash(FSDP, "exception", 8, "forward", 2),
        Crash(FSDP, "exception", 7, "backward", 0),
        Crash(HSDP, "exception", 8, "forward", 3),
        Crash(FSDP, "hang", 8, "forward", 1),
    ],
    ids=str,
)
def test_all_ranks_write_their_parts_and_the_run_goes_on_bit_for_bit(what, bench, tmp_path):
    lines, resumed = outcome(what, bench, tmp_path)
    assert lines == [[f"Rescued step {what.step - 1}."]] * what.job.ranks
    assert steps(tmp_path / "run") == [4, what.step - 1]
    assert not any(own.inexact for own in resumed)


@pytest.mark.parametrize(
    "what",
    [
        Crash(DDP, "SIGKILL", 8, "forward", 1),
        Crash(DDP, "SIGKILL", 7, "backward", 0),
        Crash(PAIR, "SIGKILL", 3, "loader", 0),
        Crash(HSDP, "SIGKILL", 8, "forward", 1),
    ],
    ids=str,
)
def test_the_survivors_write_the_checkpoint_and_no_sample_is_lost_or_repeated(what, bench, tmp_path):
    lines, resumed = outcome(what, bench, tmp_path)
    del lines[what.victim]
    assert lines == [[f"Rescued step {what.step - 1}, without rank {what.victim}."]] * len(lines)
    assert {own.step for own in resumed} == {what.step - 1}
    assert tk.load(tmp_path / "run")["optim"]["state"]["model.3.weight"]["step"] == what.step - 1


@pytest.mark.parametrize(
    ("what", "reason"),
    [
        (Crash(FSDP, "SIGKILL", 8, "forward", 1), "sharded over ranks that take no part"),
        (Crash(FSDP, "exception", 7, "step", 1), "sharded over ranks that take no part"),
        (Crash(DDP, "exception", 7, "clip", 1), "rank 1 at step 6, rank 0 at step 7"),
    ],
    ids=str,
)
def test_what_cannot_be_exact_is_not_saved(what, reason, bench, tmp_path):
    lines, resumed = outcome(what, bench, tmp_path)
    assert len(lines[0]) == 1 and lines[0][0].startswith("No rescue: ") and reason in lines[0][0]
    assert steps(tmp_path / "run") == [4] == [resumed[0].step]


def test_the_judge_notices_a_checkpoint_of_the_wrong_moment(bench, tmp_path):
    what = Crash(job := Job("plain", 1), "exception", 7, "backward")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorkeep.state.marks.holding.COPY_LIMIT", 0)
        patch.setattr("tensorkeep.state.marks.mark.Mark.objection", lambda _: None)
        accounts = crash(what, tmp_path)
    assert judge(what, accounts, bench(job).resume(tmp_path), bench(job).reference).outcome is Outcome.WRONG
