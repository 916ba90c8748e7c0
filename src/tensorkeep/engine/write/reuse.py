"""Files whose tensors have not changed since the last checkpoint are shared with it, not written again.

A file is shared only if all of its checksums are equal. Candidates are parameters that are frozen, have no optimizer in
the state or have never had a gradient, and buffers and plain tensors of 64 KiB or more. Those that do change are moved
out of the shared file, which costs two more full writes. On S3 a file is checked again only if its ETag has changed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from dataclasses import dataclass, field

from tensorkeep.engine.write.layout import WORTH_A_FILE, Layout
from tensorkeep.engine.write.sinks import SharedSink
from tensorkeep.errors import CheckpointError
from tensorkeep.format import dtypes, index, manifest
from tensorkeep.format.index import CHECKSUM_SIZE, Index, Shard
from tensorkeep.format.manifest import METADATA_LIMIT
from tensorkeep.runtime import log
from tensorkeep.runtime.caching import cached_property
from tensorkeep.storage import verified
from tensorkeep.storage.store import Readable, Writable


@dataclass(frozen=True)
class Previous:
    """This rank's part of an earlier checkpoint."""

    store: Readable
    attempt: str
    rank: int
    index: Index
    # What it was written with, if this process wrote it.
    layout: Layout | None = None
    # By file: what the store stamped it with at a time when it was known to be good.
    stamps: dict[int, str | None] = field(default_factory=dict)


def recall(store: Readable, attempt: str, rank: int) -> Previous | None:
    """`None` if there is nothing to be had from that checkpoint, which is no reason to fail a save."""
    with suppress(CheckpointError):
        found = manifest.decode(store.get(manifest.NAME, METADATA_LIMIT), store.location)
        if found.attempt == attempt and rank < len(found.indexes):
            data = store.get(manifest.index_name(attempt, rank), METADATA_LIMIT)
            own = index.decode(data, found.indexes[rank], len(found.indexes), store.location)
            return Previous(store, attempt, rank, own)
    return None


def remember(store: Readable, attempt: str, rank: int, written: Index, layout: Layout) -> Previous:
    """The files of the checkpoint being written, with their stamps."""
    previous = Previous(store, attempt, rank, Index(written.files, written.shards, b""), layout)
    names = written.names(attempt, rank)
    for file in layout.steady:
        with suppress(CheckpointError), closing(store.open(names[file])) as reader:
            previous.stamps[file] = reader.stamp
    return previous


class Reuse:
    """One save's look at the previous checkpoint. Several threads may each try a file of their own."""

    def __init__(self, previous: Previous, layout: Layout) -> None:
        self._previous, self._layout = previous, layout

    @cached_property
    def _matches(self) -> dict[int, tuple[int, list[Shard]]]:
        """By file: the earlier file that has the same tensors in the same places, and its shards."""
        layout, old = self._layout, self._previous.index
        shards = _by_file(old.shards)
        if layout is self._previous.layout:
            return {file: (file, shards[file]) for file in layout.steady}
        known = {(file.header, *map(_form, shards[n])): (n, shards[n]) for n, file in enumerate(old.files)}
        matches = {}
        for file in layout.steady:
            form: list[Hashable] = [manifest.seal(layout.headers[file])]
            for extent in layout.extents[file]:
                part = layout.parts[extent.part]
                packing = (dtypes.NAMES[part.dtype], part.codec) if file in layout.packed else None
                form.append((part.name, part.box, extent.start, extent.stop, extent.chunk, packing))
            if match := known.get(tuple(form)):
                matches[file] = match
        return matches

    def try_file(
        self, file: int, checksums: Callable[[int], list[bytes]], store: Writable, name: str
    ) -> SharedSink | None:
        """Share `file` if it is unchanged. `checksums` gives a block's, extent by extent, and is asked in order."""
        if file not in self._matches:
            return None
        number, shards = self._matches[file]
        old = {extent.part: shard for extent, shard in zip(self._layout.extents[file], shards, strict=True)}
        for at, block in enumerate(self._layout.blocks):
            if block.file == file:
                for extent, found in zip(block.extents, checksums(at), strict=True):
                    shard = old[extent.part]
                    if not shard.checksums.startswith(
                        found, shard.number(max(extent.start, block.start)) * CHECKSUM_SIZE
                    ):
                        return None
        if not self._share(number, store, name):
            return None
        return SharedSink((self._previous.index.files[number], [shard.packing for shard in shards]))

    def _share(self, number: int, store: Writable, name: str) -> bool:
        previous = self._previous
        old = previous.index.names(previous.attempt, previous.rank)[number]
        # Sharing comes first, so that a store that cannot do it is not read in vain.
        if not store.share(name, previous.store, old):
            return False
        with suppress(CheckpointError):
            if stamp := previous.stamps.get(number):
                with closing(previous.store.open(old)) as reader:
                    if reader.stamp == stamp:
                        return True
            with closing(store.open(name)) as reader:
                if verified.is_intact(reader, previous.index.pieces(number), store.threads):
                    return True
            log.logger.warning(
                "%s/%s is damaged, so this save writes its tensors again. Run `tensorkeep verify` on the root to "
                "see which checkpoints share the damage.",
                *(previous.store.location, old),
            )
        store.delete([name])
        return False

    def volatile(self, shards: list[Shard]) -> set[str]:
        """The tensors whose change has kept a file that is otherwise as it was from being shared."""
        new, found = _by_file(shards), set[str]()
        for file, (_, old) in self._matches.items():
            changed = {was.name for was, now in zip(old, new[file], strict=True) if was.checksums != now.checksums}
            if sum(shard.stop - shard.start for shard in old if shard.name not in changed) >= WORTH_A_FILE:
                found |= changed
        return found


def _by_file(shards: list[Shard]) -> dict[int, list[Shard]]:
    found = defaultdict(list)
    for shard in shards:
        found[shard.file].append(shard)
    return found


def _form(shard: Shard) -> Hashable:
    packing = shard.packing and (shard.packing.dtype, shard.packing.codec)
    return shard.name, shard.box, shard.start, shard.stop, shard.chunk, packing
