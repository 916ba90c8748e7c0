"""Reading shards: the chunks that are wanted, joined into spans, each read, verified and put in place."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec
import torch
import xxhash

from tensorkeep.devices import memory
from tensorkeep.devices.arena import Slot
from tensorkeep.engine import packing
from tensorkeep.errors import CorruptError
from tensorkeep.format import index
from tensorkeep.format.boxes import Box
from tensorkeep.format.index import Shard
from tensorkeep.format.tree import Read
from tensorkeep.runtime.threads import cores, run_all
from tensorkeep.storage.store import PAGE, Reader

# Unpacking is work for the cores, and each thread holds two blocks.
_UNPACK_THREADS = 16
# For more tensors in a span, a system call for each costs more than a second copy.
_MOST_STRAIGHT = 16

# Bytes `first` to `last` of a file, and the address that they go to in one plain copy.
_Stretch = tuple[int, int, int]
# Is told the file and the shard.
OnDamage = Callable[[str, Shard], None]


class Want(msgspec.Struct, gc=False):
    """Whole chunks of a shard, from byte `start` to `stop` of its file, and the reads that they serve."""

    shard: Shard
    start: int
    stop: int
    stretches: list[_Stretch] = []
    # Each with its overlap with the shard.
    others: list[tuple[Read, Box]] = []

    @property
    def is_read(self) -> bool:
        """If not, it is only verified."""
        return bool(self.stretches or self.others)

    @property
    def is_straight(self) -> bool:
        """Whether all of it goes to one place, as it is stored."""
        is_plain = len(self.stretches) == 1 and not self.others and not self.shard.packing
        return is_plain and self.stretches[0][:2] == (self.start, self.stop)


@dataclass
class Span:
    """One request to the store."""

    file: str
    start: int
    stop: int
    wants: list[Want]

    @property
    def is_packed(self) -> bool:
        return self.wants[0].shard.packing is not None

    def stored(self) -> tuple[int, int]:
        """The bytes to ask the store for."""
        first, last = self.wants[0], self.wants[-1]
        start, _ = first.shard.stored(self.start, min(first.stop, self.stop))
        _, stop = last.shard.stored(max(last.start, self.start), self.stop)
        return start, stop


def want(shard: Shard, reads: list[tuple[Read, Box]]) -> Want:
    """Each read comes with its overlap with the shard."""
    wanted = Want(shard, shard.start, shard.stop)
    if reads[0][1] != shard.box:
        itemsize, spans = reads[0][0].stored.dtype.itemsize, [overlap.span(shard.box) for _, overlap in reads]
        start = shard.start + min(first for first, _ in spans) * itemsize
        stop = shard.start + max(last for _, last in spans) * itemsize
        wanted.start = max(start - start % shard.chunk, shard.start)
        wanted.stop = min(stop + -stop % shard.chunk, shard.stop)
    for read, overlap in reads:
        if stretch := _stretch(shard, read, overlap):
            wanted.stretches.append(stretch)
        else:
            wanted.others.append((read, overlap))
    return wanted


def join(file: str, wants: Iterable[Want], size: int) -> list[Span]:
    """Spans of up to `size` bytes, a power of two, or of one chunk where that is more."""
    spans: list[Span] = []
    for wanted in sorted(wants, key=lambda wanted: wanted.start):
        for start, stop in index.chunks(wanted.start, wanted.stop, max(size, wanted.shard.chunk)):
            last = spans[-1] if spans else None
            if last and start - last.stop <= PAGE and (stop - 1) // size == last.start // size:
                last.stop = stop
                last.wants.append(wanted)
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
    locks, scratch = {file: threading.Lock() for file in left}, threading.local()
    room = max((span.stop - span.start for span in spans), default=0) + 2 * PAGE
    # Threads beyond the cores are there to wait for the store. Hashing, they would only fight over the GIL.
    computing = threading.Semaphore(cores())

    def slot(name: str) -> memoryview:
        if name not in vars(scratch):
            setattr(scratch, name, Slot(room))
        view: memoryview = getattr(scratch, name).view
        return view

    def work(span: Span) -> None:
        with locks[span.file]:
            if span.file not in readers:
                readers[span.file] = open_file(span.file)
        reader, (start, stop) = readers[span.file], span.stored()
        if not _read_straight(span, reader):
            data = slot("stored")[: stop - start]
            # A check of the files must see the disk, not a copy in memory.
            if not (span.wants[0].is_read and reader.read_cached(start, data)):
                data = reader.read(start, stop - start, slot("stored"))
            with computing:
                _deliver(span, start, data, slot("plain") if span.is_packed else data, on_damage)
        progress(stop - start)
        with locks[span.file]:
            left[span.file] -= 1
            if not left[span.file]:
                readers.pop(span.file).close()

    try:
        if spans and spans[0].wants[0].is_read:
            first = readers[spans[0].file] = open_file(spans[0].file)
            if first.read_cached(0, memoryview(bytearray(1))):
                threads = min(threads, cores())
        if any(span.is_packed for span in spans):
            threads = max(threads, min(cores(), _UNPACK_THREADS))
        run_all("read", min(threads, len(spans)), spans, work)
    finally:
        for reader in readers.values():
            reader.close()


def _read_straight(span: Span, reader: Reader) -> bool:
    """From a file that is in memory, chunks are copied just once, and verified where they have landed.

    False if the span has to be read the ordinary way, which is also what reports damage.
    """
    if len(span.wants) > _MOST_STRAIGHT or not all(wanted.is_straight for wanted in span.wants):
        return False
    for wanted in span.wants:
        shard, (first, _, target) = wanted.shard, wanted.stretches[0]
        for low, high in index.chunks(max(first, span.start), min(wanted.stop, span.stop), shard.chunk):
            chunk = memory.view_at(target + low - first, high - low)
            if not reader.read_cached(low, chunk):
                return False
            if xxhash.xxh3_128_digest(chunk) != shard.checksum(low):
                # Damaged bytes must not stay in a live tensor, where they would pass for weights.
                chunk[:] = bytes(len(chunk))
                return False
    return True


def _deliver(span: Span, origin: int, stored: memoryview, data: memoryview, on_damage: OnDamage) -> None:
    """`stored` begins at byte `origin` of the file. `data` is `stored` itself, or room to unpack that into."""
    base = span.start
    address = memory.address(data) - base
    for wanted in span.wants:
        shard = wanted.shard
        start, stop = max(wanted.start, base), min(wanted.stop, span.stop)
        for low, high in index.chunks(start, stop, shard.chunk):
            begin, end = shard.stored(low, high)
            chunk = stored[begin - origin : end - origin]
            if (
                len(chunk) < end - begin
                or xxhash.xxh3_128_digest(chunk) != shard.checksum(low)
                or (shard.packing and wanted.is_read and not _unpack(shard, low, chunk, data[low - base : high - base]))
            ):
                on_damage(span.file, shard)
                break
            # Copied now, while hashing has left it in the cache.
            for first, last, target in wanted.stretches:
                if (begin := max(first, low)) < (end := min(last, high)):
                    memory.move(target + begin - first, address + begin, end - begin)
        else:
            for read, overlap in wanted.others:
                _place(shard, data[start - base : stop - base], start, read, overlap)


def _unpack(shard: Shard, start: int, chunk: memoryview, into: memoryview) -> bool:
    try:
        packing.unpack(shard, start, chunk, into)
    except CorruptError:
        return False
    return True


def _stretch(shard: Shard, read: Read, overlap: Box) -> _Stretch | None:
    into = read.into
    if into.dtype != read.stored.dtype or not memory.is_flat(into):
        return None
    if shard.box == read.box:
        return shard.start, shard.stop, into.data_ptr()
    (first, last), (target, end) = overlap.span(shard.box), overlap.span(read.box)
    if not last - first == end - target == overlap.volume:
        return None
    size = into.itemsize
    return shard.start + first * size, shard.start + last * size, into.data_ptr() + target * size


def _place(shard: Shard, data: memoryview, start: int, read: Read, overlap: Box) -> None:
    flat = memory.as_tensor(data, read.stored.dtype)
    first, at = (start - shard.start) // flat.itemsize, 0
    for run in shard.box.runs(first, first + len(flat)):
        if part := run.overlap(overlap):
            source: torch.Tensor = flat[at : at + run.volume].view(run.size)
            memory.copy(read.into.detach()[part.within(read.box)], source[part.within(run)])
        at += run.volume
