"""The key-value store that all ranks share."""

import os
from typing import Any

import torch.distributed as dist

from tensorkeep.compat.distributed import default_store


def world() -> Any:
    """The default process group, if there is one."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def prefix() -> str:
    # After a restart, torchrun's store still has the keys of the attempt before.
    return f"tensorkeep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


def shared_store(purpose: str) -> Any:
    """For ranks that a framework does not call together; `None` without several ranks. Any thread may use it."""
    if not world() or dist.get_world_size() == 1:
        return None
    return dist.distributed_c10d.PrefixStore(f"{prefix()}/{purpose}", default_store().clone())
