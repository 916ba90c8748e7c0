"""Metadata of many ranks, through the real planning code."""

import msgspec

from benchmarks import scale


def planned(ranks, tensors, is_sharded=True):
    leader = scale.Leader(ranks, scale.leaves(ranks, tensors, is_sharded))
    leader.save({})
    return leader


def test_manifest_and_catalog_grow_with_tensors_plus_ranks():
    def size(*shape):
        leader = planned(*shape)
        return len(leader.manifest) + len(msgspec.msgpack.encode(leader.catalog))

    for is_sharded in (True, False):
        assert size(2000, 200, is_sharded) < 1.3 * (size(2000, 1, is_sharded) + size(2, 200, is_sharded))


def test_a_restoring_rank_opens_only_the_indexes_that_it_needs(tmp_path):
    _, opened, needed = scale.plan_restore(tmp_path, planned(1000, 5))
    assert opened == needed <= 6


def test_the_plan_is_kept_while_the_structure_stays():
    leader = planned(8, 5)
    catalog = leader.catalog
    leader.save({})
    assert leader.catalog is catalog
