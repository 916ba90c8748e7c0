"""A root on each node's own disk, with copies on other nodes."""

import weakref
from collections.abc import Callable, Sequence

from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.history import History, Record
from tensorkeep.session.destinations.base import Destination
from tensorkeep.session.destinations.mirrored import MirroredRoot
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable


class ReplicatedRoot(Destination):
    """Puts a root, mirrored or not, on a store that spans the nodes. All ranks make it together."""

    def __init__(
        self,
        place: Place,
        make_root: Callable[[Place, Readable], Destination],
        count: int,
        reuse: bool,
        ranks: Ranks,
        is_saving: Callable[[], bool],
    ) -> None:
        # Late, since it needs gRPC.
        from tensorkeep.peers.replicas.replicas import Replicas

        self._replicas = Replicas(place, ranks, count, reuse)
        root = self._root = make_root(self._replicas.place, self._replicas.root)
        self.place, self.writer, self.mirrors = root.place, root.writer, root.mirrors
        # For a `Checkpointer` that is dropped without being closed. The writer outlives a save in flight.
        weakref.finalize(self.writer, self._replicas.close)
        if isinstance(root, MirroredRoot):
            uploader = root.uploader
            self._replicas.stay_while(lambda: is_saving() or uploader.is_busy)

    def resume(self, found: History, exchange: Exchange) -> None:
        self._replicas.replenish(found, exchange)
        self._root.resume(found, exchange)

    def known(self) -> Sequence[Record]:
        return self._root.known()

    def flush(self, *, together: bool, quietly: bool) -> None:
        self._root.flush(together=together, quietly=quietly)

    def close(self) -> None:
        self._root.close()
        self._replicas.close()
