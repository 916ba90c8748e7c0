"""What a session needs of a destination."""

from collections.abc import Sequence

from tensorkeep.engine.write.job import Target
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.run.choose import Mirror
from tensorkeep.run.history import History, Record
from tensorkeep.storage.place import Place


class Destination:
    """Every rank has one, and calls it from the session's thread. Only the leader's `writer` is used, by a save."""

    # Where every rank writes its files, and where a restore looks first.
    place: Place
    writer: Target
    # Where else a restore looks.
    mirrors: Sequence[Mirror] = ()

    def resume(self, found: History, exchange: Exchange) -> None:
        """A restore has ended, in which the leader has seen `found`."""

    def known(self) -> Sequence[Record]:
        """On the leader: the checkpoints that pruning ranks. It reads nothing."""
        return ()

    def take_lead(self) -> None:
        """This rank leads a rescue in the stead of one that is lost, whose run has begun."""

    def flush(self, *, together: bool, quietly: bool) -> None:
        """Finish what goes on after a commit. All ranks call this if `together`. If `quietly`, a failure is logged."""

    def close(self) -> None:
        """Give back the locks. No save is in flight."""
