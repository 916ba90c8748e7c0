"""Notes between ranks that a framework does not call together, and so cannot meet."""

import os
from typing import Any

import torch.distributed as dist


def board(purpose: str) -> Any:
    """A key-value store that all ranks share; `None` without several ranks. Any thread may use it."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    # After a restart, torchrun's store still has the keys of the attempt before.
    prefix = f"tensorkeep/{purpose}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store().clone())
