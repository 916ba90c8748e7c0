"""A node's folder, as its helper offers it to the other nodes of the job."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import METADATA_LIMIT, Count
from tensorkeep.peers.calls import PeerClient
from tensorkeep.peers.client import PeerStore
from tensorkeep.peers.files import file_calls, folder_of
from tensorkeep.peers.replicas.copies import CheckpointCopies
from tensorkeep.peers.replicas.nodes import MARK
from tensorkeep.peers.server import Method, plain
from tensorkeep.run.copying import Copier
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import Committable, Readable, committable


def _is_ours(name: str) -> bool:
    return name == manifest.NAME or manifest.attempt_of(name) is not None


class NodeFolder:
    """The calls that a node answers, on its server's threads.

    Each change can be asked for twice, as it is when a reply gets lost.
    """

    def __init__(self, root: LocalStore, client_of: Callable[[int], PeerClient], reuse: bool) -> None:
        self._root, self._client_of = root, client_of
        self._copier = Copier(reuse=reuse)
        # Clear while the leader reads from this node in the background.
        self.is_free = threading.Event()
        self.is_free.set()
        self._changing = threading.Lock()
        self._release: Callable[[], None] | None = None

    def calls(self) -> dict[str, Method]:
        changes = self.put, self.fetch, self.commit, self.sync, self.sync_way, self.delete, self.remove
        methods = self.list, self.manifest, self.need, self.lock, self.unlock, *changes
        return file_calls(self._lend) | {method.__name__: method for method in methods}

    def _child(self, folder: str | None) -> Committable:
        return committable(folder_of(self._root, folder))

    @contextmanager
    def _lend(self, folder: str | None, name: str) -> Iterator[Readable]:
        """Uncommitted files too: the copies are made before the commit."""
        if not _is_ours(name):
            raise NotFoundError("There is no such file in a checkpoint.")
        yield self._child(folder)

    def manifest(self, folder: str | None) -> Iterable[bytes]:
        try:
            return plain(self._child(folder).get(manifest.NAME, METADATA_LIMIT))
        except NotFoundError:
            return plain(None)

    def need(self, is_needed: bool) -> Iterable[bytes]:
        (self.is_free.clear if is_needed else self.is_free.set)()
        return plain(None)

    def lock(self) -> Iterable[bytes]:
        with self._changing:
            self._release = self._release or self._root.lock()
            self._root.delete(name for name in self._root.list().files if name.startswith(MARK))
        return plain(None)

    def unlock(self) -> Iterable[bytes]:
        with self._changing:
            if self._release:
                self._release()
            self._release = None
        return plain(None)

    def put(self, folder: str, name: str, data: bytes) -> Iterable[bytes]:
        """Add a small file to what this node has of a checkpoint, if it has anything."""
        store = self._child(folder)
        with self._changing:
            if manifest.attempt_of(name) and (files := store.list().files) and name not in files:
                store.put(name, data)
        return plain(None)

    def fetch(self, folder: str, data: bytes, holders: dict[Count, Count]) -> Iterable[bytes]:
        """Copy files of the checkpoint with the manifest `data`. `holders` has, by rank, the node to take them from."""
        store = self._child(folder)
        first, *others = (PeerStore(self._client_of(node), folder) for node in set(holders.values()))
        with self._changing:
            self._copier.copy_files(
                CheckpointCopies(first, others),
                manifest.decode(data, store.location),
                store,
                [*holders],
                lambda _: None,
            )
        return plain(None)

    def commit(self, folder: str, data: bytes) -> Iterable[bytes]:
        store = self._child(folder)
        attempt = manifest.decode(data, store.location).attempt
        with self._changing:
            with suppress(NotFoundError, CorruptError):
                if store.get(manifest.NAME, len(data)) == data:
                    return plain(None)
            store.commit(manifest.NAME, data, attempt=attempt, replaces=None)
        return plain(None)

    def sync(self, folder: str | None) -> Iterable[bytes]:
        if (store := self._child(folder)).list().files:
            store.sync()
        return plain(None)

    def sync_way(self) -> Iterable[bytes]:
        self._root.sync_way()
        return plain(None)

    def delete(self, folder: str | None, names: tuple[str, ...]) -> Iterable[bytes]:
        with self._changing:
            self._child(folder).delete(filter(_is_ours, names))
        return plain(None)

    def remove(self, folder: str) -> Iterable[bytes]:
        self._child(folder).remove()
        return plain(None)

    def list(self, folder: str | None) -> Iterable[bytes]:
        try:
            return plain(tuple(self._child(folder).list()))
        except NotFoundError:
            return plain(([], []))
