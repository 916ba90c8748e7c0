"""One store serves start after start, as torchrun's does. The ranks are threads."""

import itertools
import random
import threading
import time

import pytest
import torch.distributed as dist

import tensorkeep as tk
from benchmarks.harness import ranks
from tensorkeep.compat.distributed import reconnect


@pytest.fixture(params=["tcp", "file"])
def store(request, tmp_path):
    return ranks.serve(ranks.listen()) if request.param == "tcp" else dist.FileStore(str(tmp_path / "store"))


class Mortal:
    """A rank's store, whose process dies after so many requests."""

    def __init__(self, store, requests, died=None):
        self._store, self._requests, self.died = store, requests, died or threading.Event()

    def clone(self):
        return Mortal(reconnect(self._store), self._requests, self.died)

    def wait(self, keys, _):
        while not self._store.check(keys):
            if self.died.wait(0.001):
                raise dist.DistNetworkError("killed")

    def __getattr__(self, name):
        if name != "host" and (next(self._requests, None) is None or self.died.is_set()):
            self.died.set()
            raise dist.DistNetworkError("killed")
        return getattr(self._store, name)


def gather(group, word):
    with group.exchange("save") as exchange:
        return exchange.ask(word, list)


def test_a_start_never_sees_the_keys_of_one_that_was_cut_off_anywhere(store):
    chance = random.Random(0)
    for requests in range(0, 36, 3):
        size = chance.choice([2, 3])
        lives = [Mortal(store, iter(range(chance.choice([requests, requests // 2])))) for _ in range(size)]

        def doomed(rank, size=size, lives=lives):
            with pytest.raises(tk.RankError):
                group = ranks.join(lives[rank], rank, tuple(range(size)), timeout=0.03)
                while True:
                    gather(group, "stale")

        ranks.each(doomed, range(size))
        for life in lives:
            life.died.set()

        def next_start(rank, size=size, order=chance.sample(range(size), size)):  # noqa: B008
            time.sleep(0.02 * order[rank])
            return gather(ranks.join(store, rank, tuple(range(size)), timeout=60), rank)

        assert ranks.each(next_start, range(size)) == [list(range(size))] * size


@pytest.mark.parametrize("early", [0, 1])
def test_ranks_find_each_other_after_one_has_given_up_on_the_very_first_call(store, early):
    groups = {early: ranks.join(store, early, (0, 1), timeout=0.2)}
    with pytest.raises(tk.RankError, match=f"No answer from rank {1 - early}"):
        gather(groups[early], "alone")
    groups[early].timeout, groups[1 - early] = 60, ranks.join(store, 1 - early, (0, 1), timeout=60)
    assert ranks.each(lambda rank: gather(groups[rank], rank), [0, 1]) == [[0, 1]] * 2


def test_messages_and_replies_may_be_larger_than_the_store_takes(store):
    def work(rank):
        return gather(ranks.join(store, rank, (0, 1), timeout=60), bytes([rank]) * 9_000_000)

    assert ranks.each(work, [0, 1]) == [[bytes(9_000_000), b"\1" * 9_000_000]] * 2


def test_exchanges_that_overlap_each_get_their_own_replies(store):
    def work(rank):
        group = ranks.join(store, rank, (0, 1, 2), timeout=60)
        exchanges = [group.exchange("save") for _ in range(3)]

        def rounds(number):
            with exchanges[number] as exchange:
                return [exchange.ask(100 * number + turn, sum) for turn in range(5)]

        return list(itertools.chain(*ranks.each(rounds, range(3))))

    assert ranks.each(work, range(3)) == [[3 * (100 * n + turn) for n in range(3) for turn in range(5)]] * 3
