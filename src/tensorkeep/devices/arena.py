"""Host memory for snapshots, in slots that are used again and again: fresh pages are slower than disks."""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from contextlib import suppress

from tensorkeep.devices import cuda, memory
from tensorkeep.format.index import SMALLEST_CHUNK
from tensorkeep.runtime import interrupts

BLOCK = 1 << 23
_HUGE_PAGE = 1 << 21

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Slot:
    """Memory that starts on a page, as direct I/O needs."""

    def __init__(self, size: int) -> None:
        spare = _HUGE_PAGE if size >= _HUGE_PAGE else 0
        if sys.platform == "linux":
            mapping = mmap.mmap(-1, size + spare, flags=mmap.MAP_PRIVATE)
            _mappings.add(mapping)
            # A loader's fork would make every page copy-on-write, and the next save many times slower.
            mapping.madvise(mmap.MADV_DONTFORK)
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        else:
            mapping = mmap.mmap(-1, size + spare)
        base = memory.address(memoryview(mapping))
        skip = -base % spare if spare else 0
        self.view, self.address = memoryview(mapping)[skip : skip + size], base + skip
        self._pinned = False

    def pin(self) -> None:
        if not self._pinned:
            self._pinned = True
            cuda.pin(self, self.address, len(self.view))


class Arena:
    def __init__(self, limit: int | None) -> None:
        # A limit is shared among a few slots, so that copying and writing still overlap.
        self.block = BLOCK if limit is None else min(max(1 << limit.bit_length() >> 3, SMALLEST_CHUNK), BLOCK)
        self.capacity = sys.maxsize if limit is None else max(limit // self.block, 1)
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._free: list[Slot] = []
        self._count = self._wanted = 0

    def take(self) -> Slot:
        """The slot that was used last. The caller keeps to `capacity`."""
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            if self._free:
                return self._free.pop()
            self._count += 1
        return Slot(self.block)

    def give(self, slot: Slot) -> None:
        with self._lock:
            self._free.append(slot)

    @interrupts.held()
    def warm(self, size: int, pin: bool) -> None:
        """Get `size` bytes ready in the background."""
        self._wanted = min(-(-size // self.block), self.capacity) if size >= self.block else 0
        if self._count < self._wanted and self._process == os.getpid():
            threading.Thread(target=self._touch, args=(pin,), name="tensorkeep-warm", daemon=True).start()

    def _touch(self, pin: bool) -> None:
        while True:
            with self._lock:
                if self._count >= self._wanted:
                    return
                self._count += 1
                free = self._free
            slot = Slot(self.block)
            ctypes.memset(slot.address, 0, self.block)
            if pin:
                slot.pin()
            with self._lock:
                free.append(slot)

    def release(self) -> None:
        self._wanted, self._count, self._free = 0, 0, []


def _disown_in_child() -> None:
    # These mappings do not exist in the child. Freeing one would unmap whatever has its address by then.
    for mapping in list(_mappings):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
    _mappings.clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_disown_in_child)
