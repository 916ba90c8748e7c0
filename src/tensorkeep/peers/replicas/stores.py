"""The two stores that stand for a root with replicas."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress

from tensorkeep.engine.read.source import SourceProvider
from tensorkeep.errors import CorruptError, NotFoundError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.peers.protocol import LARGEST_READ, READ_THREADS
from tensorkeep.peers.replicas.cluster import Cluster, check_whole
from tensorkeep.peers.replicas.copies import CheckpointCopies, ReplicatedSource
from tensorkeep.storage.store import Listing, Readable, Reader, Stat, Writable, Writer


class NodeStore(SourceProvider):
    """A rank's view, a `Writable` for any thread. It writes its own files to its node, and reads any node's.

    Only the leader has the `cluster`, and so only its listings and manifests are those of all nodes.
    """

    threads, request = READ_THREADS, LARGEST_READ

    def __init__(
        self, own: Writable, others: Sequence[Readable], cluster: Cluster | None, folder: str | None = None
    ) -> None:
        self.location = own.location
        self.own, self._others, self._cluster, self._folder = own, others, cluster, folder

    def child(self, name: str) -> "NodeStore":
        folder = f"{self._folder}/{name}" if self._folder else name
        return NodeStore(self.own.child(name), [other.child(name) for other in self._others], self._cluster, folder)

    def list(self) -> Listing:
        return self._cluster.listing(self._folder) if self._cluster else self.own.list()

    def open(self, name: str) -> Reader:
        return CheckpointCopies(self.own, self._others).open(name)

    def get(self, name: str, limit: int) -> bytes:
        if name == manifest.NAME and self._cluster:
            return self._cluster.newest_manifest(self._folder, f"{self.location}/{name}")
        return CheckpointCopies(self.own, self._others).get(name, limit)

    def source(self, described: Manifest) -> ReplicatedSource:
        copies = CheckpointCopies(self.own, self._others)
        if self._cluster:
            # Found now, a loss leaves the live state as it is.
            check_whole(described, copies, self.location)
        return ReplicatedSource(copies, described)

    def create(self, name: str, size: int) -> Writer:
        return self.own.create(name, size)

    def put(self, name: str, data: bytes) -> None:
        self.own.put(name, data)

    def share(self, name: str, source: Readable, source_name: str) -> bool:
        return isinstance(source, NodeStore) and self.own.share(name, source.own, source_name)

    def sync(self, name: str | None = None) -> None:
        self.own.sync(name)

    def delete(self, names: Iterable[str]) -> None:
        self.own.delete(names)


class ClusterStore:
    """The view of the leader's writer and of its mirror's uploader, a `Committable` for their threads.

    A data file goes to this node. Any other change is made on all nodes, and a commit makes the copies first.
    """

    threads, request = READ_THREADS, LARGEST_READ
    has_lock = True

    def __init__(self, node: NodeStore, cluster: Cluster, folder: str | None = None) -> None:
        self.location = node.location
        self._node, self._cluster, self._folder = node, cluster, folder
        self._is_locked = False

    def child(self, name: str) -> "ClusterStore":
        return ClusterStore(self._node.child(name), self._cluster, name)

    def stat(self) -> dict[str, Stat]:
        found: dict[str, Stat] = {}
        for files in self._cluster.call("stat", self._folder):
            found |= {name: max(Stat(*stat), found.get(name, Stat(0, 0))) for name, stat in files.items()}
        return found

    def is_exclusive(self) -> bool:
        return all(self._cluster.call("is_exclusive", self._folder))

    def announce(self, name: str, data: bytes) -> None:
        self._cluster.call("announce", self._folder, name, data)

    def list(self) -> Listing:
        return self._node.list()

    def open(self, name: str) -> Reader:
        return self._node.open(name)

    def get(self, name: str, limit: int) -> bytes:
        return self._node.get(name, limit)

    def create(self, name: str, size: int) -> Writer:
        return self._node.create(name, size)

    def share(self, name: str, source: Readable, source_name: str) -> bool:
        return False

    def put(self, name: str, data: bytes) -> None:
        self._cluster.call("put", self._folder, name, data)

    def sync(self, name: str | None = None) -> None:
        if name is None:
            self._cluster.call("sync", self._folder)
        else:
            self._node.sync(name)

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        assert self._folder is not None
        self._cluster.commit(self._folder, data)

    def delete(self, names: Iterable[str]) -> None:
        self._cluster.call("delete", self._folder, tuple(names))

    def remove(self) -> None:
        self._cluster.call("remove", self._folder)

    def lock(self) -> Callable[[], None]:
        try:
            self._cluster.call("lock")
        except BaseException:
            self._unlock()
            raise
        self._is_locked = True
        return self._unlock

    def replenish(self, folders: Iterable[str]) -> None:
        """Make the copies that these checkpoints of the root lack. The lock is taken only if there are any."""
        cluster = self._cluster
        with ExitStack() as stack:
            for folder in folders:
                # One that cannot be completed says so when it is asked for.
                with suppress(CorruptError, NotFoundError):
                    data = cluster.newest_manifest(folder, folder)
                    if cluster.lacking(folder, data) or set(cluster.call("manifest", folder)) != {data}:
                        if not self._is_locked:
                            stack.callback(self.lock())
                        cluster.commit(folder, data)

    def _unlock(self) -> None:
        self._is_locked = False
        with suppress(StorageError):
            self._cluster.call("unlock")
