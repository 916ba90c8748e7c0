"""The two stores that stand for a root with replicas."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NoReturn

from tensorkeep.engine.read.source import Sourcing
from tensorkeep.errors import StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.peers.readonly import ReadOnly
from tensorkeep.peers.replicas.copies import Copies, Replicated
from tensorkeep.peers.replicas.ring import Ring, check_whole
from tensorkeep.storage.store import Listing, Reader, Store, Writer


class Spread(ReadOnly, Sourcing):
    """A rank's view. It writes its own files to its node, and reads any node's.

    Only the leader has the `ring`, and so only its listings and manifests are those of all nodes.
    """

    def __init__(self, own: Store, others: Sequence[Store], ring: Ring | None, folder: str | None = None) -> None:
        self.location = own.location
        self._own, self._others, self._ring, self._folder = own, others, ring, folder

    def _refuse(self) -> NoReturn:
        raise StorageError(f"{self.location} has replicas, so only its Checkpointer commits to it.")

    def child(self, name: str) -> "Spread":
        folder = f"{self._folder}/{name}" if self._folder else name
        return Spread(self._own.child(name), [other.child(name) for other in self._others], self._ring, folder)

    def list(self) -> Listing:
        return self._ring.listing(self._folder) if self._ring else self._own.list()

    def open(self, name: str) -> Reader:
        return Copies(self._own, self._others).open(name)

    def get(self, name: str, limit: int) -> bytes:
        if name == manifest.NAME and self._ring:
            return self._ring.newest_manifest(self._folder, f"{self.location}/{name}")
        return Copies(self._own, self._others).get(name, limit)

    def source(self, described: Manifest) -> Replicated:
        copies = Copies(self._own, self._others)
        if self._ring:
            # Found now, a loss leaves the live state as it is.
            check_whole(described, copies, self.location)
        return Replicated(copies, described)

    def create(self, name: str, size: int) -> Writer:
        return self._own.create(name, size)

    def put(self, name: str, data: bytes) -> None:
        self._own.put(name, data)

    def share(self, name: str, source: Store, source_name: str) -> bool:
        return isinstance(source, Spread) and self._own.share(name, source._own, source_name)

    def sync(self) -> None:
        self._own.sync()

    def delete(self, names: Iterable[str]) -> None:
        self._own.delete(names)


class Everywhere(ReadOnly):
    """The view of the leader's writer. Each change is made on all nodes, and a commit makes the copies first."""

    def __init__(self, spread: Spread, ring: Ring, folder: str | None = None) -> None:
        self.location = spread.location
        self._spread, self._ring, self._folder = spread, ring, folder
        self.is_locked = False

    def child(self, name: str) -> "Everywhere":
        return Everywhere(self._spread.child(name), self._ring, name)

    def list(self) -> Listing:
        return self._spread.list()

    def open(self, name: str) -> Reader:
        return self._spread.open(name)

    def get(self, name: str, limit: int) -> bytes:
        return self._spread.get(name, limit)

    def put(self, name: str, data: bytes) -> None:
        self._ring.call("put", self._folder, name, data)

    def sync(self) -> None:
        self._ring.call("sync", self._folder)

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        assert self._folder is not None
        # So far only the leader's node has the draft, and that node may be lost while the copies are made.
        self.put(manifest.draft_name(attempt), b"")
        self._ring.commit(self._folder, data)

    def delete(self, names: Iterable[str]) -> None:
        self._ring.call("delete", self._folder, tuple(names))

    def remove(self) -> None:
        self._ring.call("remove", self._folder)

    def lock(self) -> Callable[[], None]:
        try:
            self._ring.call("lock")
        except BaseException:
            self._unlock()
            raise
        self.is_locked = True
        return self._unlock

    def _unlock(self) -> None:
        self.is_locked = False
        with suppress(StorageError):
            self._ring.call("unlock")
