import torch.distributed as dist

from tensorkeep.compat import distributed
from tests.children import in_child


def test_the_default_group_gives_its_store():
    def work():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        distributed.default_store().set("key", "value")
        return distributed.default_store().clone().get("key")

    assert in_child(work) == b"value"
