import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks use O_DIRECT and /proc")
def test_local_suite_measures_every_target_draws_its_chart_and_cleans_up(tmp_path):
    chart = tmp_path / "chart.png"
    options = ["--tiny", "--rounds", "1", "--dir", tmp_path, "--chart", chart]

    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "local", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"(met|MISSED) *$", done.stdout, re.MULTILINE)) == 13
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.iterdir()) == [chart]


def test_growth_suite_measures_a_save_and_a_restore_of_each_case(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "growth", "--tiny", "--rounds", "1", "--dir", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"(met|MISSED) *$", done.stdout, re.MULTILINE)) == 12
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks use O_DIRECT and /proc")
def test_dcp_suite_measures_its_targets(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "dcp", "--tiny", "--rounds", "1", "--dir", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"(met|MISSED) *$", done.stdout, re.MULTILINE)) == 3


def test_rescue_suite_loses_one_step_to_each_failure_under_torchrun(tmp_path):
    chart = tmp_path / "chart.png"
    options = ["--tiny", "--only", "tensorkeep-rescue", "mark", "--dir", tmp_path, "--chart", chart]
    command = [sys.executable, "-m", "benchmarks", "rescue", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert re.search(r"steps lost +2 *$", done.stdout, re.MULTILINE), done.stdout
    assert list(tmp_path.iterdir()) == [chart]


@pytest.mark.skipif(sys.platform != "linux", reason="the clients are forked")
def test_rendezvous_suite_counts_the_requests_of_a_save():
    command = [sys.executable, "-m", "benchmarks", "rendezvous", "--tiny"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert re.search(r"later saves +1[789]\.\d", done.stdout), done.stdout
