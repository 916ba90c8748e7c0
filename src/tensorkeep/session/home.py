"""Where a `Checkpointer`'s run lives: its root, with the mirror and the replicas that it may have."""

from collections.abc import Callable, Sequence

from tensorkeep.errors import CheckpointError
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.run.history import History
from tensorkeep.run.keep import Policy, positive
from tensorkeep.run.mirror.root import MirrorRoot
from tensorkeep.run.mirror.uploader import MirrorUploader
from tensorkeep.run.mirror.writer import MirroredWriter
from tensorkeep.run.writer import RootWriter
from tensorkeep.runtime import interrupts, log
from tensorkeep.storage import Place, is_same


class Home:
    """Saves go to `place` through `writer`. Restores choose among `place` and `shelves`."""

    def __init__(
        self,
        place: Place,
        ranks: Ranks,
        *,
        rules: Sequence[Policy] | None,
        start_over: bool,
        reuse: bool,
        mirror: Place | None,
        replicas: int,
        is_saving: Callable[[], bool],
    ) -> None:
        if mirror and is_same(place.store, mirror.store):
            raise ValueError(f"The mirror {mirror.store.location} is the root itself. Pass another folder or URL.")
        self.place, root, self._ranks, self._replicas = place, place.store, ranks, None
        if replicas != 0:
            # Late, since it needs gRPC.
            from tensorkeep.peers.replicas.team import Replicas

            self._replicas = Replicas(place, ranks, positive(replicas, "replicas"), reuse)
            self.place, root = self._replicas.place, self._replicas.root
        uploader = self._uploader = (
            MirrorUploader(root, MirrorRoot(mirror, rules, reuse), ranks.timeout) if mirror else None
        )
        self.shelves = [uploader.root] if uploader else []
        self.writer = (
            MirroredWriter(root, rules, start_over, uploader) if uploader else RootWriter(root, rules, start_over)
        )
        if self._replicas:
            self._replicas.end_with(self.writer)
            if uploader:
                self._replicas.stay_while(lambda: is_saving() or uploader.is_busy)

    def replenish(self, found: History, exchange: Exchange) -> None:
        if self._replicas:
            self._replicas.replenish(found, exchange)

    def finish_mirror(self, *, together: bool, quietly: bool) -> None:
        """The other ranks stay with the leader: a launcher that sees one of them end may stop the rest."""
        if (uploader := self._uploader) is None:
            return

        def is_done(_: object) -> bool:
            if done := uploader.drain(min(self._ranks.timeout / 4, 5)):
                uploader.check()
            return done

        try:
            with (self._ranks if together else Ranks("self", 1)).exchange("close") as exchange:
                while not exchange.ask(None, is_done):
                    interrupts.deliver()
        except CheckpointError as error:
            # A rank that has failed is no reason to drop the copy.
            uploader.drain()
            if not quietly:
                raise
            log.logger.error("%s", error)

    def release(self) -> None:
        self._uploader = None
        self.writer.release()
        if self._replicas:
            self._replicas.close()
