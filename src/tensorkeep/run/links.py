"""Links that a user has put into a root under a checkpoint's name. They are read, but never written through."""

import os
from contextlib import suppress
from pathlib import Path

from tensorkeep.run import history
from tensorkeep.storage.files import explained
from tensorkeep.storage.store import Readable


def is_link(store: Readable) -> bool:
    return history.step_of(os.path.basename(store.location)) is not None and os.path.islink(store.location)


class MovedLink:
    """Makes room for a save where a link is. The threads of that save use it, one at a time.

    The link may be all that the run has to go on from, so until the commit it stays under a name that readers find.
    """

    def __init__(self, store: Readable) -> None:
        self._path, self._aside = Path(store.location), None
        if is_link(store):
            aside = self._path
            while os.path.lexists(aside):
                aside = aside.with_name(aside.name.replace("_", "_0"))
            with explained("move", self._path):
                self._aside = self._path.rename(aside)

    def end(self, has_committed: bool) -> None:
        aside, self._aside = self._aside, None
        if aside:
            with suppress(OSError):
                aside.unlink() if has_committed else aside.rename(self._path)
