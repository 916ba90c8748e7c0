"""Private names of `torch.distributed`."""

from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    """The rendezvous store of the default process group."""
    return dist.distributed_c10d._get_default_store()
