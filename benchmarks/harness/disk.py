"""The disk by itself, and keeping it fair between contenders."""

import mmap
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tensorkeep.devices.memory import MADV_HUGEPAGE

_NAME = "bytes"
_THREADS = 4
_BLOCK = 8 << 20
_SETTLE_SECONDS_PER_BYTE = 0.1e-9
# Below what makes Linux start to write dirty pages back, with 24 GiB.
_MOST_WARMED = 2 * 10**9


class BareDisk:
    """`O_DIRECT` writes and reads of warm memory, on four threads, with nothing else to do."""

    def __init__(self, folder, size):
        self._folder = folder
        size += -size % mmap.PAGESIZE
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(MADV_HUGEPAGE)
        self._view = memoryview(memory)
        self._words = np.frombuffer(memory, np.uint64)
        # Bytes that no disk can compress or deduplicate.
        random = np.random.SFC64(0)
        for block in np.array_split(self._words, size // _BLOCK + 1):
            block[:] = random.random_raw(len(block))
        self._pool = ThreadPoolExecutor(_THREADS)

    def change(self):
        self._words += 1

    def write(self, name=_NAME):
        fd = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
        # ext4 lets direct writes run side by side only where they do not extend the file.
        os.posix_fallocate(fd, 0, len(self._view))
        self._transfer(os.pwritev, fd)
        os.fsync(fd)
        os.close(fd)

    def read(self):
        fd = os.open(self._folder / _NAME, os.O_RDONLY | os.O_DIRECT)
        self._transfer(os.preadv, fd)
        os.close(fd)

    def _transfer(self, call, fd):
        size = len(self._view)
        moved = sum(self._pool.map(lambda at: call(fd, [self._view[at : at + _BLOCK]], at), range(0, size, _BLOCK)))
        if moved != size:
            raise OSError(f"{self._folder}: moved {moved} of {size} bytes")


def fsync(*paths):
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(folder):
    """Drop the folder's files from the page cache. Only synced pages can be dropped."""
    for path in files(folder):
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def preload(folder):
    """Bring the folder's files into the page cache."""
    block = bytearray(_BLOCK)
    for path in files(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass


def warm_memory(folder, size):
    """Use and free enough page cache for `size` bytes, just before something is timed.

    A virtual machine may give idle memory back to its host. A tool that goes through the page cache would then spend
    seconds on getting it again, and ours, which does not, would look ten times better than it is.
    """
    block = bytes(_BLOCK)
    # The second time round takes in what was given back during the first.
    for _ in range(2):
        with tempfile.TemporaryFile(dir=folder) as file:
            for _ in range(min(size * 5 // 4, _MOST_WARMED) // _BLOCK):
                file.write(block)


def empty(folder):
    """Delete what the folder holds, and let the disk finish with that before anything is timed."""
    size = sum(path.stat().st_size for path in files(folder))
    for path in list(folder.iterdir()):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    os.sync()
    # Freed blocks are discarded after the journal's commit, which nothing can wait for.
    time.sleep(size * _SETTLE_SECONDS_PER_BYTE)
