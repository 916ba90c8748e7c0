import importlib.util

import pytest

from tests.check import forks


@pytest.fixture(scope="package")
def forking():
    names = [name for name in ("accelerate", "lightning", "deepspeed", "peft") if importlib.util.find_spec(name)]
    with forks.server(*names) as block:
        yield block
