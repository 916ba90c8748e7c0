"""What a `Checkpointer` holds of its replicas."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.peers.address import Address
from tensorkeep.peers.calls import PeerClient
from tensorkeep.peers.client import PeerStore
from tensorkeep.peers.replicas import nodes
from tensorkeep.peers.replicas.cluster import Cluster
from tensorkeep.peers.replicas.helper import HelperProcess
from tensorkeep.peers.replicas.stores import ClusterStore, NodeStore
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.history import History
from tensorkeep.runtime import log, threads
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable

_WATCH_SECONDS = 0.2


class Replicas:
    """Every rank makes one. Its `place` reaches all nodes, and its `root` is the store to write a run to.

    The session's thread calls it. On the leader, a save's thread and a watcher also tell the nodes to stay.
    """

    def __init__(self, place: Place, ranks: Ranks, count: int, reuse: bool) -> None:
        self._reuse, self._announcing, self._is_closed = reuse, threading.RLock(), False
        self._is_reading: Callable[[], bool] | None = None
        self._are_needed = False
        self._helper: HelperProcess | None = None
        self._cluster: Cluster | None = None
        self._cluster_store: ClusterStore | None = None
        try:
            with ranks.exchange("Checkpointer(replicas=)") as exchange:
                self.place = self._set_up(place, exchange, count, ranks.timeout)
        except BaseException:
            self.close()
            raise
        self.root: Readable = self._cluster_store or self.place.store

    def _set_up(self, place: Place, exchange: Exchange, count: int, timeout: float) -> Place:
        spelling, count, token = exchange.ask(None, lambda _: (place.spelling, count, secrets.token_hex(32)))
        if not isinstance(own := place.resolve(spelling), LocalStore):
            raise ValueError(f"replicas are for a folder on each node's own disk, not {own.location}. Leave them out.")
        firsts = nodes.group(own, exchange) if exchange.size > 1 else [0]
        leaders = sorted(set(firsts))
        if count >= len(leaders) and exchange.rank == 0:
            _warn_of_few(count, len(leaders), own.location)
        if len(leaders) == 1:
            return place
        host, target = nodes.own_host(exchange), ""
        if exchange.rank in leaders:
            self._helper = HelperProcess(f"rank {exchange.members[exchange.rank]}")
            target = self._helper.do("listen", own.path, host, token, self._reuse)
        targets = exchange.ask(target, list)
        addresses = [Address(targets[r], token, timeout=timeout, node=f"rank {exchange.members[r]}") for r in leaders]
        homes = [leaders.index(first) for first in firsts]
        if self._helper:
            self._helper.do("connect", addresses)
            self._cluster = Cluster(self._helper, homes, count, self._announce_reading) if exchange.rank == 0 else None
        exchange.ask(None, lambda _: None)
        # Each rank starts with the next node, so that not all read from the same one.
        home = homes[exchange.rank]
        others = [PeerStore(PeerClient(address)) for address in addresses[home + 1 :] + addresses[:home]]
        node_store = NodeStore(own, others, self._cluster)
        self._cluster_store = ClusterStore(node_store, self._cluster) if self._cluster else None
        return place.through(spelling, node_store)

    def stay_while(self, is_reading: Callable[[], bool]) -> None:
        """Keep the other nodes from closing while the leader reads from them in the background, for a mirror.

        `is_reading` must be true from before a save's commit on, or a node could close first.
        """

        def watch() -> None:
            while not self._is_closed:
                self._announce_reading()
                time.sleep(_WATCH_SECONDS)

        if self._cluster:
            self._is_reading = is_reading
            threads.thread("replicas", watch, daemon=True).start()

    def _announce_reading(self) -> None:
        with self._announcing, suppress(CheckpointError):
            is_reading = self._is_reading
            are_needed = is_reading is not None and is_reading()
            if self._cluster and are_needed != self._are_needed:
                self._are_needed = are_needed
                self._cluster.call("need", are_needed)

    def replenish(self, found: History, exchange: Exchange) -> None:
        """After a restore, make the copies that have been lost, so that the root survives the next loss too."""
        exchange.ask(None, lambda _: self._replenish(found))

    def _replenish(self, found: History) -> None:
        if not (root := self._cluster_store):
            return
        try:
            root.replenish([record.folder for record in reversed(found.whole) if record.folder])
        except CheckpointError as error:
            log.warn(f"{root.location} has fewer copies than replicas asks for, and they cannot be made now: {error}")

    def close(self) -> None:
        # The mirror's lock must not last as long as a `Checkpoint` that leads here.
        self._is_closed, self._is_reading = True, None
        if not self._helper:
            return
        try:
            if self._are_needed:
                self._announce_reading()
            with suppress(CheckpointError):
                self._helper.do("linger")
        finally:
            self._helper.stop()


def _warn_of_few(count: int, found: int, location: str) -> None:
    if found == 1:
        log.warn(f"replicas={count} makes no copies: every rank sees the same folder at {location}.")
    else:
        log.warn(f"replicas={count} needs {count + 1} nodes. There are {found}, so each gets a copy of everything.")
