import random

import numpy as np
import pytest

from tensorkeep.compat.twisters import memory_reader
from tensorkeep.data.generator_search import WatchedGenerators
from tensorkeep.devices.generators import GeneratorSet


def test_only_mersenne_twisters_have_a_reader():
    assert memory_reader(random.Random()) and memory_reader(np.random.RandomState())
    assert memory_reader(np.random.default_rng()) is memory_reader(np.random.RandomState(np.random.PCG64())) is None


@pytest.mark.parametrize("seed", range(3))
def test_watched_generators_read_what_the_generators_say_after_any_call(seed):
    python, numpy, choose = random.Random(0), np.random.RandomState(0), random.Random(seed)
    start = python.getstate(), numpy.get_state()
    calls = [
        *(python.random, python.gauss, lambda: python.seed(1), lambda: python.setstate(start[0])),
        *(numpy.rand, numpy.randn, lambda: numpy.seed(1), lambda: numpy.set_state(start[1]), lambda: numpy.rand(312)),
    ]
    both = {"python": python, "numpy": numpy}
    watched = WatchedGenerators(both)
    for _ in range(300):
        choose.choice(calls)()
        assert watched.read() == GeneratorSet(both).read()
