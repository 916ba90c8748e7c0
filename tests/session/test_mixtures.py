"""A restore that falls back from a damaged checkpoint never returns some of its bytes."""

import pytest
import torch

import tensorkeep as tk
from tests.training import flip


def save(root, *sizes):
    with tk.Checkpointer(root, state := {}) as ckpt:
        for step, by_name in enumerate(sizes, 1):
            state.update({name: torch.full((size,), float(step)) for name, size in by_name.items()})
            ckpt.save(step).result()


def restore(root, state, **options):
    flip(next(root.glob("checkpoint_2/*.safetensors")))
    with tk.Checkpointer(root, state) as ckpt:
        return ckpt.restore(**options)


@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
@pytest.mark.parametrize(
    ("older", "options"), [({}, {}), ({}, {"strict": False}), ({"added": 2}, {}), ({"added": 2}, {"resize": "added"})]
)
def test_an_older_checkpoint_that_cannot_replace_what_was_written_is_not_used(root, older, options):
    save(root, {"kept": 4, **older}, {"kept": 4, "added": 4})
    with pytest.raises(tk.CorruptError, match=r"(?s)checkpoint_2.*damaged.*partly overwritten.*added"):
        restore(root, {"added": torch.zeros(4), "kept": torch.zeros(4)}, **options)


def test_an_older_one_is_used_if_it_replaces_all_that_was_written(root):
    save(root, {"kept": 4}, {"kept": 4})
    state = {"kept": torch.zeros(4), "added": torch.zeros(4)}
    with pytest.warns(tk.CheckpointWarning, match="checkpoint_2"):
        restored = restore(root, state, strict=False)
    assert (restored.step, restored.missing) == (1, ["added"])
    assert (state["kept"].tolist(), state["added"].tolist()) == ([1] * 4, [0] * 4)
