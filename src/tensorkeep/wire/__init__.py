"""Tensors and values as messages; futures and channels between processes.

The names are those of hivemind, but the bytes are tensorkeep's own. Only `ChannelCache` needs the `peers` extra.
`DHTExpiration` is a time in seconds, as a `float`.
"""

from tensorkeep.wire.channels import ChannelCache
from tensorkeep.wire.expiration import DHTExpiration, HeapEntry, ValueWithExpiration
from tensorkeep.wire.future import FutureStateError, MPFuture
from tensorkeep.wire.serializer import MSGPackSerializer
from tensorkeep.wire.tensors import (
    CompressionType,
    combine_from_streaming,
    deserialize_torch_tensor,
    serialize_torch_tensor,
    split_for_streaming,
)

__all__ = [
    "ChannelCache",
    "CompressionType",
    "DHTExpiration",
    "FutureStateError",
    "HeapEntry",
    "MPFuture",
    "MSGPackSerializer",
    "ValueWithExpiration",
    "combine_from_streaming",
    "deserialize_torch_tensor",
    "serialize_torch_tensor",
    "split_for_streaming",
]
