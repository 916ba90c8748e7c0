"""A peer as a store."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkeep.devices import memory
from tensorkeep.engine.read.source import SourceProvider
from tensorkeep.errors import CorruptError
from tensorkeep.format.manifest import Count, Manifest, index_name
from tensorkeep.peers import address
from tensorkeep.peers.calls import PeerClient, payload
from tensorkeep.peers.lossy import LossyPeerSource
from tensorkeep.peers.protocol import LARGEST_READ, READ_THREADS
from tensorkeep.peers.pull import PeerSource
from tensorkeep.storage.store import Listing
from tensorkeep.wire.tensors import TensorMessage, verified_payload


def connect(text: str, options: Mapping[str, Any]) -> "PeerStore":
    """The store at `tk://text`. Nothing is sent yet."""
    peer, folder = address.parse(text, options)
    return PeerStore(PeerClient(peer), folder)


@dataclass
class PeerReader:
    client: PeerClient
    folder: str | None
    name: str
    size: int
    stamp: str | None = None

    def read(self, offset: int, length: int, scratch: memoryview) -> memoryview:
        wanted, done = max(min(length, self.size - offset), 0), 0
        while done < wanted and (count := self._fetch(offset + done, scratch[done:wanted][:LARGEST_READ])):
            done += count
        return scratch[:done]

    def _fetch(self, offset: int, into: memoryview) -> int:
        def fill(replies: Iterable[bytes]) -> int:
            done = 0
            for reply in replies:
                data = verified_payload(TensorMessage.from_bytes(reply))
                if len(data) > len(into) - done:
                    raise CorruptError("they are longer than what was asked for")
                # Unlike an assignment, this lets other threads run.
                memory.copy_bytes(into[done : done + len(data)], data)
                done += len(data)
            return done

        return self.client.call("read", (self.folder, self.name, offset, len(into)), len(into), fill)

    def read_cached(self, offset: int, into: memoryview) -> bool:
        return False

    def close(self) -> None:
        """The server holds files by checkpoint, for as long as any of them is being read."""


class PeerStore(SourceProvider):
    """A `Readable` whose files another process serves. Any thread may use it."""

    threads, request = READ_THREADS, LARGEST_READ

    def __init__(self, client: PeerClient, folder: str | None = None) -> None:
        self._client, self._folder = client, folder
        self.location = f"{client.address.url}/{folder}" if folder else client.address.url

    def child(self, name: str) -> "PeerStore":
        return PeerStore(self._client, f"{self._folder}/{name}" if self._folder else name)

    def list(self) -> Listing:
        listing: Listing = self._client.value("list", self._folder, kind=Listing)
        return listing

    def open(self, name: str) -> PeerReader:
        return PeerReader(self._client, self._folder, name, self._client.value("size", self._folder, name, kind=Count))

    def get(self, name: str, limit: int) -> bytes:
        return bytes(self._client.call("get", (self._folder, name, limit), limit, payload))

    def lease(self, attempt: str) -> None:
        self.open(index_name(attempt, 0))

    def source(self, described: Manifest) -> PeerSource:
        source = LossyPeerSource if self._client.address.codec else PeerSource
        return source(self, described, self._client, self._folder)
