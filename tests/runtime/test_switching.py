"""The switch interval is short while a save is written, and as the program had it afterwards."""

import os
import sys

import pytest
import torch

import tensorkeep as tk
from tensorkeep.runtime import switching


@pytest.fixture(autouse=True)
def usual():
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.007)
    yield sys.getswitchinterval()
    sys.setswitchinterval(before)


def test_it_is_short_only_during_a_save(usual, root):
    seen = []

    class Watching(tk.Last):
        def select(self, *arguments):
            seen.append(sys.getswitchinterval())
            return super().select(*arguments)

    with tk.Checkpointer(root, {"w": torch.ones(3)}, keep=Watching(1)) as checkpointer:
        checkpointer.save(1)
        checkpointer.save(2)
    assert seen[-1] <= switching.INTERVAL
    assert sys.getswitchinterval() == usual


def test_it_lasts_until_the_last_of_two_saves_ends_but_not_in_a_forked_child(usual):
    with switching.quick():
        with switching.quick():
            if not (child := os.fork()):
                os._exit(sys.getswitchinterval() != usual)
            assert os.waitpid(child, 0)[1] == 0
        assert sys.getswitchinterval() <= switching.INTERVAL
    assert sys.getswitchinterval() == usual


def test_what_the_program_sets_meanwhile_stays():
    with switching.quick():
        sys.setswitchinterval(0.25)
    assert sys.getswitchinterval() == 0.25
