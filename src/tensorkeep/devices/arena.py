"""Host memory for snapshots, in slots that are used again and again: fresh pages are slower than disks."""

import ctypes
import mmap
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tensorkeep.devices import memory
from tensorkeep.devices.device import Device
from tensorkeep.format.index import SMALLEST_CHUNK
from tensorkeep.runtime import forks, interrupts, log, threads

BLOCK = 1 << 23
# Pinning holds up other calls of the driver, so even a large arena is pinned in pieces.
_LARGEST_PIECE = 1 << 30
# Each file ends in a block that is not full, and the first save should find those pinned too.
_MOST_EXTRA_SLOTS = 8

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def allocate(size: int) -> memoryview:
    """Memory that starts on a page, as direct I/O needs. No forked child has it."""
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
    return memoryview(mapping)[skip : skip + size]


class Slot:
    """The memory for one block: its own, or a part of a pinned `piece`. One thread uses it at a time."""

    def __init__(self, size: int, piece: memoryview | None = None) -> None:
        self.view = allocate(size) if piece is None else piece[:size]


class _Pool:
    """One arena's slots: those that are free, how many there are, and how many to make ahead. Under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free: list[Slot] = []
        self.count = self.wanted = 0
        # The rest is under the lock of `_Spares`. These are all slots that are pinned, free or not.
        self.pinned: list[Slot] = []
        # Why no more can be pinned, and whether the program has been told.
        self.failure: str | None = None
        self.has_warned = False


class _Spares:
    """The pinned slots that a process keeps for the next arena, by size. `lock` is also held while pinning."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.slots: dict[int, list[Slot]] = defaultdict(list)
        # Whether the arena that left them had warned that pinning fails.
        self.has_warned = False


_spares = forks.PerProcess(_Spares)


class Arena:
    """The staging memory of one session: at most `capacity` slots of `block` bytes. Any thread may call it."""

    def __init__(self, limit: float | None) -> None:
        limit = None if limit is None else int(limit)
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

    def pin(self, slots: int, device: Device) -> None:
        """Before a save from `device`: have that many slots pinned, or say once that they cannot be."""
        pool = self._pool.get()
        pool.wanted = max(pool.wanted if pool.pinned else 0, min(slots, self.capacity))
        self._pin(pool, device)
        if pool.failure and not pool.has_warned:
            pool.has_warned = True
            log.warn(
                f"Host memory cannot be pinned ({pool.failure}), so training waits for the copies of each save. "
                "Raise the limit on locked memory, or pass a smaller staging_limit."
            )

    @interrupts.held()
    def warm(self, size: int, devices: Sequence[Device], *, for_others: bool = False) -> None:
        """Get `size` bytes ready in the background, for copies from `devices`.

        Memory that is pinned `for_others` goes to the arena that next needs some.
        """
        pool, slots = self._pool.get(), -(-size // self.block)
        if device := next((device for device in devices if device.has_streams), None):
            pool.wanted = min(slots + min(slots + 2, _MOST_EXTRA_SLOTS), self.capacity)

            def pin() -> None:
                with _spares.get().lock:
                    self._pin(pool, device)
                    if for_others:
                        self.release(keep_pinned=True)

            # No daemon: a thread that is inside the driver when the interpreter ends would abort the process.
            threads.thread("warm", pin, daemon=False).start()
        elif not for_others:
            pool.wanted = min(slots, self.capacity) if size >= self.block else 0
            if pool.count < pool.wanted:
                threads.thread("warm", lambda: self._touch(pool), daemon=True).start()

    def _touch(self, pool: _Pool) -> None:
        while True:
            with pool.lock:
                if pool.count >= pool.wanted or pool.pinned:
                    return
                pool.count += 1
                # After `release` this is another list, and the slot goes with it.
                free = pool.free
            slot = Slot(self.block)
            np.frombuffer(slot.view, np.uint8).fill(0)
            with pool.lock:
                free.append(slot)

    def _pin(self, pool: _Pool, device: Device) -> None:
        spares, block = _spares.get(), self.block
        if len(pool.pinned) >= pool.wanted:
            return
        with spares.lock:
            pool.has_warned, spares.has_warned = pool.has_warned or spares.has_warned, False
            while (missing := pool.wanted - len(pool.pinned)) > 0 and not pool.failure:
                if not (slots := spares.slots.pop(block, None)):
                    try:
                        piece = device.pinned(min(missing * block, _LARGEST_PIECE), allocate)
                    except (RuntimeError, OSError) as error:
                        pool.failure = str(error).partition("\n")[0] or type(error).__name__
                        return
                    slots = [Slot(block, piece[start:]) for start in range(0, len(piece), block)]
                with pool.lock:
                    # Slots from before the state came to the device are of no more use.
                    pool.free = (pool.free if pool.pinned else []) + slots
                    pool.pinned += slots

    def release(self, *, keep_pinned: bool = False) -> None:
        """`keep_pinned` leaves what is pinned to the next arena. No save may be under way then."""
        pool, spares = self._pool.get(), _spares.get()
        pool.wanted = 0
        with spares.lock:
            if keep_pinned and (pool.pinned or pool.failure):
                spares.slots[self.block] += pool.pinned
                spares.has_warned = bool(pool.failure) and pool.has_warned
            pool.count, pool.free, pool.pinned, pool.failure = 0, [], [], None


@forks.in_child
def _disown() -> None:
    # These mappings do not exist in the child. Freeing one would unmap whatever has its address by then.
    # A reference from Python would not do: those are dropped when the interpreter ends.
    for mapping in list(_mappings):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mapping))
    _mappings.clear()
