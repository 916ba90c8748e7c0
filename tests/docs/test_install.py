"""The package with no extras, outside the checkout: the core works, and each way into an extra names its command."""

import json
import os
import re
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from packaging.requirements import Requirement

from tests.docs.page import PAGES, REPOSITORY

FORMATS = ("safetensors", "hf", "torch", "dcp")
# In order. The first shows that a resumed run has the bits of one that was not stopped.
CORE = [
    "diff whole run --only model",
    *(f"{command} run-mirror" for command in ("ls", "show", "verify")),
    "copy run copied",
    "prune copied --keep 1",
    *(f"export run {to} --to {to} --only model" for to in FORMATS),
    *(f"import {to} from-{to}" for to in FORMATS),
    *(f"diff run from-{to} --only model" for to in FORMATS),
]
# Each fails before it makes a request, since the package that would make it is not there.
COMMANDS = {
    "ls s3://bucket/run": "cloud",
    "history run --plot run.png": "plot",
    "copy run gs://bucket/run": "cloud",
    "show tk://127.0.0.1:1": "peers",
    "serve run --bind 127.0.0.1:0": "peers",
}
CALLS = {
    "load('tensorkeep.integrations.accelerate')": "accelerate",
    "load('tensorkeep.integrations.transformers')": "transformers",
    "load('tensorkeep.integrations.lightning')": "lightning",
    "deepspeed.save_checkpoint(None, 'zero')": "deepspeed",
    "deepspeed.load_checkpoint(None, 'zero')": "deepspeed",
    "tk.load('az://container/run')": "cloud",
    "tk.Checkpointer('s3://bucket/run', {})": "cloud",
    "tk.Checkpointer('other', {}, mirror='s3://bucket/run')": "cloud",
    "tk.load('tk://127.0.0.1:1')": "peers",
    "tk.Checkpointer('other', {}, replicas=1)": "peers",
    "wire.ChannelCache.get_stub('127.0.0.1:1', list)": "peers",
}


def run(*command, cwd):
    settings = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment with the wheel that is built from the sdist, and links to the packages that it requires."""
    dist, made = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("venv")
    pip, offline = [sys.executable, "-m", "pip"], ["--no-index", "--no-deps", "--no-cache-dir"]
    (sdist,) = SdistBuilder(str(REPOSITORY)).build(directory=str(dist))
    run(*pip, "wheel", *offline, "--no-build-isolation", sdist, cwd=dist)
    venv.create(made, symlinks=True)
    run(*pip, "--python", made, "install", *offline, *dist.glob("*.whl"), cwd=dist)
    (folder,) = made.glob("lib/*/site-packages")
    waiting, seen = [*metadata.distributions(path=[str(folder)])], set()
    while waiting:
        for wanted in map(Requirement, waiting.pop().requires or ()):
            if wanted.name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
                seen.add(wanted.name)
                waiting.append(package := metadata.distribution(wanted.name))
                for top in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(folder)}:
                    (folder / top).symlink_to(package.locate_file(top))
    return made


@pytest.fixture(scope="module")
def report(environment, tmp_path_factory):
    program, lines = Path(__file__).with_name("bare.py"), json.dumps([[*CORE, *COMMANDS], CALLS])
    return json.loads(run(environment / "bin/python", "-P", program, lines, cwd=tmp_path_factory.mktemp("user")))


def files(package):
    return {p.relative_to(package) for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts}


def test_the_wheel_has_every_file_of_the_package(environment):
    (installed,) = environment.glob("lib/*/site-packages/tensorkeep")
    assert files(installed) == files(REPOSITORY / "src/tensorkeep") >= {Path("py.typed")}


def test_the_installed_command_runs_the_demo(environment, tmp_path):
    plain, resumed = re.findall(r"SHA-256 ([0-9a-f]{32})", run(environment / "bin/tensorkeep", "demo", cwd=tmp_path))
    assert plain == resumed


def test_the_core_needs_no_extra(report, environment):
    assert Path(report["file"]).is_relative_to(environment)
    assert {line: report[line][1] for line in CORE if report[line][0]} == {}


@pytest.mark.parametrize(("line", "extra"), COMMANDS.items())
def test_a_command_that_needs_an_extra_names_the_install_command(report, line, extra):
    status, complaint = report[line]
    assert status == 1 and f'pip install ".[{extra}]"' in complaint


@pytest.mark.parametrize(("code", "extra"), CALLS.items())
def test_a_call_that_needs_an_extra_raises_an_import_error_with_the_install_command(report, code, extra):
    is_ours, message = report[code]
    assert is_ours and f'pip install ".[{extra}]"' in message, message


def test_the_extras_that_errors_and_docs_name_are_those_of_the_project():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"].keys()
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    assert {*CALLS.values(), *COMMANDS.values()} == extras - {"dev", "test"}
    assert set(re.findall(r'pip install "\.\[(\w+)\]"', text)) <= extras
