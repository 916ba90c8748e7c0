"""Run Python, and every Python that it starts, with two simulated GPUs."""

import argparse
import os
import sys
from pathlib import Path

from tests.simgpu import build

parser = argparse.ArgumentParser(prog="python -m tests.simgpu", description=__doc__)
parser.add_argument("kind", choices=build.KINDS, help='"other" gives them the type "sim", not "cuda"')
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python")
args = parser.parse_args()
build.library(args.kind)
path = [str(Path(__file__).with_name("site")), str(build.ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
environment = os.environ | {"SIMGPU": args.kind, "PYTHONPATH": os.pathsep.join(path)}
os.execve(sys.executable, [sys.executable, *args.arguments], environment)
