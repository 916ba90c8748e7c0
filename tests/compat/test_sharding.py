import pytest
import torch
from torch import nn

from tensorkeep.compat import sharding
from tests.launch import launch, outcome


def test_a_parameter_can_still_be_swapped_for_all_who_hold_it():
    live = nn.Parameter(torch.empty(2, device="meta"))

    sharding.swap(live, torch.ones(2))

    assert (type(live), live.requires_grad, live.tolist()) == (nn.Parameter, True, [1, 1])


def a_dtensor_still_has_its_local_part(folder):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    tensor = distribute_tensor(torch.arange(4), init_device_mesh("cpu", (2,)), [Shard(0)])

    assert sharding.is_dtensor(tensor)
    assert torch.equal(sharding.local(tensor), tensor.to_local())
    made = sharding.as_shard_of(tensor, sharding.local(tensor).half())
    assert (made.shape, made.dtype, made.placements) == ((4,), torch.half, tensor.placements)
    assert list(map(sharding.is_box, (Shard(0), _StridedShard(0, split_factor=2), Replicate()))) == [True, True, False]


def sharded_tensors_still_list_their_shards(folder):
    from torch.distributed._shard import sharded_tensor, sharding_spec
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

    offset = [2 * torch.distributed.get_rank()]
    made = sharded_tensor.ones(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
    local = LocalShardsWrapper([torch.ones(2)], [offset])

    for tensor in (made, DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)])):
        assert [(list(at), part.tolist()) for at, part in sharding.listed_shards(tensor)] == [(offset, [1, 1])]


def fsdp1_still_says_where_its_parameters_lie(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel

    for original in (False, True):
        layer = nn.Linear(3, 2)
        declared = {name: parameter.detach().flatten().clone() for name, parameter in layer.named_parameters()}
        wrapper = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=original)
        assert original or hasattr(layer, sharding.FLAT_PARAMETER)
        parts = list(sharding.flattened([wrapper]))
        shapes = [tuple(part.parameter.shape) for part in parts]
        wrapper(torch.ones(3))
        gathered = wrapper._handle.flat_param._full_param_padded.untyped_storage()

        assert [part.places for part in parts] == [[(layer, "weight")], [(layer, "bias")]]
        assert any(part.in_shard.count for part in parts)
        for part, whole, shape in zip(parts, declared.values(), shapes, strict=True):
            at = part.in_shard
            assert torch.equal(part.shard[at.offset : at.offset + at.count], whole[at.start : at.start + at.count])
            assert sharding.shard_shape(part.parameter, at.count) == shape
        assert gathered.size()
        sharding.drop_gathered([wrapper])
        assert not gathered.size()


CASES = [
    a_dtensor_still_has_its_local_part,
    sharded_tensors_still_list_their_shards,
    fsdp1_still_says_where_its_parameters_lie,
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(2, CASES, tmp_path_factory.mktemp("sharding"))


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_two_ranks(results, case):
    outcome(results[case])
