import random

import numpy as np
import pytest
import torch

from tensorkeep.devices import generators
from tensorkeep.devices.generators import GeneratorSet, global_generators


def draws():
    return random.gauss(0, 1), np.random.randn(), torch.randn((), dtype=torch.float64).item()


@pytest.mark.parametrize("earlier", [0, 1])
def test_the_next_draws_come_again_with_or_without_a_cached_gaussian(earlier):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    [draws() for _ in range(earlier)]
    states = generators.capture(accelerator=True)
    wanted = draws(), draws(), draws()

    generators.apply(states, accelerator=True)

    assert (draws(), draws(), draws()) == wanted


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_every_numpy_generator_comes_back_from_plain_values(bits):
    generator = np.random.Generator(bits(1))
    generator.integers(9, dtype=np.uint32)
    state, again = generators.state_of(generator), np.random.Generator(bits(2))

    generators.set_state(again, state)

    assert "array" not in repr(state)
    assert again.integers(1 << 30, size=9).tolist() == generator.integers(1 << 30, size=9).tolist()


def test_quick_reads_miss_no_draw():
    watched, picks = GeneratorSet(global_generators()), random.Random(0)
    moves = [np.random.randn, np.random.rand, lambda: np.random.seed(1), lambda: None]
    moves += [random.random, lambda: random.gauss(0, 1), lambda: random.seed(1), lambda: torch.rand(())]
    for move in picks.choices(moves, k=300):
        move()
        assert watched.read() == generators.capture()
