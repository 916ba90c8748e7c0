import pytest
import torch

from tests.gpu.device import IS_SIMULATED, settle
from tests.simgpu import control


@pytest.fixture(autouse=True)
def gpu():
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU; `make test-all` simulates one")
    if not IS_SIMULATED:
        yield
        return
    # Slow enough for a copy that nobody waits for to lose the race.
    control.configure(copy_us=1000)
    yield
    control.configure(fail_pinning=False, copy_us=0)
    settle()
