"""The fuzzer's targets, without the fuzzer."""

import itertools
from random import Random

import pytest

from fuzz import mutations, seeds
from fuzz.targets import TARGETS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return seeds.checkpoints(tmp_path_factory.mktemp("seeds"))


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_their_mutations_raise_only_documented_errors(name, saved, tmp_path):
    random = Random(0)
    with TARGETS[name](saved, tmp_path) as target:
        assert all(map(target.accepts, target.seeds))
        inputs = itertools.islice(itertools.cycle(target.seeds), 400)
        outcomes = {target.accepts(mutations.mutate(seed, target.syntax, random)) for seed in inputs}
    # Or the mutations would reach either no check, or nothing behind the checks.
    assert outcomes == {True, False}
