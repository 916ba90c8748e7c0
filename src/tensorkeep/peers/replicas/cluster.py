"""The job's nodes as the leader commands them, and where the copies go."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.peers.replicas.helper import HelperProcess
from tensorkeep.runtime import log
from tensorkeep.storage.store import Listing

# By node: the ranks whose files it is to fetch, each with a node that holds them.
Fetches = dict[int, dict[int, int]]


def plan(described: Manifest, files: Sequence[Container[str]], node_of: Sequence[int], replicas: int) -> Fetches:
    """The copies that put each rank's files on `replicas` + 1 nodes, starting from the rank's own.

    An index is written and copied last, so a node that has it has that rank's data too.
    """
    copies: Fetches = {}
    for rank in range(len(described.indexes)):
        name = manifest.index_name(described.attempt, rank)
        ring = [(node_of[rank % len(node_of)] + step) % len(files) for step in range(len(files))]
        holders = [node for node in ring if name in files[node]]
        for node in [node for node in ring if node not in holders][: max(replicas + 1 - len(holders), 0)]:
            copies.setdefault(node, {})[rank] = holders[0]
    return copies


def check_whole(described: Manifest, files: Container[str], where: str) -> None:
    ranks = range(len(described.indexes))
    if lost := [rank for rank in ranks if manifest.index_name(described.attempt, rank) not in files]:
        raise CorruptError(
            f"{where} cannot be completed: no node has the files of {log.ranks(lost)}. They may be on a node that this "
            "job leaves out"
        )


@dataclass(frozen=True)
class Cluster:
    """The job's nodes, as the leader reaches them from any of its threads."""

    helper: HelperProcess
    # By rank: its node.
    node_of: Sequence[int]
    replicas: int
    before_commit: Callable[[], None]

    def call(self, method: str, *arguments: Any) -> list[Any]:
        answers: list[Any] = self.helper.do("call", method, dict.fromkeys(range(max(self.node_of) + 1), arguments))
        return answers

    def listing(self, folder: str | None) -> Listing:
        files, folders = zip(*self.call("list", folder), strict=True)
        return Listing(sorted(set().union(*files)), sorted(set().union(*folders)))

    def newest_manifest(self, folder: str | None, where: str) -> bytes:
        """The last one committed. A kill can leave nodes with none, or with the one that it replaces."""

        def order(data: bytes) -> tuple[int, float, bool]:
            try:
                described = manifest.decode(data, where)
            except CorruptError:
                return -1, 0, False
            # `tensorkeep tag` changes the manifest of one node.
            return *described.order, described.tag is not None

        found: set[bytes] = {data for data in self.call("manifest", folder) if data is not None}
        if not found:
            raise NotFoundError(f"No node has {where}")
        return max(found, key=order)

    def lacking(self, folder: str, data: bytes) -> Fetches:
        described = manifest.decode(data, folder)
        files = [set(listed) for listed, _ in self.call("list", folder)]
        check_whole(described, set().union(*files), folder)
        return plan(described, files, self.node_of, self.replicas)

    def commit(self, folder: str, data: bytes) -> None:
        """No node has the manifest before every copy is durable."""
        copies = self.lacking(folder, data)
        self.helper.do("call", "fetch", {node: (folder, data, holders) for node, holders in copies.items()})
        # A node's own commit would do this too late: by then another may have its manifest.
        self.call("sync_way", folder)
        self.before_commit()
        self.call("commit", folder, data)
