"""One rank's bytes on their way to the store: copied, hashed and written block by block, all at once."""

import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence

import torch

from tensorkeep.devices import cuda
from tensorkeep.devices.arena import Arena, Slot
from tensorkeep.engine.packing import Packer
from tensorkeep.engine.write import blocks
from tensorkeep.engine.write.layout import Block, Layout
from tensorkeep.engine.write.reuse import Reuse
from tensorkeep.errors import CheckpointError
from tensorkeep.format import index, manifest
from tensorkeep.runtime import interrupts
from tensorkeep.runtime.threads import ThreadGroup, Workers, cores
from tensorkeep.storage.store import Store, Writer

# Enough requests in flight to keep a disk busy. Writers also hash, so it takes twice as many of them.
_IO_THREADS, _WRITE_THREADS = 4, 8
# More threads than this only queue for the memory bus.
_COPY_THREADS = 8
# Packing takes up to half of the cores, and this many can fill a fast disk.
_PACK_THREADS = 16


class Transfer:
    def __init__(
        self,
        layout: Layout,
        tensors: list[torch.Tensor],
        arena: Arena,
        store: Store,
        names: list[str],
        reuse: Reuse | None,
    ) -> None:
        # How long optimizers have waited at the fence.
        self.waited = 0.0
        self.names = names
        self._layout, self._tensors, self._arena, self._store = layout, tensors, arena, store
        self._versions = {
            at: tensors[at]._version
            for at, part in enumerate(layout.parts)
            if part.deferred and not tensors[at].is_inference()
        }
        self._streams = cuda.Streams({tensor.device for tensor in tensors if tensor.is_cuda})
        self.threads = ThreadGroup(self._wake)
        self._workers: list[Workers] = []
        self._changed = threading.Condition()
        self._slots: dict[int, Slot] = {}
        self._staged: dict[int, list[torch.cuda.Event]] = {}
        self._copied = threading.Event()
        self._opening = threading.Lock()
        self._writers: dict[int, Writer] = {}
        self._unwritten = list(layout.sizes)
        self._findings: dict[int, blocks.Findings | None] = {}
        self._eager = [number for number, block in enumerate(layout.blocks) if not block.deferred]
        self._deferred = [number for number, block in enumerate(layout.blocks) if block.deferred]
        self._packers: dict[int, Packer] = {}
        self._reuse = reuse
        # Files that may turn out to be shared. Their blocks wait in the arena until that is known.
        self._undecided = set(layout.steady if reuse else ())
        self._shared: set[int] = set()

    @property
    def has_nan(self) -> bool:
        return any(found and found.has_nan for found in self._findings.values())

    def copy_eager(self) -> None:
        """On the training thread: copy what may change as soon as `save` returns."""
        if any(block.file in self._undecided for block in self._layout.blocks[self._arena.capacity :]):
            # They cannot all wait there, so the live tensors are looked at now, and again if they have changed.
            self._start_deciding(is_staged=False).join()
            left = {number for number, block in enumerate(self._layout.blocks) if block.file not in self._shared}
            self._eager, self._deferred = ([n for n in todo if n in left] for todo in (self._eager, self._deferred))
        # Writers would take cores from this copy, so they start after it unless it needs their slots back.
        if len(self._eager) > self._arena.capacity:
            self._start_writers()
        helpers = min(cores(), _COPY_THREADS, len(self._eager) // 2) - 1
        workers = self.threads.start("copy", helpers, self._with_slots(self._eager), self._copy)
        workers.help()
        workers.join()
        self._streams.hold_training()
        if self.threads.error:
            raise self.threads.error

    def finish(self) -> tuple[list[index.File], list[index.Shard]]:
        """In the background: copy the rest, and make all of it durable."""
        try:
            self._start_writers()
            deferred = self._with_slots(self._deferred)
            workers = self.threads.start("copy", min(cores() // 4, _COPY_THREADS) - 1, deferred, self._copy)
            workers.help()
            workers.join()
        except BaseException as error:
            self.threads.fail(error)
        self._copied.set()
        self.close()
        if self.threads.error:
            raise self.threads.error
        return self._describe()

    def close(self) -> None:
        """Wait for the writers, and let go of all slots and tensors."""
        for workers in self._workers:
            workers.join()
        for event in self._streams.mark():
            event.synchronize()
        for writer in self._writers.values():
            writer.abort()
        while self._slots:
            self._arena.give(self._slots.popitem()[1])
        self._tensors, self._writers = [], {}
        self._copied.set()

    def wait_until_copied(self) -> None:
        start = time.perf_counter()
        interrupts.wait(self._copied.wait)
        self._streams.hold_training()
        self.waited += time.perf_counter() - start

    def _start_writers(self) -> None:
        if self._workers:
            return
        if self._undecided:
            self._workers.append(self._start_deciding(is_staged=True))
        numbers = self._eager + self._deferred
        threads = max(_IO_THREADS, min(cores() // 2, _PACK_THREADS)) if self._layout.packed else _WRITE_THREADS
        self._workers.append(self.threads.start("write", min(threads, len(numbers)), numbers, self._write))

    def _start_deciding(self, is_staged: bool) -> Workers:
        """Find out which of the steady files are shared."""

        def checksums(number: int) -> list[bytes]:
            if is_staged:
                return self._inspect(number, self._wait_for(number))
            for _ in self._with_slots([number]):
                self._copy(number)
            found = self._inspect(number, self._wait_for(number))
            self._release(number)
            return found

        def decide(file: int) -> None:
            if self._reuse and self._reuse.try_file(file, checksums, self._store, self.names[file]):
                self._shared.add(file)
            with self._changed:
                self._undecided.remove(file)
                self._changed.notify_all()

        return self.threads.start("reuse", min(_IO_THREADS, len(self._undecided)), self._layout.steady, decide)

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for writer in list(self._writers.values()):
            writer.abort()

    def _with_slots(self, numbers: Iterable[int]) -> Iterator[int]:
        """Blocks get their slots in order, so the one that writers wait for never lacks one."""
        for number in numbers:
            with self._changed:
                self._changed.wait_for(lambda: self.threads.error or len(self._slots) < self._arena.capacity)
                if self.threads.error:
                    return
                self._slots[number] = self._arena.take()
            yield number

    def _copy(self, number: int) -> None:
        block, slot = self._layout.blocks[number], self._slots[number]
        header = self._layout.headers[block.file]
        self._findings[number] = blocks.fill(block, slot, header, self._tensors, self._streams)
        if block.deferred:
            self._check_unchanged(block)
        with self._changed:
            self._staged[number] = self._streams.mark()
            self._changed.notify_all()

    def _check_unchanged(self, block: Block) -> None:
        for spot in block.spots:
            if spot.part in self._versions and self._tensors[spot.part]._version != self._versions[spot.part]:
                raise CheckpointError(
                    f"{self._layout.parts[spot.part].name} was changed outside its optimizer's step() while it "
                    'was being saved, so this save is given up. Pass overlap="none" to copy everything at once.'
                )

    def _wait_for(self, number: int, undecided: Container[int] = ()) -> memoryview:
        """A block's bytes, once they are all there and its file is not among `undecided`."""
        block = self._layout.blocks[number]
        with self._changed:
            self._changed.wait_for(
                lambda: self.threads.error or (number in self._staged and block.file not in undecided)
            )
        if self.threads.error:
            raise self.threads.error
        for event in self._staged[number]:
            event.synchronize()
        return self._slots[number].view[: block.stop - block.start]

    def _release(self, number: int) -> None:
        with self._changed:
            del self._staged[number]
            self._arena.give(self._slots.pop(number))
            self._changed.notify_all()

    def _inspect(self, number: int, data: memoryview) -> list[bytes]:
        found = self._findings[number] = self._findings[number] or blocks.inspect(self._layout.blocks[number], data)
        return found.checksums

    def _write(self, number: int) -> None:
        block, data = self._layout.blocks[number], self._wait_for(number, self._undecided)
        if block.file in self._shared:
            self._release(number)
            return
        self._inspect(number, data)
        writer = self._writer(block.file)
        writer.write(block.start, data)
        with self._changed:
            self._release(number)
            self._unwritten[block.file] -= len(data)
            is_last = not self._unwritten[block.file]
        if is_last:
            writer.finish()
            del self._writers[block.file]

    def _writer(self, file: int) -> Writer:
        with self._opening:
            if file not in self._writers:
                writer = self._store.create(self.names[file], self._layout.sizes[file])
                if file in self._layout.packed:
                    writer = self._packers[file] = Packer(writer, self._layout, file)
                self._writers[file] = writer
        # A failure in the meantime has not woken this writer.
        if self.threads.error:
            self._writers[file].abort()
        return self._writers[file]

    def _describe(self) -> tuple[list[index.File], list[index.Shard]]:
        layout = self._layout
        checksums = [b""] * len(layout.parts)
        for number, block in enumerate(layout.blocks):
            findings = self._findings[number]
            assert findings is not None
            for spot, found in zip(block.spots, findings.checksums, strict=True):
                checksums[spot.part] += found
        files, shards, parts = [], [], layout.parts
        for number, spots in enumerate(layout.spots):
            file = index.File(layout.sizes[number], manifest.seal(layout.headers[number]))
            packings: Sequence[index.Packing | None] = [None] * len(spots)
            if self._reuse and number in self._shared:
                file, packings = self._reuse.describe(number)
            elif packer := self._packers.get(number):
                file, packings = index.File(packer.size, file.header, packed=True), packer.packings(spots)
            files.append(file)
            shards += [
                index.Shard(
                    parts[s.part].name, parts[s.part].box, number, s.start, s.stop, s.chunk, checksums[s.part], p
                )
                for s, p in zip(spots, packings, strict=True)
            ]
        return files, shards
