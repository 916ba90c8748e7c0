"""Retention policies are an open set."""

from dataclasses import dataclass

import pytest
import torch

import tensorkeep as tk
from tensorkeep.run import keep
from tests.roots import fill, steps


@dataclass(frozen=True)
class Steps:
    wanted: tuple

    def select(self, history):
        return [record for record in history if record.manifest.step in self.wanted]


def test_a_new_policy_keeps_its_checkpoints_in_the_root_and_the_mirror(root, tmp_path):
    fill(root, range(7), keep=[1, Steps((1, 4))], mirror=tmp_path / "mirror")

    assert steps(root) == steps(tmp_path / "mirror") == [1, 4, 6]


def test_what_merely_has_a_select_is_no_policy():
    assert keep.policies([torch.tensor(3)]) == [tk.Last(3)]
    with pytest.raises(ValueError, match="keep must be a whole number"):
        keep.policies(tk.Last)
