"""Where `tensorkeep check` looks on. In any other process, `current` does nothing."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorkeep.runtime import log
from tensorkeep.storage.place import Location

if TYPE_CHECKING:
    from tensorkeep.session.destinations import Destination
    from tensorkeep.session.reader import CheckpointReader


class Observer:
    """Is told of every location, save and restore, on the thread that makes the call."""

    def locate(self, spelling: str) -> str:
        """The path or URL to use in place of the one that was given."""
        return spelling

    def claim(self, folder: Location) -> Location:
        """The folder to use for a checkpoint that others write into before its save begins."""
        return folder

    def delegating(self, framework: str) -> None:
        """An integration is about to leave a save to its framework."""

    def opening(self, state: Mapping[Any, Any], root: Location, mirror: Location | None) -> None:
        """A `Checkpointer` is being made."""

    def wants_save(self, state: Mapping[Any, Any], destination: "Destination", step: int) -> bool:
        """Whether this call of `maybe_save` is to save, though no save may be due."""
        return False

    def saving(
        self, state: Mapping[Any, Any], destination: "Destination", step: int | None, wait: Callable[[], None]
    ) -> None:
        """A save is about to take its snapshot, and has written nothing. `wait` finishes it."""

    def restored(self, spelling: str, reader: "CheckpointReader | None", inexact: Mapping[str, str]) -> None:
        """A restore or a load from `spelling` has ended. Without a `reader`, there was no checkpoint."""

    def inexact(self, path: str, message: str) -> None:
        """An integration has found, apart from any `Restored`, that `path` does not go on bit for bit."""


current = Observer()


def warn_inexact(path: str, message: str) -> None:
    current.inexact(path, message)
    log.warn(message)
