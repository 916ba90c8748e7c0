"""A lossy wire, at both ends.

Coded bytes cannot be checked against the stored checksums. So the server reads and checks the boxes that are
wanted, and sends each as a message with a checksum of its own.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import astuple, replace

from tensorkeep import devices
from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.format import codecs, dtypes, tree
from tensorkeep.format.boxes import Box
from tensorkeep.format.manifest import Count, Manifest
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.peers import protocol
from tensorkeep.peers.calls import PeerClient
from tensorkeep.peers.pull import PeerSource
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import Readable
from tensorkeep.wire import combine_from_streaming, deserialize_torch_tensor, serialize_torch_tensor
from tensorkeep.wire.tensors import CODEC_OF, TensorMessage

_COMPRESSION = {codec: compression for compression, codec in CODEC_OF.items()}
# Keeps a request well under its limit.
_MOST_BOXES = 256


class BoxRequest(NamedTuple):
    """One box of a stored tensor."""

    name: str
    dtype: str
    shape: tuple[Count, ...]
    rank: Count | None
    offset: tuple[Count, ...]
    size: tuple[Count, ...]


def answer(fill: Callable[[list[Read]], None], codec: str, requests: list[BoxRequest]) -> Iterator[bytes]:
    """The server's half. `fill` reads from the checkpoint."""
    codecs.check(codec)
    if any(not len(request.shape) == len(request.offset) == len(request.size) for request in requests):
        raise ValueError("a box does not have its tensor's dimensions")
    if (
        sum(math.prod(request.size) * dtypes.named(request.dtype).itemsize for request in requests)
        > protocol.LARGEST_READ
    ):
        raise ValueError(f"a call takes at most {protocol.LARGEST_READ} bytes")
    reads = []
    for request in requests:
        stored = Stored(request.name, dtypes.named(request.dtype), request.shape, request.rank)
        into = torch.empty(request.size, dtype=stored.dtype, device="cpu")
        reads.append(Read(stored, Box(request.offset, request.size), into))
    fill(reads)
    for read in reads:
        try:
            message = serialize_torch_tensor(read.into, _COMPRESSION[codec], allow_inplace=True)
        except UnsupportedError:
            # The codec would overflow, or wipe the values out, as float16 does with Adam's second moments.
            message = serialize_torch_tensor(read.into, allow_inplace=True)
        yield from protocol.parts(message)


class LossyPeerSource(PeerSource):
    """The reader's half. Whatever the codec leaves alone is read as from any store. One thread calls it at a time."""

    def __init__(self, store: Readable, described: Manifest, client: PeerClient, folder: str | None) -> None:
        super().__init__(store, described, client, folder)
        assert client.address.codec is not None
        self._codec = client.address.codec

    def _is_coded(self, stored: Stored) -> bool:
        return codecs.applies(self._codec, stored.shape, stored.dtype)

    def tree(self, rank: int | None = None) -> Tree:
        def mark(leaf: object) -> object:
            if isinstance(leaf, Stored) and self._is_coded(leaf):
                return replace(leaf, codec=self._codec)
            return leaf

        marked: Tree = tree.transform(super().tree(rank), mark)
        return marked

    def read(self, reads: Sequence[Read]) -> None:
        # The parts of sparse tensors and NumPy's arrays are not marked, and so come exact.
        coded, exact = list[Read](), list[Read]()
        for read in reads:
            (coded if read.stored.codec == self._codec and self._is_coded(read.stored) else exact).append(read)
        super().read(exact)
        batches = list(_batches(coded))
        with self.metadata.requiring("a data file"):
            run_all("pull", min(self.store.threads, len(batches)), batches, self._pull)

    def _pull(self, batch: list[tuple[Read, Box]]) -> None:
        def decode(replies: Iterable[bytes]) -> list[torch.Tensor]:
            parts = list(map(TensorMessage.from_bytes, replies))
            starts = [at for at, part in enumerate(parts) if part.offset == 0]
            messages = [combine_from_streaming(parts[a:b]) for a, b in itertools.pairwise([*starts, len(parts)])]
            if [(m.size, m.dtype) for m in messages] != [(request.size, request.dtype) for request in requests]:
                raise CorruptError("they are not the tensors that were asked for")
            return list(map(deserialize_torch_tensor, messages))

        requests = [
            BoxRequest(
                read.stored.name, dtypes.NAMES[read.stored.dtype], read.stored.shape, read.stored.rank, *astuple(box)
            )
            for read, box in batch
        ]
        arguments = self._folder, self.attempt, self._codec, list(map(tuple, requests))
        tensors = self._client.call("tensors", arguments, protocol.LARGEST_READ, decode)
        for (read, box), tensor in zip(batch, tensors, strict=True):
            devices.of(read.into.device).copy_in(read.into.detach()[box.within(read.box)], tensor)


def _batches(reads: list[Read]) -> Iterator[list[tuple[Read, Box]]]:
    """The reads, cut and joined into what one call takes. Rows are cut only where one is larger than that."""
    batch: list[tuple[Read, Box]] = []
    room = protocol.LARGEST_READ
    for read in reads:
        itemsize, volume = read.stored.dtype.itemsize, read.box.volume
        step = protocol.LARGEST_READ // itemsize
        if 0 < (row := read.box.size[-1]) <= step:
            step -= step % row
        for start in range(0, volume, step):
            for box in read.box.runs(start, min(start + step, volume)):
                if box.volume * itemsize > room or len(batch) == _MOST_BOXES:
                    yield batch
                    batch, room = [], protocol.LARGEST_READ
                batch.append((read, box))
                room -= box.volume * itemsize
    if batch:
        yield batch
