"""How a mark holds tensors. It copies some, and of the others it keeps what shows that they have changed.

That is the address, the version and, except for optimizer state, a sample. A rescue checks them before and after it
reads. A tensor that has once changed between steps, such as a momentum encoder's, is copied from then on if it fits.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from tensorkeep import devices
from tensorkeep.compat import tensors
from tensorkeep.devices import samples
from tensorkeep.devices.gather import Gather, Gathered
from tensorkeep.errors import UnsupportedError
from tensorkeep.runtime import log
from tensorkeep.state.leaves import Leaf, Motion, Role

# The most bytes that one mark copies.
COPY_LIMIT = 1 << 27
# Larger tensors of no known use are left to the checks. They are mostly averages of weights, which change in steps.
_SMALL = 1 << 16
# So many bytes of a tensor are kept to compare, since a write through `.data` does not move its version.
_SAMPLE = 256


class _Part(NamedTuple):
    leaf: Leaf
    number: int
    tensor: torch.Tensor
    # What the state has: the tensor itself, or the `DTensor` that it is a shard of.
    value: Any


class Held(NamedTuple):
    """What a `Holding` has found at one mark."""

    copies: Gathered
    samples: Gathered
    versions: list[int]


class Holding:
    """Some leaves, for any number of marks during which they keep their memory. It never changes."""

    def __init__(
        self, sources: Iterable[tuple[Leaf, Any]], buffers: Collection[int], restless: Collection[str], room: int
    ) -> None:
        """`buffers` are ids. The `restless` leaves are known to change between steps. Copies may take `room` bytes."""
        self.leaves: list[Leaf] = []
        self._copied: list[_Part] = []
        self._referred: list[_Part] = []
        wanted = []
        for leaf, value in sources:
            self.leaves.append(leaf)
            for number, (_, tensor) in enumerate(leaf.shards):
                if tensor.numel():
                    part = _Part(leaf, number, tensor, value)
                    wanted.append((_urgency(part, id(value) in buffers, restless), tensor.nbytes, part))
        self.room, self.names = room, tuple(leaf.name for leaf in self.leaves)
        for urgency, size, part in sorted(wanted, key=lambda item: item[:2]):
            if urgency < _NEVER and size <= self.room:
                self.room -= size
                self._copied.append(part)
            elif urgency == _MUST:
                raise UnsupportedError(
                    f"{part.leaf.name} is an array or in shared memory, where changes leave no trace, and a mark "
                    f"copies at most {COPY_LIMIT >> 20} MiB. Keep it in an ordinary tensor."
                )
            else:
                self._referred.append(part)
        self._sampled = [part for part in self._referred if not _is_moment(part.leaf)]
        self._copies = Gather([part.tensor for part in self._copied])
        self._samples = Gather([samples.middle(part.tensor, _SAMPLE) for part in self._sampled])
        self._tensors = [part.tensor for part in self._referred]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._counted = [(part, tensor) for part in self._referred for tensor in _counted(part)]
        self._counters = [tensor for _, tensor in self._counted]
        self.devices = devices.holding(part.tensor for _, _, part in wanted)
        self.is_on_streams = all(devices.of(device).has_streams for device in {t.device for t in self._tensors})

    def take(self) -> Held:
        return Held(self._copies.take(), self._samples.take(), tensors.versions(self._counters))

    def moved(self) -> list[str]:
        """The leaves that have other memory by now."""
        if (now := list(map(torch.Tensor.data_ptr, self._tensors))) == self._addresses:
            return []
        return _differing(self._referred, now, self._addresses)

    def written(self, held: Held) -> list[str]:
        """The leaves that torch has been asked to write to."""
        if (now := tensors.versions(self._counters)) == held.versions:
            return []
        return _differing([part for part, _ in self._counted], now, held.versions)

    def altered(self, held: Held, *, may_wait: bool) -> list[str]:
        """The leaves whose samples differ. None must have `moved`. Without `may_wait`, none if one is on a device."""
        if held.samples.by_device and not may_wait:
            return []
        if not (now := self._samples.take()).by_device and now.on_host == held.samples.on_host:
            return []
        return _differing(self._sampled, self._samples.split(now), self._samples.split(held.samples))

    def size_of(self, names: Collection[str]) -> int:
        return sum(part.tensor.nbytes for part in self._referred if part.leaf.name in names)

    def common(self, held: Held) -> Iterator[memoryview]:
        """The samples that are equal on all ranks if those hold the same. This waits for the device."""
        pairs = zip(self._sampled, self._samples.split(held.samples), strict=True)
        return (sample for part, sample in pairs if part.leaf.role is not Role.SHARDED)

    def leaves_of(self, held: Held) -> list[Leaf]:
        """The leaves with the copies in them. The aliases of the others keep their memory while a save reads it."""
        shards = {leaf.name: [(box, tensor.detach()) for box, tensor in leaf.shards] for leaf in self.leaves}
        for part, copy in zip(self._copied, self._copies.tensors(held.copies), strict=True):
            shards[part.leaf.name][part.number] = part.leaf.shards[part.number][0], copy
        return [replace(leaf, shards=shards[leaf.name]) for leaf in self.leaves]


_MUST, _SHOULD, _MAY, _NEVER = range(4)


def _urgency(part: _Part, is_buffer: bool, restless: Collection[str]) -> int:
    """How much a copy is needed."""
    leaf, tensor = part.leaf, part.tensor
    if leaf.name in restless:
        return _SHOULD
    if _is_moment(leaf):
        # The host counts a step that a stuck device never takes.
        return _SHOULD if tensor.is_cpu and not tensor.dim() else _NEVER
    if leaf.is_parameter:
        return _SHOULD if tensor.nbytes <= _SAMPLE else _NEVER
    if not is_buffer and tensor.is_cpu and (tensor.is_shared() or not tensor.untyped_storage().resizable()):
        return _MUST
    return _MAY if is_buffer or tensor.nbytes < _SMALL else _NEVER


def _is_moment(leaf: Leaf) -> bool:
    return leaf.motion is Motion.TRAINED and not leaf.is_parameter


def _counted(part: _Part) -> list[torch.Tensor]:
    """Those whose versions count the writes to it. A write to a `DTensor` does not move its shard's."""
    both = [part.tensor] if part.value is part.tensor else [part.tensor, part.value]
    return [tensor for tensor in both if isinstance(tensor, torch.Tensor) and not tensor.is_inference()]


def _differing(parts: list[_Part], now: list[Any], then: list[Any]) -> list[str]:
    return [part.leaf.name for part, one, other in zip(parts, now, then, strict=True) if one != other]


def describe(changed: Iterable[str]) -> str:
    return f"{log.some(list(dict.fromkeys(changed)), 3)} changed after maybe_save()"
