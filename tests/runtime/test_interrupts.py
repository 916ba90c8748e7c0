"""Ctrl-C is held back during a call, and the program's own handlers hear of it as they would have."""

import faulthandler
import os
import signal
import sys
from signal import SIGINT

import pytest

from tensorkeep.runtime import interrupts


@pytest.fixture
def heard():
    frames = []
    earlier = signal.signal(SIGINT, lambda _, frame: frames.append(frame))
    yield frames
    signal.signal(SIGINT, earlier)


def test_one_press_waits_for_the_end_and_comes_with_its_frame(heard):
    with interrupts.held():
        signal.raise_signal(SIGINT)
        assert heard == []
    assert heard == [sys._getframe()]


def test_two_presses_reach_the_handler_twice_and_at_once(heard):
    with interrupts.held():
        signal.raise_signal(SIGINT)
        signal.raise_signal(SIGINT)
        assert len(heard) == 2
    assert len(heard) == 2


def test_a_pause_answers_a_press(heard):
    with interrupts.held():
        signal.raise_signal(SIGINT)
        interrupts.sleep(0.2)
        assert len(heard) == 1


def test_a_forked_child_does_not_hear_its_parents_press(heard):
    with interrupts.held():
        signal.raise_signal(SIGINT)
        if (child := os.fork()) == 0:
            interrupts.deliver()
            os._exit(len(heard))
    assert os.waitpid(child, 0)[1] == 0 and len(heard) == 1


def test_a_handler_in_c_stays_during_and_after_a_call(heard, tmp_path):
    with open(tmp_path / "dump", "w") as file:
        faulthandler.register(SIGINT, file, all_threads=False, chain=True)
        try:
            with interrupts.held():
                signal.raise_signal(SIGINT)
                assert heard == []
            signal.raise_signal(SIGINT)
        finally:
            faulthandler.unregister(SIGINT)
    assert (tmp_path / "dump").read_text().count("most recent call first") == len(heard) == 2
