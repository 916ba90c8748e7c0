"""A pass that goes on with another number of ranks."""

import json
import sys
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import tensorkeep as tk
from tensorkeep.data.settings import LoaderSettings
from tests.data.fresh import in_fresh_process
from tests.data.ranks import run as run_on_changing_ranks


def ranks_of(size, count, batch_size, saved, drop_last=False):
    loaders = []
    for rank in range(count):
        sampler = DistributedSampler(range(size), count, rank, drop_last=drop_last)
        loaders.append(tk.resumable(DataLoader(range(size), batch_size, sampler=sampler)))
        if saved:
            loaders[-1].load_state_dict(saved[rank if len(saved) == count else 0])
        else:
            sampler.set_epoch(3)
    return loaders


def samples(loader, batches=None):
    return [index for batch in islice(loader, batches) for index in batch.tolist()]


legs = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 3)), min_size=2, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(size=st.integers(5, 60), legs=legs, drop_last=st.booleans())
def test_resizing_again_and_again_covers_the_pass_once_but_for_padding(size, legs, drop_last):
    seen, saved = [], None
    for number, (count, batch_size, batches) in enumerate(legs, 1):
        loaders = ranks_of(size, count, batch_size, saved, drop_last)
        shares = [samples(loader, None if number == len(legs) else batches) for loader in loaders]
        assert len(set(map(len, shares))) == 1
        seen += [index for row in zip(*shares, strict=True) for index in row]
        if loaders[0].epoch:
            break
        saved = [loader.state_dict() for loader in loaders]

    order = torch.randperm(size, generator=torch.Generator().manual_seed(3)).tolist()
    assert seen[:size] == order[: len(seen)]
    assert (size - count < len(seen) <= size) if drop_last else (size <= len(seen) < size + 5)
    assert sum(len(samples(loader)) for loader in loaders) == loaders[0].sampler.total_size


def test_ranks_that_each_shuffle_on_their_own_do_not_all_get_the_first_ranks_order():
    def loader(seed):
        return tk.resumable(DataLoader(range(30), shuffle=True, generator=torch.Generator().manual_seed(seed)))

    first, second = loader(0), loader(1)
    samples(first, 4)
    saved = first.state_dict()
    saved["layout"] = vars(replace(LoaderSettings(**saved["layout"]), ranks=2, rank=1))

    assert "without a DistributedSampler" in second.review(saved)
    second.load_state_dict(saved)
    second_batches = iter(second)
    rest = samples(second_batches, 1)
    again = loader(2)
    again.load_state_dict(second.state_dict())
    rest += samples(second_batches)

    assert len(set(rest)) == 26
    assert rest != samples(loader(0))[4:]
    assert rest[1:] == samples(again)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_saved_on_two_ranks_then_four_then_three_the_pass_is_covered_once(tmp_path):
    in_fresh_process(run_on_changing_ranks, tmp_path)

    found = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
    rows = [row for rank in found.values() for row in rank["taken"]]
    assert len(found) == 2 + 4 + 3
    assert Counter(int(row[0]) for row in rows) == Counter(range(41))
    assert len({row[1] for row in rows}) == 41, "ranks share their augmentation"
    assert all(("data" in rank["inexact"]) == (name[0] != "0") for name, rank in found.items())
    assert all(rank["exact"] for rank in found.values())
