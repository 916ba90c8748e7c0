"""A store together with how the user spelled it, which is what ranks tell each other."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import Readable

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Place:
    """What a user typed, and the store that it leads to. `session.schemes.place_at` makes one."""

    spelling: str = field(repr=False)
    store: Readable
    # The store that another spelling, such as another rank's, means to this process.
    resolve: Callable[[str], Readable] = field(repr=False)

    def through(self, spelling: str, store: Readable) -> "Place":
        """A place at which `spelling` leads to `store`: another way to the same files, as replicas have."""
        return replace(self, spelling=spelling, store=store)

    def of_leader(self, spelling: str) -> Readable:
        """The store for the leader's spelling: this very one, if that is how this rank spelled it too."""
        return self.store if spelling == self.spelling else self.resolve(spelling)


class Placed:
    """A location that brings its own place."""

    place: Place


def is_same(one: Readable, other: Readable) -> bool:
    """Whether two spellings lead to one folder."""
    if isinstance(one, LocalStore) and isinstance(other, LocalStore):
        with suppress(OSError):
            return one.path.samefile(other.path)
        return os.path.realpath(one.path) == os.path.realpath(other.path)
    return one.location == other.location
