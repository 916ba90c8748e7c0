"""Reading a checkpoint whose files lie on several nodes: from this one where it can, and from a sound copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

from tensorkeep.engine.read.metadata import Metadata
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import METADATA_LIMIT, Manifest
from tensorkeep.format.tree import Read, Stored
from tensorkeep.peers.protocol import LARGEST_READ, READ_THREADS
from tensorkeep.run.stored import DataFile
from tensorkeep.runtime import log
from tensorkeep.runtime.caching import cached_property
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import Listing, Readable, Reader

Argument = TypeVar("Argument")

_LISTING_THREADS = 16


class CheckpointCopies:
    """One checkpoint's folder on all nodes, as a `Readable` for the threads of one read or copy.

    No other node hears of a read that this one can serve.
    """

    threads, request = READ_THREADS, LARGEST_READ

    def __init__(self, own: Readable, others: Sequence[Readable]) -> None:
        self.location, self._own, self._others = own.location, own, others
        # By file: the copy that is known to be sound.
        self.chosen: dict[str, Readable] = {}

    @cached_property
    def _here(self) -> set[str]:
        return set(self._own.list().files)

    @cached_property
    def _elsewhere(self) -> dict[Readable, set[str]]:
        files = {store: set[str]() for store in self._others}
        threads = min(len(files), _LISTING_THREADS)
        run_all("nodes", threads, files, lambda store: files[store].update(store.list().files))
        return files

    def holders(self, name: str) -> Iterator[Readable]:
        if name in self._here:
            yield self._own
        yield from (store for store, files in self._elsewhere.items() if name in files)

    def __contains__(self, name: object) -> bool:
        return name in self._here or any(name in files for files in self._elsewhere.values())

    def choose(self, name: str, is_sound: Callable[[Readable], bool]) -> bool:
        """Whether another copy than the first will be read from now on."""
        passed: list[str] = []
        for store in self.holders(name):
            with suppress(CorruptError, NotFoundError):
                if is_sound(store):
                    self.chosen[name] = store
                    if passed:
                        log.warn(f"{name} is damaged in {log.some(passed)}. Another node's is read instead.")
                    return bool(passed)
            passed.append(store.location)
        return False

    def _holder(self, name: str) -> Readable:
        if store := self.chosen.get(name) or next(self.holders(name), None):
            return store
        raise NotFoundError(f"No node has {self.location}/{name}")

    def child(self, name: str) -> NoReturn:
        raise NotFoundError(f"{self.location} has no folders")

    def list(self) -> Listing:
        return Listing(sorted(self._here.union(*self._elsewhere.values())), [])

    def open(self, name: str) -> Reader:
        return self._holder(name).open(name)

    def get(self, name: str, limit: int) -> bytes:
        return self._holder(name).get(name, limit)


class _SoundMetadata(Metadata):
    """An index that is damaged on one node is read from another."""

    def __init__(self, copies: CheckpointCopies, described: Manifest) -> None:
        super().__init__(copies, described)
        self._copies = copies

    def load(self, rank: int) -> None:
        try:
            return super().load(rank)
        except CorruptError:
            name, seal = self.index_name(rank), self.manifest.indexes[rank]
            if not self._copies.choose(name, lambda store: manifest.seal(store.get(name, METADATA_LIMIT)) == seal):
                raise
        super().load(rank)


class ReplicatedSource(NativeSource):
    """When it meets damage, it looks for a sound copy of each file that it needs, and reads again. For one thread."""

    def __init__(self, copies: CheckpointCopies, described: Manifest) -> None:
        super().__init__(copies, described)
        self._copies, self.metadata = copies, _SoundMetadata(copies, described)

    def check(self, stored: Stored) -> None:
        self._mending(super().check, stored)

    def read(self, reads: Sequence[Read]) -> None:
        self._mending(super().read, reads)

    def _mending(self, work: Callable[[Argument], None], argument: Argument) -> None:
        try:
            return work(argument)
        except CorruptError:
            changes = [
                self._copies.choose(name, DataFile(name, found.files[number].size, found, number).is_intact)
                for rank, found in self.metadata.tables.items()
                for number, name in enumerate(found.names(self.attempt, rank))
                if name not in self._copies.chosen
            ]
            if not any(changes):
                raise
        self._mending(work, argument)
