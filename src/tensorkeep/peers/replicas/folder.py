"""A node's folder, as its helper offers it to the other nodes of the job."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps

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


def _replying(method: Callable[..., object]) -> Method:
    return wraps(method)(lambda *arguments: plain(method(*arguments)))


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
        changes = self.announce, self.put, self.fetch, self.commit, self.sync, self.sync_way, self.delete, self.remove
        methods = self.list, self.stat, self.manifest, self.need, self.lock, self.unlock, self.is_exclusive, *changes
        return file_calls(self._lend) | {method.__name__: _replying(method) for method in methods}

    def _child(self, folder: str | None) -> Committable:
        return committable(folder_of(self._root, folder))

    @contextmanager
    def _lend(self, folder: str | None, name: str) -> Iterator[Readable]:
        """Uncommitted files too: the copies are made before the commit."""
        if not _is_ours(name):
            raise NotFoundError("There is no such file in a checkpoint.")
        yield self._child(folder)

    def manifest(self, folder: str | None) -> bytes | None:
        try:
            return self._child(folder).get(manifest.NAME, METADATA_LIMIT)
        except NotFoundError:
            return None

    def need(self, is_needed: bool) -> None:
        (self.is_free.clear if is_needed else self.is_free.set)()

    def lock(self) -> None:
        with self._changing:
            self._release = self._release or self._root.lock()
            self._root.delete(name for name in self._root.list().files if name.startswith(MARK))

    def unlock(self) -> None:
        with self._changing:
            if self._release:
                self._release()
            self._release = None

    def is_exclusive(self, folder: str | None) -> bool:
        return not (store := self._child(folder)).list().files or store.is_exclusive()

    def announce(self, folder: str, name: str, data: bytes) -> None:
        store = self._child(folder)
        with self._changing:
            if manifest.is_draft(name) and name not in store.list().files:
                store.announce(name, data)

    def put(self, folder: str, name: str, data: bytes) -> None:
        """Add a small file to what this node has of a checkpoint, if it has anything."""
        store = self._child(folder)
        with self._changing:
            if manifest.attempt_of(name) and (files := store.list().files) and name not in files:
                store.put(name, data)

    def fetch(self, folder: str, data: bytes, holders: dict[Count, Count]) -> None:
        """Copy files of the checkpoint with the manifest `data`. `holders` has, by rank, the node to take them from."""
        store = self._child(folder)
        first, *others = (PeerStore(self._client_of(node), folder) for node in set(holders.values()))
        described = manifest.decode(data, store.location)
        with self._changing:
            self._copier.copy_files(CheckpointCopies(first, others), described, store, [*holders], lambda _: None)

    def commit(self, folder: str, data: bytes) -> None:
        store = self._child(folder)
        attempt = manifest.decode(data, store.location).attempt
        with self._changing:
            with suppress(NotFoundError, CorruptError):
                if store.get(manifest.NAME, len(data)) == data:
                    return
            # Copies that are made again after a loss have no save whose draft is here.
            if manifest.draft_name(attempt) not in store.list().files:
                store.announce(manifest.draft_name(attempt), b"")
            store.commit(manifest.NAME, data, attempt=attempt, replaces=None)

    def sync(self, folder: str | None) -> None:
        if (store := self._child(folder)).list().files:
            store.sync()

    def sync_way(self, folder: str) -> None:
        self._root.child(folder).sync_way()

    def delete(self, folder: str | None, names: tuple[str, ...]) -> None:
        with self._changing:
            self._child(folder).delete(filter(_is_ours, names))

    def remove(self, folder: str) -> None:
        self._child(folder).remove()

    def stat(self, folder: str | None) -> dict[str, tuple[int, float]]:
        return {name: (stat.size, stat.modified) for name, stat in self._child(folder).stat().items()}

    def list(self, folder: str | None) -> tuple[Sequence[str], ...]:
        try:
            return tuple(self._child(folder).list())
        except NotFoundError:
            return [], []
