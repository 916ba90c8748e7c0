"""The stand-in for DCP is handed bare tensors, and still has the state at the call."""

import pytest

from tensorkeep.integrations import dcp
from tests.gpu.device import build, busy, lag, settle, slow_copies, train
from tests.integrations.dcp.parts import AppState
from tests.training import assert_same, frozen


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_async_save_between_queued_steps_does_not_wait_for_the_device(options, tmp_path):
    state, other = train(build(**options)), build(seed=1, **options)
    entries = {"app": AppState(*state.values())}
    dcp.async_save(entries, checkpoint_id=tmp_path / "first").result()
    settle()
    slow_copies(0.02)
    with busy():
        wanted = frozen(train(state))
        future = dcp.async_save(entries, checkpoint_id=tmp_path / "second")
    lag()
    train(state, 2)
    future.result()
    dcp.load({"app": AppState(*other.values())}, checkpoint_id=tmp_path / "second")
    assert_same(frozen(other), wanted)
