"""The private names in what `torch.save` and `torch.distributed.checkpoint` write."""

from collections import OrderedDict
from typing import Any

import torch


def rebuild_call(
    storage: object, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype | None
) -> tuple[Any, ...]:
    """A tensor as `__reduce__` gives it. `dtype` is for a storage that has no type of its own."""
    common: tuple[Any, ...] = storage, 0, shape, strides, False, OrderedDict()
    if dtype is None:
        return torch._utils._rebuild_tensor_v2, common
    return torch._utils._rebuild_tensor_v3, (*common, dtype)


def storage_bytes(storage: torch.storage.TypedStorage | torch.UntypedStorage) -> bytes:
    """The bytes of a storage that a pickler meets in a tensor. The public `untyped()` warns."""
    untyped = storage if isinstance(storage, torch.UntypedStorage) else storage._untyped_storage
    return torch.empty(0, dtype=torch.uint8).set_(untyped).numpy().tobytes()


def dcp_location(file: str, offset: int, length: int) -> object:
    """Where an item lies, as a DCP index says it."""
    # It takes a second to import.
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
