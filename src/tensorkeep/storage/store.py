"""What tensorkeep needs from a store: a folder, somewhere, that holds files.

A restore needs a `Readable`. Each rank of a save needs a `Writable`, and their leader a `Committable`.
Any thread may call a store.

A missing file is a `NotFoundError`. Any other failure is a `StorageError`, never an empty answer.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, Self, runtime_checkable

from tensorkeep.errors import StorageError

# Direct I/O wants addresses, offsets and lengths that are multiples of this.
PAGE = 4096


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


class Stat(NamedTuple):
    size: int
    # In seconds since 1970, by the store's clock.
    modified: float


class Reader(Protocol):
    """An open file. Several threads may read at once."""

    size: int
    # Changes whenever the bytes do. `None` where nothing can be trusted to: a disk's bytes rot in silence.
    stamp: str | None

    def read(self, offset: int, length: int, scratch: memoryview) -> memoryview:
        """The bytes at `offset`, fewer only where the file ends.

        `scratch` starts on a page and is two pages longer than `length`. The result may be a view of it,
        or of other memory that is read-only.
        """

    def read_cached(self, offset: int, into: memoryview) -> bool:
        """Fill `into`, which may be any memory, if the file is in this machine's memory anyway."""

    def close(self) -> None: ...


class Writer(Protocol):
    """A new file. Several threads write its blocks, and take them up in the order of their offsets."""

    def write(self, offset: int, block: memoryview) -> None:
        """Write `block`, whose memory the caller may reuse once this returns."""

    def finish(self, size: int | None = None) -> None:
        """Make the file durable and close it. `size` is for one that came out shorter than `create` was told."""

    def abort(self) -> None:
        """Give up on the file. Wakes threads that wait in `write`, and does not raise."""


class Readable(Protocol):
    """One folder, which need not exist yet. Names have no separators."""

    @property
    def location(self) -> str:
        """The absolute path or URL, free of secrets."""

    @property
    def threads(self) -> int:
        """How many reads in flight keep the store busy."""

    @property
    def request(self) -> int:
        """How many bytes one read should ask for: a power of two."""

    def child(self, name: str) -> Self: ...

    def list(self) -> Listing:
        """What is directly in the folder; nothing if there is no such folder."""

    def open(self, name: str) -> Reader: ...

    def get(self, name: str, limit: int) -> bytes:
        """A whole file. One of more than `limit` bytes is a `CorruptError`, and is not read."""


@runtime_checkable
class Reopenable(Protocol):
    """A store in which it takes a request to learn a file's size."""

    def reopen(self, name: str, size: int) -> Reader:
        """Like `open`, for a file that has been seen to have `size` bytes. Only a read finds that it is gone."""


@runtime_checkable
class Leasing(Protocol):
    """A checkpoint's folder whose server keeps the files readable for a while, though they are deleted."""

    def lease(self, attempt: str) -> None:
        """Take or renew the lease. `NotFoundError` if it is too late for that."""


@runtime_checkable
class Writable(Readable, Protocol):
    """A folder to which a rank can add its own files."""

    def create(self, name: str, size: int) -> Writer: ...

    def put(self, name: str, data: bytes) -> None:
        """Write a new small file, durably."""

    def share(self, name: str, source: Readable, source_name: str) -> bool:
        """Make `name` a hard link to, or a server-side copy of, a file of `source`. As durable as `put`.

        False where that cannot be done, for whatever reason: the caller then writes the file, under the
        same name if it likes.
        """

    def sync(self, name: str | None = None) -> None:
        """Make the folder's list of files durable, or else one file, whose writer may have been killed too early."""

    def delete(self, names: Iterable[str]) -> None:
        """Delete files. One that is gone already is no error."""


@runtime_checkable
class Committable(Writable, Protocol):
    """A folder in which the leader can turn files into a checkpoint, and which it can take away again."""

    @property
    def has_lock(self) -> bool:
        """Whether this is a file system, where calls are cheap and `lock` may keep others out."""

    def lock(self) -> Callable[[], None]:
        """Keep other writers out where that can be done, or raise. Returns the call that ends this."""

    def is_exclusive(self) -> bool:
        """Whether this process holds a lock on the folder or its root that any other writer here would have met."""

    def stat(self) -> dict[str, Stat]:
        """The files that `list` gives, with their sizes and times."""

    def announce(self, name: str, data: bytes) -> None:
        """Write a new small file that others see at once, but that need not outlast a power cut."""

    def commit(self, name: str, data: bytes, *, attempt: str, replaces: bytes | None) -> None:
        """Make `name` hold `data`, atomically and durably. The attempt's draft goes.

        A file system refuses the commit if that draft is missing. Any other store does if the file holds something
        else than `replaces`, which is `None` for no file.
        """

    def remove(self) -> None:
        """Remove the folder if it is empty."""


def writable(store: Readable) -> Writable:
    if not isinstance(store, Writable):
        raise _read_only(store)
    return store


def committable(store: Readable) -> Committable:
    if not isinstance(store, Committable):
        raise _read_only(store)
    return store


def _read_only(store: Readable) -> StorageError:
    return StorageError(f"{store.location} is served read-only. Save, copy or prune where its files are.")
