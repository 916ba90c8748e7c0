"""The two suites. `core` needs only the `test` extra. `rest` has frameworks, servers and what takes long."""

import gc
import multiprocessing
import signal
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch

from tests import clouds

clouds.isolate()
# Tests run side by side, and in many ranks, on few cores.
torch.set_num_threads(1)
# From Python 3.14 on, each worker of a loader would import torch anew. Tests of the other methods ask for them.
multiprocessing.set_start_method("fork", force=True)
# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Paths below this folder. A folder called `libraries` holds tests with other people's libraries.
REST = [
    "*libraries*",
    "check*",
    "integrations*",
    "compat/test_accelerate.py",
    "compat/test_deepspeed.py",
    "compat/test_lightning.py",
    "docs/test_blocks.py",
    "docs/test_install.py",
    "foreign/test_ranks.py",
    "foreign/test_samples.py",
    "foreign/test_tools.py",
    "peers/test_replicas.py",
    "ranks/test_against_dcp.py",
    "ranks/test_layouts.py",
    "ranks/test_living.py",
    "ranks/test_nodes.py",
    "ranks/test_store_load.py",
    "ranks/test_wrappers.py",
    "ranks/test_torchrun.py",
    "released/test_names.py",
    "session/rescue/test_crashes.py",
    "session/rescue/test_ranks.py",
    "*/test_*gpt2.py",
    "test_benchmarks.py",
    "test_torture*.py",
]
SERVERS = {"minio", "azurite"}


def pytest_addoption(parser):
    parser.addoption("--suite", choices=["core", "rest", "all"], default="all")


def is_in_rest(path):
    return any(fnmatch(path.as_posix(), f"{Path(__file__).parent.as_posix()}/{pattern}") for pattern in REST)


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("suite") == "core" and is_in_rest(collection_path)) or None


def pytest_collection_modifyitems(config, items):
    def suite(item):
        # A test that asks for a server only with some of its parameters has the mark instead.
        needs_server = SERVERS & set(item.fixturenames) or item.get_closest_marker("server")
        return "rest" if is_in_rest(item.path) or needs_server else "core"

    wanted = {"all": ("core", "rest")}.get(config.getoption("suite"), (config.getoption("suite"),))
    config.hook.pytest_deselected(items=[item for item in items if suite(item) not in wanted])
    items[:] = [item for item in items if suite(item) in wanted]


def pytest_collection_finish():
    # Spares every later walk of the heap the objects that the imports have made.
    gc.freeze()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "run"
