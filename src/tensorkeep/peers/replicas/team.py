"""What a `Checkpointer` holds of its replicas."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError
from tensorkeep.peers.address import Address
from tensorkeep.peers.calls import Line
from tensorkeep.peers.client import PeerStore
from tensorkeep.peers.replicas import nodes
from tensorkeep.peers.replicas.helper import Helper
from tensorkeep.peers.replicas.ring import Ring
from tensorkeep.peers.replicas.stores import Everywhere, Spread
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.history import History
from tensorkeep.runtime import log
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable

_WATCH_SECONDS = 0.2


class Replicas:
    """Every rank makes one. Its `place` reaches all nodes, and its `root` is the store to write a run to."""

    def __init__(self, place: Place, ranks: Ranks, count: int, reuse: bool) -> None:
        self._reuse, self._telling, self._is_closed = reuse, threading.RLock(), False
        self._is_reading: Callable[[], bool] | None = None
        self._are_needed = False
        self._helper: Helper | None = None
        self._ring: Ring | None = None
        self._everywhere: Everywhere | None = None
        try:
            with ranks.exchange("Checkpointer(replicas=)") as exchange:
                self.place = self._set_up(place, exchange, count, ranks.timeout)
        except BaseException:
            self.close()
            raise
        self.root: Readable = self._everywhere or self.place.store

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
            self._helper = Helper(f"rank {exchange.members[exchange.rank]}")
            target = self._helper.do("listen", own.path, host, token, self._reuse)
        targets = exchange.ask(target, list)
        addresses = [Address(targets[r], token, timeout=timeout, node=f"rank {exchange.members[r]}") for r in leaders]
        homes = [leaders.index(first) for first in firsts]
        if self._helper:
            self._helper.do("meet", addresses)
            self._ring = Ring(self._helper, homes, count, self._tell) if exchange.rank == 0 else None
        exchange.ask(None, lambda _: None)
        # Each rank starts with the next node, so that not all read from the same one.
        home = homes[exchange.rank]
        others = [PeerStore(Line(address)) for address in addresses[home + 1 :] + addresses[:home]]
        spread = Spread(own, others, self._ring)
        self._everywhere = Everywhere(spread, self._ring) if self._ring else None
        return place.through(spelling, spread)

    def stay_while(self, is_reading: Callable[[], bool]) -> None:
        """Keep the other nodes from closing while the leader reads from them in the background, for a mirror.

        `is_reading` must be true from before a save's commit on, or a node could close first.
        """

        def watch() -> None:
            while not self._is_closed:
                self._tell()
                time.sleep(_WATCH_SECONDS)

        if self._ring:
            self._is_reading = is_reading
            threading.Thread(target=watch, name="tensorkeep-replicas", daemon=True).start()

    def _tell(self) -> None:
        with self._telling, suppress(CheckpointError):
            is_reading = self._is_reading
            are_needed = is_reading is not None and is_reading()
            if self._ring and are_needed != self._are_needed:
                self._are_needed = are_needed
                self._ring.call("need", are_needed)

    def replenish(self, found: History, exchange: Exchange) -> None:
        """After a restore, make the copies that have been lost, so that the root survives the next loss too."""
        exchange.ask(None, lambda _: self._replenish(found))

    def _replenish(self, found: History) -> None:
        root, ring = self._everywhere, self._ring
        if not (root and ring):
            return
        whole = [record.folder for record in reversed(found.whole) if record.folder]
        try:
            with ExitStack() as stack:
                for folder in whole:
                    # One that cannot be completed says so when it is asked for.
                    with suppress(CorruptError, NotFoundError):
                        data = ring.newest_manifest(folder, folder)
                        if ring.lacking(folder, data) or set(ring.call("manifest", folder)) != {data}:
                            if not root.is_locked:
                                stack.callback(root.lock())
                            ring.commit(folder, data)
        except CheckpointError as error:
            log.warn(f"{root.location} has fewer copies than replicas asks for, and they cannot be made now: {error}")

    def close(self) -> None:
        # The mirror's lock must not last as long as a `Checkpoint` that leads here.
        self._is_closed, self._is_reading = True, None
        if not self._helper:
            return
        try:
            if self._are_needed:
                self._tell()
            with suppress(CheckpointError):
                self._helper.do("linger")
        finally:
            self._helper.stop()


def _warn_of_few(count: int, found: int, location: str) -> None:
    if found == 1:
        log.warn(f"replicas={count} makes no copies: every rank sees the same folder at {location}.")
    else:
        log.warn(f"replicas={count} needs {count + 1} nodes. There are {found}, so each gets a copy of everything.")
