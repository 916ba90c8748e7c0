"""A `Checkpointer` says when it is made what its first save would refuse."""

import pytest
import torch

import tensorkeep as tk
from tests.state.stored import Holder
from tests.training import assert_same, frozen, make_state

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


def test_the_warning_has_the_text_of_the_error_and_points_at_the_caller(root):
    state = make_state() | {"a": object(), "b": [1, {"c": print}], "config": tk.Config({"d": tk.PerRank(object())})}
    with pytest.warns(
        tk.CheckpointWarning, match="3 values.*\n  a .*\n  b/1/c .*\n  config/d .*\n.*register_type"
    ) as told:
        ckpt = tk.Checkpointer(root, state)
    with ckpt, pytest.raises(tk.UnsupportedError) as refused:
        ckpt.save(0)
    assert [(w.filename, str(w.message).endswith(str(refused.value))) for w in told] == [(__file__, True)]


def test_a_state_that_becomes_savable_later_is_saved(root):
    with pytest.warns(tk.CheckpointWarning, match="later"):
        ckpt = tk.Checkpointer(root, state := {"later": object()})
    state["later"] = 5
    with ckpt:
        ckpt.save(0)
    assert tk.load(root) == {"later": 5}


def test_an_entry_that_is_registered_later_is_looked_at_too(root):
    with tk.Checkpointer(root, {}) as ckpt, pytest.warns(tk.CheckpointWarning, match="late is a object"):
        ckpt.register(late=object())


def test_what_a_restore_will_complete_is_passed_in_silence(root):
    class NotReady(Holder):
        def state_dict(self):
            return {"value": self.value[0]}

    tk.save(stored := {"model": torch.nn.Linear(2, 2), "bare": torch.ones(2)}, root / "checkpoint_1", step=1)
    with torch.device("meta"):
        state = {"model": torch.nn.Linear(2, 2), "bare": torch.empty(2)}
    tk.Checkpointer(root, {"x": NotReady(None)}).close()
    with tk.Checkpointer(root, state, rng=False) as ckpt:
        ckpt.restore()
    assert_same(frozen(state), frozen(stored))
