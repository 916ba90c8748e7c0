"""Copying checkpoints from one store to another: what is there already, what can be shared, and the commit.

A copy keeps its attempt, and so the names of its files: that is how a later try knows what has arrived.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import Manifest
from tensorkeep.run import history, stored
from tensorkeep.run.attempt import Attempt
from tensorkeep.run.links import MovedLink, is_link
from tensorkeep.run.stored import Advance, DataFile
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import Committable, Readable

# A link lets one bad byte hit several checkpoints, which is not worth it for less.
_SHARED_FROM = 1 << 20


@dataclass(frozen=True)
class _KnownFile:
    """A file with the bytes that are wanted."""

    store: Readable
    name: str
    # What the store stamped it with when it was known to be good.
    stamp: str | None = None

    def is_unchanged(self) -> bool:
        if self.stamp is not None:
            with suppress(NotFoundError), closing(self.store.open(self.name)) as reader:
                return reader.stamp == self.stamp
        return False


class Copier:
    """Copies checkpoints to one root, and remembers the last one's files so as to share them. For one thread."""

    def __init__(self, *, reuse: bool = True) -> None:
        # The bytes that had to be sent, as against those that were there already or could be shared.
        self.sent = 0
        self._reuse = reuse
        # By content; `None` until a checkpoint of the destination is known.
        self._known: dict[bytes, _KnownFile] | None = None

    def learn(self, store: Readable, earlier: Manifest) -> None:
        """Let the next copy share files with this checkpoint of the destination, as it would with the last copy."""
        if self._reuse and self._known is None:
            with suppress(CorruptError):
                _, files = stored.files(store, earlier, range(len(earlier.indexes)))
                self._known = {
                    file.content: _KnownFile(store, file.name) for file in files if file.size >= _SHARED_FROM
                }

    def copy(
        self, source: Readable, wanted: Manifest, destination: Committable, advance: Advance, *, replace: bool
    ) -> None:
        """Copy the checkpoint in the folder `source` to the folder `destination`.

        Damage in the source is a `CorruptError`. After any other error, the same call goes on from the files
        that have arrived. A copy that is there already is checked, and mended.
        """
        if is_link(destination):
            is_same = False
            with suppress(CheckpointError):
                there = history.read_manifest(destination)
                is_same = there.attempt == wanted.attempt and wanted.tag in (None, there.tag)
            files = stored.files(destination, wanted, range(len(wanted.indexes)))[1] if is_same else []
            if is_same and all(file.is_intact(destination) for file in files):
                return advance(wanted.size)
            if is_same and not replace:
                raise CorruptError(f"{destination.location} is a link to a damaged copy, which --force replaces")
            if not replace:
                raise StorageError(f"{destination.location} is a link. Pass --force to replace it.")
        link, attempt, discard = MovedLink(destination), Attempt(destination, copy_of=wanted.attempt), False
        try:
            found = attempt.before
            held = {found.checkpoint.attempt} if found.checkpoint else found.attempts if found.is_damaged else set()
            if held - {wanted.attempt} and not replace:
                raise StorageError(f"{destination.location} holds another checkpoint. Pass --force to replace it.")
            attempt.announce()
            self.copy_files(source, wanted, destination, range(len(wanted.indexes)), advance)
            advance(0)
            attempt.commit(lambda: _with_tag_of(attempt.before.checkpoint, wanted))
        except CorruptError:
            discard = True
            raise
        finally:
            attempt.end(discard=discard)
            link.end(attempt.is_committed)

    def copy_files(
        self, source: Readable, wanted: Manifest, destination: Committable, ranks: Sequence[int], advance: Advance
    ) -> None:
        """Make the files of `ranks` durable in `destination`, data before indexes."""
        indexes, files = stored.files(source, wanted, ranks)
        copy, known = _FolderCopy(source, destination, self._known or {}, advance), dict[bytes, _KnownFile]()

        def add(file: DataFile) -> None:
            copy.add(file)
            if self._reuse and file.size >= _SHARED_FROM:
                with closing(destination.open(file.name)) as reader:
                    known[file.content] = _KnownFile(destination, file.name, reader.stamp)

        small = [file for file in files if not file.is_large]
        run_all("copy", min(len(small), max(source.threads, destination.threads)), small, add)
        for file in files:
            if file.is_large:
                add(file)
        run_all("copy", min(len(indexes), destination.threads), indexes, lambda name: copy.put(name, indexes[name]))
        destination.sync()
        self._known, self.sent = known, self.sent + copy.sent


def _with_tag_of(there: Manifest | None, wanted: Manifest) -> Manifest:
    """A copy that has been tagged where it is must not become prunable by being copied again."""
    if there is None or there.attempt != wanted.attempt:
        return wanted
    return msgspec.structs.replace(wanted, tag=wanted.tag or there.tag)


class _FolderCopy:
    """Gets files into one folder, each by the cheapest way that is sound. Several threads do, a file each."""

    def __init__(
        self, source: Readable, destination: Committable, known: Mapping[bytes, _KnownFile], advance: Advance
    ) -> None:
        self.sent = 0
        self._source, self._destination, self._known, self._advance = source, destination, known, advance
        self._present = set(destination.list().files)
        self._counting = threading.Lock()

    def put(self, name: str, data: bytes) -> None:
        if name in self._present:
            with suppress(CorruptError):
                if self._destination.get(name, len(data)) == data:
                    return self._keep(name, len(data))
            self._destination.delete([name])
        self._destination.put(name, data)
        self._count(len(data))

    def add(self, file: DataFile) -> None:
        source, destination = self._source, self._destination
        if file.name in self._present:
            if file.is_intact(destination):
                return self._keep(file.name, file.size)
            # The file's other tensors can still be read, and the source may be this very file by another way.
            if manifest.NAME in self._present and not file.is_intact(source):
                raise CorruptError(f"{source.location}/{file.name} is damaged or missing, and so cannot mend its copy")
            destination.delete([file.name])
        if file.size >= _SHARED_FROM and self._share(file):
            return self._advance(file.size)
        file.send(source, destination, self._count)

    def _share(self, file: DataFile) -> bool:
        destination = self._destination
        candidates = [self._known[file.content]] if file.content in self._known else []
        # Within a bucket the server can make the copy. On a disk that would be a link, which is no copy.
        candidates += [] if isinstance(destination, LocalStore) else [_KnownFile(self._source, file.name)]
        for candidate in candidates:
            if destination.share(file.name, candidate.store, candidate.name):
                if candidate.is_unchanged() or file.is_intact(destination):
                    return True
                destination.delete([file.name])
        return False

    def _keep(self, name: str, size: int) -> None:
        self._destination.sync(name)
        self._advance(size)

    def _count(self, size: int) -> None:
        with self._counting:
            self.sent += size
        self._advance(size)
