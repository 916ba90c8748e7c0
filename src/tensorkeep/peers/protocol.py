"""What both ends of a connection agree on: the calls, the limits, and how errors and bytes travel."""

import os
from collections.abc import Iterable, Iterator
from typing import Annotated

import grpc
import msgspec
import torch

from tensorkeep.devices import memory
from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, UnsupportedError
from tensorkeep.format.manifest import Count
from tensorkeep.wire import serialize_torch_tensor, split_for_streaming
from tensorkeep.wire.tensors import TensorMessage

# Each call takes one MessagePack tuple of arguments, and answers with a stream of messages.
SERVICE = "/tensorkeep.Peer.v1/"
TOKEN_KEY = "token-bin"

# The most bytes that one range of a file, or one call for tensors, may have.
LARGEST_READ = 1 << 23
# How many reads in flight keep a peer busy.
READ_THREADS = 4
PART = 1 << 20
LARGEST_MESSAGE = 1 << 24

Length = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_READ)]
# An offset in a file, and a length.
Range = tuple[Count, Length]

STATUS: dict[type[CheckpointError], grpc.StatusCode] = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    CorruptError: grpc.StatusCode.DATA_LOSS,
    UnsupportedError: grpc.StatusCode.FAILED_PRECONDITION,
}


def token_from_environment() -> str | None:
    return os.environ.get("TENSORKEEP_TOKEN") or None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parts(message: TensorMessage) -> Iterable[bytes]:
    return (part.to_bytes() for part in split_for_streaming(message, PART))


def byte_parts(data: memoryview) -> Iterator[bytes]:
    """`data` must stay as it is until the last part has been taken."""
    tensor = memory.as_tensor(data, torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")
    yield from parts(serialize_torch_tensor(tensor, allow_inplace=True))
