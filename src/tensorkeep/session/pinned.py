"""One checkpoint as a store of its own, whatever its folder comes to hold, and kept readable where that can be done."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.read.source import Source, SourceProvider
from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.run import history, stored
from tensorkeep.run.open_files import OpenFiles, files_of
from tensorkeep.runtime import descriptors, forks, log, threads
from tensorkeep.runtime.caching import cached_property
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import Committable, Leasing, Listing, Readable, Reader, Stat

# In seconds. A reader does not know how long the server's leases are.
_RENEWAL = 0.5


class _Lease:
    """A thread renews it for as long as something refers to it."""

    def __init__(self, store: Leasing, attempt: str) -> None:
        ended = threading.Event()

        def renew() -> None:
            while not ended.wait(_RENEWAL):
                # If the lease is lost, the next read says so.
                with suppress(CheckpointError):
                    store.lease(attempt)

        store.lease(attempt)
        weakref.finalize(self, ended.set)
        threads.thread("lease", renew, daemon=True).start()


class Pinned(SourceProvider):
    """A `Readable` that any thread may use. A copy, as in another process or a fork, holds nothing.

    Between `hold` and `release` it reads through open files on a disk, and under a lease on a peer. Otherwise it
    reads by name, which cannot lead to another checkpoint's bytes, since each name starts with the attempt.
    """

    def __init__(self, store: Readable, described: Manifest) -> None:
        self.location, self.threads, self.request = store.location, store.threads, store.request
        self._store, self._manifest = store, described
        self._files: OpenFiles | None = None
        self._lease: _Lease | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Pinned, (self._store, self._manifest)

    def hold(self) -> str | None:
        """Returns what the checkpoint lacks, if anything, and then holds nothing."""
        store, attempt = self._store, self._manifest.attempt
        try:
            if isinstance(store, Leasing):
                self._lease = _Lease(store, attempt)
            elif isinstance(store, LocalStore):
                self._files = _open(store, files_of(store.list().files, attempt))
                _on_disk.add(self)
            lack = stored.lack(self._files or store, self._manifest, self._sizes())
        except (NotFoundError, CorruptError) as error:
            lack = str(error)
        except BaseException:
            self.release()
            raise
        if lack:
            self.release()
        return lack

    def _sizes(self) -> dict[str, Stat]:
        if self._files:
            return {name: Stat(reader.size, 0) for name, reader in self._files.readers.items()}
        return self._store.stat() if isinstance(self._store, Committable) else {}

    def release(self) -> None:
        """A file that another thread is reading is closed when that is done."""
        self._files = self._lease = None

    def is_gone(self) -> bool:
        """Whether it has been pruned or replaced, and is not held."""
        try:
            if self._lease and isinstance(self._store, Leasing):
                self._store.lease(self._manifest.attempt)
                return False
            return not self._files and history.read_manifest(self._store).attempt != self._manifest.attempt
        except (NotFoundError, CorruptError) as error:
            return isinstance(error, NotFoundError)

    def check(self) -> None:
        if self.is_gone():
            raise CorruptError(
                f"{self.location} has been pruned or saved again since tk.follow gave it. Go on to the next "
                "checkpoint, or let the run keep more."
            ) from None

    def child(self, name: str) -> NoReturn:
        raise NotFoundError(f"{self.location} has no folders")

    def list(self) -> Listing:
        """Each restore begins with this, and comes back to it if a file is missing."""
        self.check()
        return Listing([manifest.NAME], [])

    def open(self, name: str) -> Reader:
        return (self._files or self._store).open(name)

    def get(self, name: str, limit: int) -> bytes:
        if name == manifest.NAME:
            return manifest.encode(self._manifest)
        return (self._files or self._store).get(name, limit)

    def source(self, described: Manifest) -> Source:
        return NativeSource(self, described) if self._files else CheckpointReader(self._store, described).open()


_on_disk: weakref.WeakSet[Pinned] = weakref.WeakSet()


@forks.in_child
def _release_in_child() -> None:
    # A loader's workers would keep a pruned checkpoint on the disk, and a reader would move its parent's offsets.
    for pinned in _on_disk:
        pinned.release()


def _open(store: LocalStore, names: list[str]) -> OpenFiles | None:
    # A file takes two descriptors, and half of them are left to the program.
    if (most := descriptors.limit(4 * len(names))) >= 4 * len(names):
        return OpenFiles(store, names)
    log.warn(
        f"The checkpoints of {store.path.parent} have too many files to be held open, so one may be pruned while it is "
        f"read. Raise the limit of {most} open files, as with ulimit -n."
    )
    return None


class PinnedReader(CheckpointReader):
    """Tells a checkpoint that has been pruned from a damaged one."""

    store: Pinned

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CorruptError:
            self.store.check()
            raise

    @cached_property
    def tree(self) -> dict[Any, Any]:
        with self._explained():
            return super().tree

    def load(self, path: str) -> Any:
        with self._explained():
            return super().load(path)
