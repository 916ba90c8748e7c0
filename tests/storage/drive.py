"""Writing and reading a store's files the way the engine does."""

import mmap
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tensorkeep.storage.store import PAGE

MIB = 1 << 20
ATTEMPT = "0123456789abcdef"


def noise(size):
    return random.Random(size).randbytes(size)


def write(store, name, data, block=8 * MIB):
    writer = store.create(name, len(data))

    def send(offset):
        piece = data[offset : offset + block]
        memory = memoryview(mmap.mmap(-1, len(piece)))
        memory[:] = piece
        writer.write(offset, memory)
        # The memory is the caller's again.
        memory[:] = bytes(len(piece))

    with ThreadPoolExecutor(4) as pool:
        try:
            list(pool.map(send, range(0, len(data), block)))
            writer.finish()
        except BaseException:
            writer.abort()
            raise


def read(store, name, offset, length):
    with closing(store.open(name)) as reader:
        return bytes(reader.read(offset, length, memoryview(mmap.mmap(-1, length + 2 * PAGE))))


def commit(store, data, replaces=None):
    if store.has_lock:
        store.announce(f"{ATTEMPT}.draft", b"")
    store.commit("manifest.json", data, attempt=ATTEMPT, replaces=replaces)
