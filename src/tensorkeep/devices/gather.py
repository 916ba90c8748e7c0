"""Copies of many small tensors, made again and again with one call for each device and no wait for any."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tensorkeep.devices import memory


class Gathered(NamedTuple):
    """The bytes of a `Gather`'s tensors at one moment: those that the host has read, and the others where they live."""

    on_host: bytes
    by_device: list[torch.Tensor]


class Gather:
    """The tensors must keep their memory for as long as `take` is called. Any thread may call it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        self._views: list[memoryview] = []
        # By device: views of bytes, and the tensors that have to be laid out first.
        self._parts: dict[torch.device, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        on_host, places = [], defaultdict(list)
        for at, tensor in enumerate(self._tensors):
            if (view := memory.bytes_of(tensor)) is not None:
                self._views.append(view)
                on_host.append(at)
                continue
            is_odd = not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg()
            self._parts[tensor.device][is_odd].append(tensor if is_odd else _as_bytes(tensor))
            places[tensor.device, is_odd].append(at)
        self._order = [on_host, *(places[device, False] + places[device, True] for device in self._parts)]

    def take(self) -> Gathered:
        """On a device the copy is queued on the calling thread's stream."""
        joined = [torch.cat([*views, *map(_as_bytes, odd)]) for views, odd in self._parts.values()]
        return Gathered(b"".join(self._views), joined)

    def split(self, gathered: Gathered) -> list[memoryview]:
        """Each tensor's bytes. This waits for the calling thread's stream."""
        found = {}
        wholes = [memoryview(gathered.on_host), *(whole.cpu().numpy().data for whole in gathered.by_device)]
        for positions, rest in zip(self._order, wholes, strict=True):
            for at in positions:
                size = self._tensors[at].nbytes
                found[at], rest = rest[:size], rest[size:]
        return [found[at] for at in range(len(found))]

    def tensors(self, gathered: Gathered) -> list[torch.Tensor]:
        """Like `split`, as new tensors on the CPU."""
        pairs = zip(self.split(gathered), self._tensors, strict=True)
        return [torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape) for data, like in pairs]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return memory.flat(tensor).view(torch.uint8)
