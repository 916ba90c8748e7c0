"""The examples of the architecture's seams run. They add rows to the package's tables, and so get their own process."""

import subprocess
import sys

import tensorkeep as tk
from tests.docs.page import REPOSITORY


def test_each_seam_takes_a_new_case(tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "examples/seams.py"], cwd=tmp_path, check=True)
    assert tk.open(tmp_path / "scratch/final").keys() == ["weight"]
