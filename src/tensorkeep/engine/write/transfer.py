"""One rank's bytes on their way to the store: copied, hashed and written block by block, all at once."""

import threading
import time

import torch

from tensorkeep.devices.arena import Arena
from tensorkeep.engine.write import sinks
from tensorkeep.engine.write.frozen import FrozenBlocks
from tensorkeep.engine.write.layout import Layout
from tensorkeep.engine.write.reuse import Reuse
from tensorkeep.engine.write.staging import Staging
from tensorkeep.format import index
from tensorkeep.runtime import interrupts
from tensorkeep.runtime.threads import ThreadGroup, Workers, cores
from tensorkeep.storage.store import Writable

# Enough requests in flight to keep a disk busy. Writers also hash, so it takes twice as many of them.
_IO_THREADS, _WRITE_THREADS = 4, 8
# More threads than this only queue for the memory bus.
_COPY_THREADS = 8
# Packing takes up to half of the cores, and this many can fill a fast disk.
_PACK_THREADS = 16


class Transfer:
    """Moves the blocks of one save from the live tensors, through `Staging`, into one sink for each file.

    Stages, each with threads of its own, which all fail together:
        copy    fills a block's slot from the live tensors
        reuse   compares a steady file with the last checkpoint's, and gives it a `SharedSink` if they are equal
        write   hashes a block, hands it to its file's sink, and frees its slot

    States:
        made     on the training thread, which calls `copy_eager` before `save` returns
        running  the save's thread is in `finish`, and optimizers wait in `wait_until_copied`
        copied   the live tensors may change, and the writers go on
        closed   no thread, slot or open file is left. `close` leads here from any state, and may be called again
    """

    def __init__(
        self,
        layout: Layout,
        tensors: list[torch.Tensor],
        arena: Arena,
        store: Writable,
        names: list[str],
        reuse: Reuse | None,
        frozen: FrozenBlocks | None = None,
    ) -> None:
        # How long optimizers have waited at the fence.
        self.waited = 0.0
        self.names = names
        self.threads = ThreadGroup(self._wake)
        self._layout, self._store, self._reuse = layout, store, reuse
        self._staging = Staging(layout, tensors, arena, self.threads, frozen or FrozenBlocks())
        self._is_parallel = all(device.can_defer for device in self._staging.ordering.devices)
        self._sinks = [sinks.create(layout, file, store, name) for file, name in enumerate(names)]
        # By file that may turn out to be shared. Its blocks wait in the arena until that is known.
        self._decided = {file: threading.Event() for file in (layout.steady if reuse else ())}
        # The blocks to copy and write, in order: the eager ones, then the deferred ones.
        self._blocks = list(range(len(layout.blocks)))
        self._workers: list[Workers] = []
        self._copied = threading.Event()

    @property
    def has_nan(self) -> bool:
        return any(found and found.has_nan for found in self._staging.inspections.values())

    @property
    def stalled(self) -> float:
        """For how long training's stream has waited for copies, on the device."""
        return self._staging.ordering.stalled

    def take_samples(self) -> None:
        self._staging.ordering.take_samples()

    def copy_eager(self) -> None:
        """On the training thread: copy what may change as soon as `save` returns."""
        blocks, staging, capacity = self._layout.blocks, self._staging, self._staging.capacity
        is_past_limit = any(block.file in self._decided for block in blocks[capacity:])
        if is_past_limit or (self._decided and staging.unchanged and len(blocks) > capacity):
            # They cannot all wait there, so the live tensors are looked at now, and again if they have changed.
            self._start_deciding(is_staged=False).join()
            self._blocks = [n for n in self._blocks if not isinstance(self._sinks[blocks[n].file], sinks.SharedSink)]
        eager = [number for number in self._blocks if not blocks[number].deferred]
        # Writers would take cores from this copy, so they start after it unless it needs their slots back.
        if len(eager) > capacity:
            self._start_writers()
        self._copy(eager, min(cores(), len(eager) // 2))
        staging.ordering.hold(then=staging.drop_eager)
        if self.threads.error:
            raise self.threads.error

    def finish(self) -> tuple[list[index.File], list[index.Shard]]:
        """In the background: copy the rest, and make all of it durable."""
        try:
            self._start_writers()
            self._copy([number for number in self._blocks if self._layout.blocks[number].deferred], cores() // 4)
            self._copied.set()
            self._staging.drop_all()
            for workers in self._workers:
                workers.join()
            if not self.threads.error:
                self._staging.keep_frozen()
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
        self._staging.close()
        for sink in self._sinks:
            sink.abort()
        self._copied.set()

    def wait_until_copied(self) -> None:
        start = time.perf_counter()
        interrupts.wait(self._copied.wait)
        self._staging.ordering.check_last()
        self._staging.ordering.hold()
        self.waited += time.perf_counter() - start

    def _copy(self, numbers: list[int], threads: int) -> None:
        """The calling thread is one of `threads`."""
        helpers = min(threads, _COPY_THREADS) - 1 if self._is_parallel else 0
        workers = self.threads.start("copy", helpers, self._staging.reserve(numbers), self._staging.fill)
        workers.help()
        workers.join()

    def _start_writers(self) -> None:
        if self._workers:
            return
        if not all(decided.is_set() for decided in self._decided.values()):
            self._workers.append(self._start_deciding(is_staged=True))
        threads = max(_IO_THREADS, min(cores() // 2, _PACK_THREADS)) if self._layout.packed else _WRITE_THREADS
        self._workers.append(self.threads.start("write", min(threads, len(self._blocks)), self._blocks, self._write))

    def _start_deciding(self, is_staged: bool) -> Workers:
        """Find out which of the steady files are shared."""
        staging = self._staging

        def checksums(number: int) -> list[bytes]:
            if is_staged:
                return staging.inspect(number, staging.wait_for(number))
            if known := staging.unchanged.get(number):
                return known.inspection.checksums
            for _ in staging.reserve([number]):
                staging.fill(number)
            found = staging.inspect(number, staging.wait_for(number))
            staging.release(number)
            return found

        def decide(file: int) -> None:
            if self._reuse and (shared := self._reuse.try_file(file, checksums, self._store, self.names[file])):
                self._sinks[file] = shared
            self._decided[file].set()

        threads = min(_IO_THREADS, len(self._decided)) if is_staged or self._is_parallel else 0
        workers = self.threads.start("reuse", threads, self._decided, decide)
        if not threads:
            workers.help()
        return workers

    def _write(self, number: int) -> None:
        block = self._layout.blocks[number]
        if decided := self._decided.get(block.file):
            decided.wait()
        data, sink = self._staging.wait_for(number), self._sinks[block.file]
        self._staging.inspect(number, data)
        is_last = sink.write(block, data)
        self._staging.release(number, is_intact=not isinstance(sink, sinks.PackedSink))
        if is_last:
            sink.finish()

    def _wake(self) -> None:
        """After a failure: end every wait."""
        self._staging.wake()
        for decided in self._decided.values():
            decided.set()
        for sink in self._sinks:
            sink.abort()

    def shared_files(self) -> list[int]:
        """After `finish`: the files that were not written, since the checkpoint before has them."""
        return [file for file, sink in enumerate(self._sinks) if isinstance(sink, sinks.SharedSink)]

    def _describe(self) -> tuple[list[index.File], list[index.Shard]]:
        layout = self._layout
        checksums = [b""] * len(layout.parts)
        for number, block in enumerate(layout.blocks):
            inspection = self._staging.inspections[number]
            assert inspection is not None
            for extent, found in zip(block.extents, inspection.checksums, strict=True):
                checksums[extent.part] += found
        files, shards, parts = [], [], layout.parts
        for number, sink in enumerate(self._sinks):
            file, packings = sink.describe()
            files.append(file)
            shards += [
                index.Shard(
                    parts[e.part].name, parts[e.part].box, number, e.start, e.stop, e.chunk, checksums[e.part], p
                )
                for e, p in zip(layout.extents[number], packings, strict=True)
            ]
        return files, shards
