"""One save on one rank, once it is staged: its files and index, the commit, and the tidying after it."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

import msgspec
from torch.optim import Optimizer

from tensorkeep.engine.write.layout_cache import LayoutCache
from tensorkeep.engine.write.stats import Stats
from tensorkeep.engine.write.transfer import Transfer
from tensorkeep.errors import CheckpointError, NotFoundError, RankError, StorageError, UnsupportedError
from tensorkeep.format import index, manifest
from tensorkeep.format.index import Index
from tensorkeep.format.manifest import METADATA_LIMIT, Label, Manifest, Seal
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import log
from tensorkeep.runtime.futures import Pending
from tensorkeep.state import fence
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Committable, Readable, Writable

# A checkpoint's folder below the place, if it is not the place itself, and its attempt.
Earlier = tuple[str | None, str] | None
# Sending each rank all ranks' seals grows with their square. Past this many, a rank that reads takes the stored ones.
_MOST_SEALS = 256


class Target(Protocol):
    """The leader's hold on the place that is saved to."""

    def begin(self, label: Label) -> tuple[str | None, Manifest]:
        """The checkpoint's folder below the place, if it is not the place itself, and a draft manifest."""

    def previous(self) -> Earlier:
        """The checkpoint that the one just begun may share files with."""

    def prepare(self) -> None:
        """What must come before any data, but need not hold up training. It is called several times."""

    def commit(self, finished: Manifest) -> Manifest:
        """Returns the manifest as it has been committed."""

    def end(self, make_room: Callable[[], None] = ...) -> None:
        """Tidy up after the save, committed or not. Does not raise for what cannot be tidied.

        It may call `make_room` once the next save can begin beside the rest of this call.
        """


class Written(msgspec.Struct, array_like=True, gc=False):
    """A rank's word that its files are durable."""

    index: Seal
    size: int
    has_nan: bool
    per_rank: list[str]
    # The lowest format version that can hold them.
    version: int = 1
    # The part of `size` that is shared with the checkpoint before.
    shared: int = 0


def complete(draft: Manifest, written: list[Written]) -> Manifest:
    return msgspec.structs.replace(
        draft,
        version=max(rank.version for rank in written),
        created=time.time(),
        size=sum(rank.size for rank in written),
        written=sum(rank.size - rank.shared for rank in written),
        nan=any(rank.has_nan for rank in written),
        per_rank=sorted({path for rank in written for path in rank.per_rank}),
        indexes=[rank.index for rank in written],
    )


@dataclass(frozen=True)
class Staged:
    """One rank's part of a planned save."""

    # The leader's spelling of the place, and the checkpoint's own folder there.
    place: str
    store: Writable
    draft: Manifest
    # Still without files and shards.
    index: Index
    layouts: LayoutCache
    transfer: Transfer
    # The optimizers whose next `step()` must wait for the transfer.
    fenced: list[Optimizer]
    # The places that all ranks are known to see. The commit adds this one.
    shared: set[str]
    version: int
    # Merges the ranks' values, and compares the tensors that were still on their devices when the plan was made.
    settle: Callable[[Exchange, Index, str], tuple[Index, list[str]]]
    # Raises if what has been read is not to be committed.
    check: Callable[[], None] = lambda: None


class _AfterDraft:
    """A store that calls `prepare` before it takes a file. Any thread may call it."""

    def __init__(self, store: Writable, prepare: Callable[[], None]) -> None:
        self._store, self._prepare = store, prepare

    def __getattr__(self, name: str) -> object:
        if name in ("create", "share"):
            self._prepare()
        return getattr(self._store, name)


class Job:
    """One save on one rank, from the call to the commit. `end` undoes as much as has been begun.

    The training thread has it until the snapshot is taken, and the save's own thread from then on.
    """

    def __init__(self, ranks: Ranks, place: Place, target: Target) -> None:
        self.started, self.place = time.perf_counter(), place
        # `ranks` holds the rendezvous store, which must last as long as the save.
        self._ranks, self.exchange = ranks, ranks.exchange("save")
        self.has_ended = threading.Event()
        # Once it has succeeded.
        self.stats: Stats | None = None
        self._target: Target | None = target
        # Done if the next save may begin while this one prunes.
        self.has_made_room: Pending[None] = Pending()
        self._has_begun = self._is_bucket = self._is_off = False
        self._preparing = threading.Lock()
        self._staged: Staged | None = None
        # The files to delete if the save fails.
        self._names: list[str] = []

    def begin(self, label: Label) -> tuple[str | None, Manifest, Earlier]:
        """On the leader: the checkpoint's folder and draft, and the checkpoint before it."""
        assert self._target is not None
        with self._preparing:
            if self._is_off:
                raise CheckpointError("This save is called off for a rescue.")
            self._has_begun = True
        return *self._target.begin(label), self._target.previous()

    def call_off(self, seconds: float) -> bool:
        """On any thread: whether this save has no more use for the target, after a wait of up to `seconds`."""
        with self._preparing:
            self._is_off = True
        return not self._has_begun or self.has_ended.wait(seconds)

    def drafted(self, store: Writable) -> Writable:
        """`store`, for the writers of data. In a bucket their first file waits for the draft, and training does not."""
        self._is_bucket = isinstance(store, Committable) and not store.has_lock
        return cast(Writable, _AfterDraft(store, self._prepare)) if self._is_bucket else store

    def _prepare(self) -> None:
        with self._preparing:
            if self._target and self._has_begun:
                self._target.prepare()

    def take_snapshot(self, staged: Staged) -> None:
        """Training may go on after this."""
        self._staged, self._names = staged, list(staged.transfer.names)
        staged.transfer.copy_eager()
        fence.hold(staged.fenced, staged.transfer)

    def write(self, staged: Staged) -> Manifest:
        exchange, attempt = self.exchange, staged.draft.attempt
        # Background work would take cores from the ranks of this node that are still inside `save`.
        exchange.let_others_catch_up()
        files, shards = staged.transfer.finish()
        staged.check()
        self._prepare()
        found, per_rank = staged.settle(exchange, staged.index, attempt)
        found = msgspec.structs.replace(found, files=files, shards=shards)
        data = index.encode(staged.layouts.conclude(found, staged.store, attempt, exchange.rank))
        _check_limits(found, len(data))
        name = manifest.index_name(attempt, exchange.rank)
        self._names.append(name)
        staged.store.put(name, data)
        staged.store.sync()
        # From here on the leader may commit, whatever this rank hears of it.
        self._names = []
        size = len(data) + sum(file.size for file in files)
        shared = sum(files[number].size for number in staged.transfer.shared_files())
        written = Written(manifest.seal(data), size, staged.transfer.has_nan, per_rank, staged.version, shared)
        return exchange.ask(written, partial(self._commit, staged), (Written, Manifest))

    def _commit(self, staged: Staged, written: list[Written]) -> Manifest:
        assert self._target is not None
        if self.exchange.size > 1 and staged.place not in staged.shared:
            _check_shared(staged.store, staged.draft.attempt, self.exchange.members)
            staged.shared.add(staged.place)
        committed = self._target.commit(complete(staged.draft, written))
        return committed if len(written) <= _MOST_SEALS else msgspec.structs.replace(committed, indexes=[])

    def end(self, error: BaseException | None) -> None:
        try:
            self._end(error)
        finally:
            self.has_ended.set()

    def _end(self, error: BaseException | None) -> None:
        # The target holds the lock, which a dropped Checkpointer must have let go by the time the save is done.
        target, self._target = self._target if self._has_begun else None, None
        if staged := self._staged:
            if error:
                staged.transfer.threads.fail(error)
            staged.transfer.close()
            fence.lift(staged.fenced, staged.transfer)
        if error is None:
            # The checkpoint stands whatever happens now. Ranks wait so that they all see the pruned root.
            if target:
                target.end(self._make_room)
            self._make_room()
            with suppress(RankError):
                self.exchange.ask(None, lambda _: None)
            self.exchange.leave()
            return
        if staged and self._names:
            with suppress(CheckpointError):
                staged.store.delete(self._names)
        self.exchange.leave(error)
        if target:
            target.end()

    def _make_room(self) -> None:
        """Training does not wait for a bucket's deletions. On a disk, the next save may need the space."""
        if self._is_bucket and not self.has_made_room.done():
            self.has_ended.set()
            self.has_made_room.set_result(None)


def _check_limits(found: Index, size: int) -> None:
    if (largest := max([size, *(file.header.size for file in found.files)])) > METADATA_LIMIT:
        raise UnsupportedError(
            f"This checkpoint could not be read back: an index or a header would have {log.size_text(largest)}, over "
            f"the limit of {log.size_text(METADATA_LIMIT)}. Rank 0's index holds the plain values of all ranks. "
            "Put large data in tensors or arrays."
        )


def _check_shared(store: Readable, attempt: str, members: Sequence[int]) -> None:
    listed, unseen = set(store.list().files), []
    for rank, member in enumerate(members):
        if (name := manifest.index_name(attempt, rank)) not in listed:
            # A network file system's listing may lag behind its files.
            try:
                store.open(name).close()
            except NotFoundError:
                unseen.append(member)
    if unseen:
        raise StorageError(
            f"The root of {store.location} is not shared: the files of {log.ranks(unseen)} cannot be seen "
            "from rank 0. Save to a file system that all nodes mount."
        )
