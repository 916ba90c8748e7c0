import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and process groups")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a job in a process group of its own. Gives its exit code, survivors and error output."""
    errors = tmp_path_factory.mktemp("signalled") / "stderr"
    with (
        errors.open("w") as sink,
        errors.open() as written,
        subprocess.Popen(
            [sys.executable, "-m", "tests.data.signalled"],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=sink,
            text=True,
        ) as launcher,
    ):

        def run(job):
            print(job, file=launcher.stdin, flush=True)
            return *launcher.stdout.readline().split(), written.read()

        yield run


@pytest.mark.parametrize("job", ["fork", "spawn", "forkserver", "subclass"])
def test_workers_outlive_signals_to_the_whole_group(run, job):
    assert run(job) == ("0", "0", "")


@pytest.mark.parametrize("job", ["exit", "persistent exit", "dropped"])
def test_a_stuck_worker_holds_up_neither_exit_nor_shutdown(run, job):
    assert run(job) == ("0", "0", "")


def test_a_preempted_group_saves_its_position_and_exits_with_143(run):
    assert run("saving") == ("143", "0", "")


def test_stuck_workers_do_not_outlive_a_killed_parent(run):
    assert run("killed") == ("-9", "0", "")
