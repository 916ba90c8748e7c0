"""Reading shards: the chunks that are wanted, joined into spans, each read, verified and put in place."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import msgspec
import torch

from tensorkeep import devices
from tensorkeep.devices import kernel, memory
from tensorkeep.devices.arena import allocate
from tensorkeep.engine.read.buffers import PinnedBuffers
from tensorkeep.errors import CorruptError
from tensorkeep.format import index, packing
from tensorkeep.format.boxes import Box
from tensorkeep.format.index import Shard
from tensorkeep.format.tree import Read
from tensorkeep.runtime.threads import cores, run_all
from tensorkeep.storage.files import LocalReader
from tensorkeep.storage.store import PAGE, Reader
from tensorkeep.storage.verified import Fetched, Scratch

# Unpacking is work for the cores, and each thread holds two blocks.
_UNPACK_THREADS = 16
# With this many more pinned buffers than threads, a thread reads on while a device copies what it has read.
_AHEAD = 2

# Bytes `first` to `last` of a file, and the memory that they go to as they are. Its `Read` keeps that alive.
_DirectCopy = tuple[int, int, memoryview]
# Is told the file and the shard.
OnDamage = Callable[[str, Shard], None]


class ShardRead(msgspec.Struct, gc=False):
    """Whole chunks of a shard, from byte `start` to `stop` of its file, and the reads that they serve."""

    shard: Shard
    start: int
    stop: int
    copies: list[_DirectCopy] = []
    # Each with its overlap with the shard.
    others: list[tuple[Read, Box]] = []

    @property
    def is_read(self) -> bool:
        """If not, it is only verified."""
        return bool(self.copies or self.others)

    @property
    def is_straight(self) -> bool:
        """Whether all of it goes to one place, as it is stored."""
        is_plain = len(self.copies) == 1 and not self.others and not self.shard.packing
        return is_plain and self.copies[0][:2] == (self.start, self.stop)


@dataclass
class Span:
    """One request to the store."""

    file: str
    start: int
    stop: int
    shards: list[ShardRead]

    @property
    def is_packed(self) -> bool:
        return self.shards[0].shard.packing is not None

    def stored(self) -> tuple[int, int]:
        """The bytes to ask the store for."""
        first, last = self.shards[0], self.shards[-1]
        start, _ = first.shard.stored(self.start, min(first.stop, self.stop))
        _, stop = last.shard.stored(max(last.start, self.start), self.stop)
        return start, stop


def shard_read(shard: Shard, reads: list[tuple[Read, Box]]) -> ShardRead:
    """Each read comes with its overlap with the shard."""
    wanted = ShardRead(shard, shard.start, shard.stop)
    if reads[0][1] != shard.box:
        itemsize, spans = reads[0][0].stored.dtype.itemsize, [overlap.span(shard.box) for _, overlap in reads]
        start = shard.start + min(first for first, _ in spans) * itemsize
        stop = shard.start + max(last for _, last in spans) * itemsize
        wanted.start = max(start - start % shard.chunk, shard.start)
        wanted.stop = min(stop + -stop % shard.chunk, shard.stop)
    for read, overlap in reads:
        if copy := _direct_copy(shard, read, overlap):
            wanted.copies.append(copy)
        else:
            wanted.others.append((read, overlap))
    return wanted


def join(file: str, shards: Iterable[ShardRead], size: int) -> list[Span]:
    """Spans of up to `size` bytes, a power of two, or of one chunk where that is more."""
    spans: list[Span] = []
    for wanted in sorted(shards, key=lambda wanted: wanted.start):
        for start, stop in index.chunks(wanted.start, wanted.stop, max(size, wanted.shard.chunk)):
            last = spans[-1] if spans else None
            if last and start - last.stop <= PAGE and (stop - 1) // size == last.start // size:
                last.stop = stop
                last.shards.append(wanted)
            else:
                spans.append(Span(file, start, stop, [wanted]))
    return spans


def read(
    spans: Sequence[Span],
    open_file: Callable[[str], Reader],
    on_damage: OnDamage,
    threads: int,
    progress: Callable[[int], None] = lambda size: None,
) -> None:
    """Spans of one file are next to each other, so only a few files are open at a time."""
    readers: dict[str, Reader] = {}
    left = dict.fromkeys((span.file for span in spans), 0)
    for span in spans:
        left[span.file] += 1
    locks = {file: threading.Lock() for file in left}
    longest = max((span.stop - span.start for span in spans), default=0)
    scratch, unpacked = (Scratch(longest, allocate) for _ in range(2))
    targets = devices.holding(read.into for span in spans for wanted in span.shards for read, _ in wanted.others)
    pinned: PinnedBuffers | None = None
    # Threads beyond the cores are there to wait for the store. Hashing, they would only fight over the GIL.
    computing = threading.Semaphore(cores())

    def work(span: Span) -> None:
        with locks[span.file]:
            if span.file not in readers:
                readers[span.file] = open_file(span.file)
        reader, (start, stop) = readers[span.file], span.stored()
        is_straight = all(wanted.is_straight for wanted in span.shards)
        if not (is_straight and _copy_cached(span, reader)):
            with pinned.lend() if pinned else nullcontext() as lent:
                # What goes to a device is in the pinned buffer, whether it is read or unpacked there.
                room = (lent or unpacked.view) if span.is_packed else None
                buffer = scratch.view if room else lent or scratch.view
                fetched = Fetched(reader, start, stop, buffer, from_cache=span.shards[0].is_read)
                with computing:
                    if not (is_straight and _copy_straight(span, fetched.unchecked(start, stop))):
                        _deliver(span, fetched, room, on_damage)
        progress(stop - start)
        with locks[span.file]:
            left[span.file] -= 1
            if not left[span.file]:
                readers.pop(span.file).close()

    try:
        if spans and spans[0].shards[0].is_read:
            first = readers[spans[0].file] = open_file(spans[0].file)
            if first.read_cached(0, memoryview(bytearray(1))):
                threads = min(threads, cores())
        if any(span.is_packed for span in spans):
            threads = max(threads, min(cores(), _UNPACK_THREADS))
        pinned = PinnedBuffers.for_devices(targets, min(threads + _AHEAD, len(spans)), longest + 2 * PAGE)
        run_all("read", min(threads, len(spans)), spans, work)
    finally:
        for reader in readers.values():
            reader.close()
        if pinned:
            pinned.close()


def _copy_cached(span: Span, reader: Reader) -> bool:
    """From a file that is in memory, bytes are copied just once. False if the span has to be read."""
    if not isinstance(reader, LocalReader):
        return False
    # Only the compiled kernel survives a mapped file that fails.
    if not kernel.HASH_ADDRESS:
        return _copy_straight(span, None, reader.read_cached)
    # An error is left to the read, which can say what it is.
    with suppress(OSError):
        return (data := reader.map_cached(span.start, span.stop)) is not None and _copy_straight(span, data)
    return False


def _copy_straight(span: Span, data: memoryview | None, fill: Callable[[int, memoryview], bool] | None = None) -> bool:
    """Copy the span's bytes from `data`, or by `fill`, and verify them on the way, in one call of the kernel.

    False if the span has to be delivered the ordinary way, which is also what reports damage.
    """
    if data is not None and len(data) != span.stop - span.start:
        return False
    jobs, expected, is_intact = list[kernel.Job](), [], False
    try:
        for wanted in span.shards:
            shard, (first, _, whole) = wanted.shard, wanted.copies[0]
            start, stop = max(first, span.start), min(wanted.stop, span.stop)
            target = whole[start - first : stop - first]
            if fill and not fill(start, target):
                return False
            jobs.append(
                (target, data and data[start - span.start : stop - span.start], start, shard.chunk, kernel.NO_SEARCH)
            )
            expected.append(shard.checksums_of(start, stop))
        is_intact = kernel.run(jobs)[0] == expected
    finally:
        # Damaged bytes must not stay in a live tensor, where they would pass for weights.
        for target, *_ in () if is_intact else jobs:
            target[:] = bytes(len(target))
    return is_intact


def _deliver(span: Span, fetched: Fetched, room: memoryview | None, on_damage: OnDamage) -> None:
    """`room` is for unpacking a span of a packed file."""
    base = span.start
    for wanted in span.shards:
        shard = wanted.shard
        start, stop = max(wanted.start, base), min(wanted.stop, span.stop)
        for low, high in index.chunks(start, stop, shard.chunk):
            begin, end = shard.stored(low, high)
            chunk = fetched.chunk(begin, end, shard.checksum(low))
            if room and chunk and wanted.is_read:
                chunk = _unpack(shard, low, chunk, room[low - base : high - base])
            if chunk is None:
                on_damage(span.file, shard)
                break
            # Copied now, while hashing has left it in the cache.
            for first, last, target in wanted.copies:
                if first <= low and high <= last:
                    memory.copy_bytes(target[low - first : high - first], chunk)
                elif (begin := max(first, low)) < (end := min(last, high)):
                    memory.copy_bytes(target[begin - first : end - first], chunk[begin - low : end - low])
        else:
            for read, overlap in wanted.others:
                data = room[start - base : stop - base] if room else fetched.unchecked(start, stop)
                _place(shard, data, start, read, overlap)


def _unpack(shard: Shard, start: int, chunk: memoryview, into: memoryview) -> memoryview | None:
    try:
        packing.unpack(shard, start, chunk, into)
    except CorruptError:
        return None
    return into


def _direct_copy(shard: Shard, read: Read, overlap: Box) -> _DirectCopy | None:
    into = memory.bytes_of(read.into, read.stored.name)
    if into is None or read.into.dtype != read.stored.dtype:
        return None
    if shard.box == read.box:
        return shard.start, shard.stop, into
    (first, last), (target, end) = overlap.span(shard.box), overlap.span(read.box)
    if not last - first == end - target == overlap.volume:
        return None
    size = read.stored.dtype.itemsize
    return shard.start + first * size, shard.start + last * size, into[target * size : end * size]


def _place(shard: Shard, data: memoryview, start: int, read: Read, overlap: Box) -> None:
    flat = memory.as_tensor(data, read.stored.dtype)
    first, at = (start - shard.start) // flat.itemsize, 0
    for run in shard.box.runs(first, first + len(flat)):
        if part := run.overlap(overlap):
            source: torch.Tensor = flat[at : at + run.volume].view(run.size)
            devices.of(read.into.device).copy_in(read.into.detach()[part.within(read.box)], source[part.within(run)])
        at += run.volume
