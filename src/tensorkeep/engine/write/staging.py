"""The blocks of one save in the arena: filling them from the live tensors, and looking at what they hold."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import xxhash

from tensorkeep import devices
from tensorkeep.compat.tensors import version
from tensorkeep.devices import memory
from tensorkeep.devices.arena import Arena, Slot
from tensorkeep.engine.write.layout import Block, Layout
from tensorkeep.errors import CheckpointError
from tensorkeep.format import index
from tensorkeep.runtime.threads import ThreadGroup


class Inspection(NamedTuple):
    # Extent by extent.
    checksums: list[bytes]
    has_nan: bool


class Staging:
    """The snapshot of one save. It is made on the training thread, and then used by all of `threads`.

    Blocks go by their numbers in the layout. Each one is reserved, filled, waited for, inspected and released, in
    that order and by one thread at a time. Every wait ends once `threads` has failed and `wake` is called.
    """

    def __init__(self, layout: Layout, tensors: list[torch.Tensor], arena: Arena, threads: ThreadGroup) -> None:
        self.capacity = arena.capacity
        self.inspections: dict[int, Inspection | None] = {}
        self._layout, self._tensors, self._arena, self._threads = layout, tensors, arena, threads
        self._versions = {
            at: version(tensors[at])
            for at, part in enumerate(layout.parts)
            if part.deferred and not tensors[at].is_inference()
        }
        self._changed = threading.Condition()
        self._slots: dict[int, Slot] = {}
        # The blocks that are filled, each with the calls that wait for its copies from devices.
        self._filled: dict[int, list[Callable[[], None]]] = {}
        self._devices = devices.holding(tensors)
        for device in self._devices:
            device.follow_training()

    def reserve(self, numbers: Iterable[int]) -> Iterator[int]:
        """Blocks get their slots in order, so the one that writers wait for never lacks one."""
        for number in numbers:
            with self._changed:
                self._changed.wait_for(lambda: self._threads.error or len(self._slots) < self.capacity)
                if self._threads.error:
                    return
                self._slots[number] = self._arena.take()
            yield number

    def fill(self, number: int) -> None:
        block = self._layout.blocks[number]
        self.inspections[number] = self._copy(block, self._slots[number])
        if block.deferred:
            self._check_unchanged(block)
        with self._changed:
            self._filled[number] = [device.record() for device in self._devices]
            self._changed.notify_all()

    def wait_for(self, number: int) -> memoryview:
        """A block's bytes, once they are all there."""
        with self._changed:
            self._changed.wait_for(lambda: self._threads.error or number in self._filled)
        if self._threads.error:
            raise self._threads.error
        for wait in self._filled[number]:
            wait()
        block = self._layout.blocks[number]
        return self._slots[number].view[: block.stop - block.start]

    def inspect(self, number: int, data: memoryview) -> list[bytes]:
        """The block's checksums, extent by extent."""
        found = self.inspections[number] = self.inspections[number] or _inspect(self._layout.blocks[number], data)
        return found.checksums

    def release(self, number: int) -> None:
        with self._changed:
            del self._filled[number]
            self._arena.give(self._slots.pop(number))
            self._changed.notify_all()

    def hold_training(self) -> None:
        for device in self._devices:
            device.hold_training()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Let go of all slots and tensors, once no thread is at work on them."""
        for device in self._devices:
            device.record()()
        while self._slots:
            self._arena.give(self._slots.popitem()[1])
        self._tensors = []

    def _copy(self, block: Block, slot: Slot) -> Inspection | None:
        """Where training does not wait for the copy, the block is inspected on the way."""
        data, base, tensors, parts = slot.view, block.start, self._tensors, self._layout.parts
        head = self._layout.headers[block.file][base : block.stop]
        data[: len(head)] = head
        sources = [memory.bytes_of(tensors[extent.part], parts[extent.part].name) for extent in block.extents]
        if block.deferred and all(sources):
            return _inspect(block, data, sources)
        for extent, source in zip(block.extents, sources, strict=True):
            first, last = extent.start, extent.stop
            start, stop = first if first > base else base, last if last < block.stop else block.stop
            if source is not None:
                memory.copy_bytes(data[start - base : stop - base], source[start - first : stop - first])
            else:
                tensor = tensors[extent.part]
                slot.pin(device := devices.of(tensor.device))
                memory.gather(tensor, start - first, data[start - base : stop - base], device.copy_out)
        return None

    def _check_unchanged(self, block: Block) -> None:
        for extent in block.extents:
            if (at := extent.part) in self._versions and version(self._tensors[at]) != self._versions[at]:
                raise CheckpointError(
                    f"{self._layout.parts[at].name} was changed outside its optimizer's step() while it "
                    'was being saved, so this save is given up. Pass overlap="none" to copy everything at once.'
                )


def _inspect(block: Block, data: memoryview, sources: Sequence[memoryview | None] = ()) -> Inspection:
    """All that is done to a chunk is done while it is in the core's cache. It comes from its source first, if any."""
    base, checksums, has_nan = block.start, [], False
    for extent, source in itertools.zip_longest(block.extents, sources):
        found, first = [], extent.start
        for low, high in index.chunks(max(first, base), min(extent.stop, block.stop), extent.chunk):
            chunk = data[low - base : high - base]
            if source:
                memory.copy_bytes(chunk, source[low - first : high - first])
            found.append(xxhash.xxh3_128_digest(chunk))
            if extent.watched and not has_nan:
                has_nan = memory.has_nan(chunk, extent.watched)
        checksums.append(b"".join(found))
    small = (memory.has_nan(data[low - base : high - base], dtype) for low, high, dtype in block.watched)
    return Inspection(checksums, has_nan or any(small))
