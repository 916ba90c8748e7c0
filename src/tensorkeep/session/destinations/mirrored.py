"""A root with a second one that is filled in the background."""

from collections.abc import Sequence

from tensorkeep.errors import CheckpointError
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.run import history
from tensorkeep.run.history import History, Record
from tensorkeep.run.keep import Policy
from tensorkeep.run.mirror.root import MirrorRoot
from tensorkeep.run.mirror.uploader import MirrorUploader
from tensorkeep.run.mirror.writer import MirroredWriter
from tensorkeep.runtime import interrupts, log
from tensorkeep.session.destinations.base import Destination
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Readable


class MirroredRoot(Destination):
    """The leader's uploader has a thread of its own while the mirror is behind."""

    writer: MirroredWriter

    def __init__(
        self,
        place: Place,
        store: Readable,
        keep: Sequence[Policy] | None,
        start_over: bool,
        mirror: Place,
        reuse: bool,
        ranks: Ranks,
    ) -> None:
        second = MirrorRoot(mirror, keep, reuse)
        self.uploader = MirrorUploader(store, second, ranks.timeout)
        self.place, self.writer, self.mirrors = (
            place,
            MirroredWriter(store, keep, start_over, self.uploader),
            [second],
        )
        self._ranks, self._is_closed = ranks, False

    def resume(self, found: History, exchange: Exchange) -> None:
        self.writer.resume(found)

    def known(self) -> Sequence[Record]:
        return self.writer.known()

    def take_lead(self) -> None:
        self.uploader.root.peek()
        self.writer.resume(history.survey(self.place.store))

    def flush(self, *, together: bool, quietly: bool) -> None:
        """The other ranks stay with the leader: a launcher that sees one of them end may stop the rest."""
        if self._is_closed:
            return

        def is_done(_: object) -> bool:
            if done := self.uploader.drain(min(self._ranks.timeout / 4, 5)):
                self.uploader.check()
            return done

        try:
            with (self._ranks if together else Ranks("self")).exchange("close") as exchange:
                while not exchange.ask(None, is_done):
                    interrupts.deliver()
        except CheckpointError as error:
            # A rank that has failed is no reason to drop the copy.
            self.uploader.drain()
            if not quietly:
                raise
            log.logger.error("%s", error)

    def close(self) -> None:
        self._is_closed = True
        self.writer.release()
