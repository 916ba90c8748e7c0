"""Where one rank of a fit is, as bytes, and how rank 0 gets those of all ranks."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import composite, paths, values
from tensorkeep.ranks.client import PART
from tensorkeep.ranks.rendezvous import shared_store
from tensorkeep.wire import MSGPackSerializer, deserialize_torch_tensor, serialize_torch_tensor
from tensorkeep.wire.tensors import TensorMessage

# What has been done last. After "trained", a validation may be due; after "ending", the plateau schedulers.
Stage = Literal["epoch", "step", "trained", "validated", "ending"]

_PERIOD = 0.002


@dataclass
class FitPlace:
    """It is stored with these field names."""

    stage: Stage
    epoch: int
    step: int
    length: float
    """The number of batches in an epoch."""
    counters: dict[str, Any]
    generators: dict[str, Any]
    metrics: dict[str, torch.Tensor]
    loaders: dict[str, Any]
    """Their `positions`, which of them have `ended`, and the global `generators` with which they go on."""
    validation: dict[str, Any]
    """The states of the generators that the validation loaders hold."""
    reasons: list[str] = field(default_factory=list)
    """Why a resume from here is not exact."""


def to_bytes(place: FitPlace) -> bytes:
    tensors: dict[str, bytes] = {}

    def refer(value: Any, keys: paths.Keys) -> Any:
        is_array = type(value) is np.ndarray and value.dtype.kind in "biuf"
        if is_array or isinstance(value, torch.Tensor):
            name = f"{'array' if is_array else 'tensor'} {len(tensors)}"
            tensors[name] = serialize_torch_tensor(torch.from_numpy(value.copy()) if is_array else value).to_bytes()
            return values.Ref(name)
        if composite.take_apart(value):
            raise UnsupportedError(f"{paths.join(keys)} is a {type(value).__name__}")
        return value

    return MSGPackSerializer.dumps((values.encode(vars(place), refer), tensors))


def from_bytes(data: bytes) -> FitPlace:
    encoded, tensors = MSGPackSerializer.loads(data)

    def tensor(name: str) -> Any:
        found = deserialize_torch_tensor(TensorMessage.from_bytes(tensors[name]))
        return found.numpy() if name.startswith("array") else found

    return FitPlace(**values.decode(encoded, tensor, "The place of the fit"))


def gather(own: bytes, name: str, timeout: float) -> list[bytes | None]:
    """On rank 0, the bytes of each rank that comes in time.

    This is no collective, since Lightning also saves from signal handlers and after an error on a single rank.
    """
    found: list[bytes | None] = [own]
    with suppress(dist.DistError):
        if (store := shared_store(f"lightning/{name}", timeout)) is None:
            return found
        if rank := dist.get_rank():
            store.delete_key(f"{rank}")
            for at in range(0, len(own), PART):
                store.append(f"{rank}", own[at : at + PART])
            store.set(f"{rank}/whole", b"")
            return found
        found += [None] * (dist.get_world_size() - 1)
        deadline = time.monotonic() + timeout
        for rank in range(1, len(found)):
            while not (has_come := store.check([f"{rank}/whole"])) and time.monotonic() < deadline:
                time.sleep(_PERIOD)
            if has_come:
                found[rank] = store.get(f"{rank}")
                store.delete_key(f"{rank}/whole")
                store.delete_key(f"{rank}")
    return found
