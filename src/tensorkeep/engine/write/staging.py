"""The blocks of one save in the arena: filling them from the live tensors, and handing them to the writers."""

import threading
from collections.abc import Iterable, Iterator

import torch

from tensorkeep import devices
from tensorkeep.devices import kernel, memory
from tensorkeep.devices.arena import Arena, Slot
from tensorkeep.devices.device import Marker, wait_for
from tensorkeep.engine.write.frozen import FrozenBlocks, Known
from tensorkeep.engine.write.inspection import Inspection, inspect
from tensorkeep.engine.write.layout import Block, Layout
from tensorkeep.engine.write.ordering import Ordering
from tensorkeep.runtime.threads import ThreadGroup


class Staging:
    """The snapshot of one save. It is made on the training thread, and then used by all of `threads`.

    Blocks go by their numbers in the layout. Each one is reserved, filled, waited for, inspected and released, in
    that order and by one thread at a time. Every wait for another thread ends once `threads` has failed and `wake`
    is called.
    """

    def __init__(
        self, layout: Layout, tensors: list[torch.Tensor], arena: Arena, threads: ThreadGroup, frozen: FrozenBlocks
    ) -> None:
        self.capacity = arena.capacity
        self.ordering = Ordering(layout.parts, tensors, threads)
        self._layout, self._arena, self._threads, self._frozen = layout, arena, threads, frozen
        # By position, those that are still to be copied.
        self._tensors = dict(enumerate(tensors))
        self._changed = threading.Condition()
        self._slots: dict[int, Slot] = {}
        # The blocks that are filled, each with the ends of its copies from devices.
        self._filled: dict[int, list[Marker]] = {}
        if device := next((device for device in self.ordering.devices if device.has_streams), None):
            arena.pin(len(layout.blocks), device)
        # The blocks that are as an earlier save found them.
        self.unchanged = frozen.unchanged(layout, tensors, arena)
        # The slots that hold such a block, or one that the next save may find so.
        self._kept = {number: known.slot for number, known in self.unchanged.items() if known.slot}
        self.inspections: dict[int, Inspection | None] = {n: known.inspection for n, known in self.unchanged.items()}

    def reserve(self, numbers: Iterable[int]) -> Iterator[int]:
        """Blocks get their slots in order, so the one that writers wait for never lacks one."""
        for number in numbers:
            with self._changed:
                self._changed.wait_for(lambda: self._threads.error or len(self._slots) < self.capacity)
                if self._threads.error:
                    return
                self._slots[number] = self._kept.get(number) or self._arena.take()
            yield number

    def fill(self, number: int) -> None:
        block = self._layout.blocks[number]
        if self._kept.pop(number, None) is None:
            self.inspections[number] = self._copy(block, self._slots[number])
        if block.deferred:
            self.ordering.check(extent.part for extent in block.extents)
        copied = self.ordering.record()
        with self._changed:
            self._filled[number] = copied
            self._changed.notify_all()

    def wait_for(self, number: int) -> memoryview:
        """A block's bytes, once they are all there."""
        with self._changed:
            self._changed.wait_for(lambda: self._threads.error or number in self._filled)
        if self._threads.error:
            raise self._threads.error
        wait_for(self._filled[number])
        block = self._layout.blocks[number]
        return self._slots[number].view[: block.stop - block.start]

    def inspect(self, number: int, data: memoryview) -> list[bytes]:
        """The block's checksums, extent by extent."""
        found = self.inspections[number] = self.inspections.get(number) or inspect(self._layout.blocks[number], data)
        return found.checksums

    def release(self, number: int, is_intact: bool = False) -> None:
        """`is_intact` says that the slot still holds the block."""
        blocks = self._layout.blocks
        with self._changed:
            del self._filled[number]
            slot = self._slots.pop(number)
            if is_intact and blocks[number].file in self._frozen.files and len(blocks) <= self.capacity:
                self._kept[number] = slot
            else:
                self._arena.give(slot)
            self._changed.notify_all()

    def drop_eager(self) -> None:
        """Once they are copied. Some are temporaries, which would otherwise fill the device until the store is done."""
        parts = self._layout.parts
        with self._changed:
            self._tensors = {at: tensor for at, tensor in self._tensors.items() if parts[at].deferred}

    def drop_all(self) -> None:
        """Once all copies are queued: wait for them, and let go of the tensors."""
        wait_for(self.ordering.record())
        self.ordering.check_last()
        with self._changed:
            self._tensors = {}

    def keep_frozen(self) -> None:
        """Once all blocks are written: leave those of frozen weights to the next save."""
        files, blocks = self._frozen.files, self._layout.blocks
        found = {n: known for n, known in self.inspections.items() if known and blocks[n].file in files}
        self._frozen.keep({n: Known(inspection, self._kept.pop(n, None)) for n, inspection in found.items()})

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Let go of all slots and tensors, once no thread is at work on them. Does not raise."""
        self.ordering.close()
        for slot in {*self._slots.values(), *self._kept.values()}:
            self._arena.give(slot)
        self._slots, self._kept, self._tensors, self.unchanged = {}, {}, {}, {}

    def _copy(self, block: Block, slot: Slot) -> Inspection | None:
        """Where training does not wait for the copy, the block is inspected on the way."""
        data, base, tensors, parts = slot.view, block.start, self._tensors, self._layout.parts
        head = self._layout.headers[block.file][base : block.stop]
        data[: len(head)] = head
        sources = [memory.bytes_of(tensors[extent.part], parts[extent.part].name) for extent in block.extents]
        if block.deferred and all(sources):
            return inspect(block, data, sources)
        copies: list[kernel.Job] = []
        for extent, source in zip(block.extents, sources, strict=True):
            first, last = extent.start, extent.stop
            start, stop = first if first > base else base, last if last < block.stop else block.stop
            if source is not None:
                copies.append(
                    (data[start - base : stop - base], source[start - first : stop - first], 0, 0, kernel.NO_SEARCH)
                )
            else:
                tensor = tensors[extent.part]
                device = devices.of(tensor.device)
                memory.gather(tensor, start - first, data[start - base : stop - base], device.copy_out)
        if copies:
            kernel.run(copies)
        return None
