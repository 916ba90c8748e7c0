import subprocess
import sys
from pathlib import Path

from tests.gpu.device import cuda


@cuda
def test_the_gpu_suite_runs_and_restores_every_contender(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--rounds", "1", "--dir", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(name in done.stdout for name in ("tensorkeep-all", "dcp-thread", "dcp-process"))
    assert list(tmp_path.iterdir()) == []
