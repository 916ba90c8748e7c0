"""Host memory for snapshots, in slots that are used again and again: fresh pages are slower than disks."""

import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorkeep.devices import memory
from tensorkeep.devices.device import Device
from tensorkeep.format.index import SMALLEST_CHUNK
from tensorkeep.runtime import forks, interrupts, threads

BLOCK = 1 << 23

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Slot:
    """Memory that starts on a page, as direct I/O needs. One thread uses it at a time, and no forked child."""

    def __init__(self, size: int) -> None:
        spare = memory.HUGE_PAGE if size >= memory.HUGE_PAGE else 0
        if sys.platform == "linux":
            mapping = mmap.mmap(-1, size + spare, flags=mmap.MAP_PRIVATE)
            _mappings.add(mapping)
            # A loader's fork would make every page copy-on-write, and the next save many times slower.
            mapping.madvise(mmap.MADV_DONTFORK)
            with suppress(OSError):
                mapping.madvise(memory.MADV_HUGEPAGE)
        else:
            mapping = mmap.mmap(-1, size + spare)
        skip = -memory.address(memoryview(mapping)) % spare if spare else 0
        self.view = memoryview(mapping)[skip : skip + size]
        self._is_pinned = False

    def pin(self, device: Device) -> None:
        """Page-lock the memory for as long as the slot lives, if `device` gains by that."""
        if not self._is_pinned and (unpin := device.pin(self.view)):
            self._is_pinned, owner = True, forks.Owner()
            weakref.finalize(self, lambda: owner.is_here and unpin()).atexit = False


class _Pool:
    """One process's slots: those that are free, how many there are, and how many to make ahead. Under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free: list[Slot] = []
        self.count = self.wanted = 0


class Arena:
    """The staging memory of one session: at most `capacity` slots of `block` bytes. Any thread may call it."""

    def __init__(self, limit: int | None) -> None:
        # A limit is shared among a few slots, so that copying and writing still overlap.
        self.block = BLOCK if limit is None else min(max(1 << limit.bit_length() >> 3, SMALLEST_CHUNK), BLOCK)
        self.capacity = sys.maxsize if limit is None else max(limit // self.block, 1)
        self._pool = forks.PerProcess(_Pool)

    def take(self) -> Slot:
        """The slot that was used last. The caller keeps to `capacity`."""
        pool = self._pool.get()
        with pool.lock:
            if pool.free:
                return pool.free.pop()
            pool.count += 1
        return Slot(self.block)

    def give(self, slot: Slot) -> None:
        pool = self._pool.get()
        with pool.lock:
            pool.free.append(slot)

    @interrupts.held()
    def warm(self, size: int, devices: Sequence[Device]) -> None:
        """Get `size` bytes ready in the background, for copies from `devices`."""
        pool = self._pool.get()
        pool.wanted = min(-(-size // self.block), self.capacity) if size >= self.block else 0
        if pool.count < pool.wanted:
            threads.thread("warm", lambda: self._touch(pool, devices), daemon=True).start()

    def _touch(self, pool: _Pool, devices: Sequence[Device]) -> None:
        while True:
            with pool.lock:
                if pool.count >= pool.wanted:
                    return
                pool.count += 1
                # After `release` this is another list, and the slot goes with it.
                free = pool.free
            slot = Slot(self.block)
            np.frombuffer(slot.view, np.uint8).fill(0)
            for device in devices:
                slot.pin(device)
            with pool.lock:
                free.append(slot)

    def release(self) -> None:
        pool = self._pool.get()
        pool.wanted, pool.count, pool.free = 0, 0, []


@forks.in_child
def _disown() -> None:
    # These mappings do not exist in the child. Freeing one would unmap whatever has its address by then.
    # A reference from Python would not do: those are dropped when the interpreter ends.
    for mapping in list(_mappings):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
    _mappings.clear()
