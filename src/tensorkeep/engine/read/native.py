"""One of our checkpoints as a source. It opens only the indexes and files that a read needs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkeep.devices import generators
from tensorkeep.engine.read import spans
from tensorkeep.engine.read.metadata import Metadata
from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.format import boxes, codecs, dtypes, index, tree, values
from tensorkeep.format.boxes import Box
from tensorkeep.format.index import Shard, Tensor
from tensorkeep.format.manifest import Manifest
from tensorkeep.format.notes import Notes
from tensorkeep.format.notes import decode as decode_notes
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.runtime.caching import cached_property
from tensorkeep.storage.store import Readable


class NativeSource:
    """A committed checkpoint in tensorkeep's own format. One thread plans and reads at a time."""

    def __init__(self, store: Readable, described: Manifest) -> None:
        self.location, self.ranks, self.per_rank = store.location, len(described.indexes), described.per_rank
        self.store, self.attempt, self.is_standalone = store, described.attempt, described.standalone
        self.metadata = Metadata(store, described)
        self._span = store.request

    def _writers(self, stored: Stored, box: Box) -> Sequence[int]:
        return self.metadata.catalog.writers(self._tensors[stored.name], box) if stored.rank is None else [stored.rank]

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.metadata.catalog.tensors}

    @property
    def lost(self) -> list[int]:
        """The ranks of the run that have no index, since they were dead when it was rescued."""
        lost = self.metadata.index(0).lost
        if lost != sorted(set(lost)) or (lost and lost[-1] >= self.ranks + len(lost)):
            raise CorruptError(f"{self.location} is damaged: its lost ranks are none of the run's")
        return lost

    def tree(self, rank: int | None = None) -> Tree:
        found = self.metadata.index(rank or 0)
        own = {} if rank is None else {tensor.name: tensor for tensor in found.own}
        lossy = self.metadata.index(0).codecs

        def handle(name: str) -> Stored:
            tensor = own.get(name) or self._tensors[name]
            writer = tensor.writers if tensor.per_rank and isinstance(tensor.writers, int) else None
            return Stored(name, dtypes.named(tensor.dtype), tensor.shape, writer, lossy.get(name))

        return self._decode((found.merged if rank is None else None) or found.values, rank or 0, handle)

    def generators(self, rank: int) -> dict[str, Any] | None:
        if (data := self.metadata.index(rank).generators) is None:
            return None
        states = self._decode(data, rank, dict[str, Any]().__getitem__)
        generators.check(states, self.location)
        return states

    def given(self, rank: int) -> Tree:
        data = self.metadata.index(rank).given
        return {} if data is None else self._decode(data, rank, dict[str, Any]().__getitem__)

    def notes(self, rank: int) -> Notes:
        return decode_notes(self.metadata.index(rank).notes, self.metadata.where(self.metadata.index_name(rank)))

    def _decode(self, data: bytes, rank: int, handle: Callable[[str], Any]) -> Tree:
        where = self.metadata.where(self.metadata.index_name(rank))
        if not isinstance(decoded := values.decode(data, handle, where), dict):
            raise CorruptError(f"{where} is damaged: its values are no dict")
        return decoded

    def boxes_of(self, stored: Stored) -> list[Box]:
        """The shards in which a tensor is stored."""
        return [box for _, _, box in self._locate(stored, boxes.whole(stored.shape))] if stored.size else []

    def checksums(self, stored: Stored) -> tuple[tuple[Box, int, int, str | None, bytes], ...]:
        """For each shard of a tensor: its box, where its chunks are cut, its codec, and their stored checksums."""
        shards = [shard for _, shard, _ in self._locate(stored, boxes.whole(stored.shape))] if stored.size else []
        return tuple(
            (s.box, s.chunk, s.start % s.chunk, s.packing.codec if s.packing else None, (s.packing or s).checksums)
            for s in shards
        )

    def _locate(self, stored: Stored, box: Box, ranks: Sequence[int] | None = None) -> list[tuple[int, Shard, Box]]:
        """The shards that `box` touches, each with its rank and the overlap."""
        found = []
        for rank in self._writers(stored, box) if ranks is None else ranks:
            if not 0 <= rank < self.ranks:
                break
            for shard in self.metadata.shards(rank, stored.name):
                size = shard.box.size
                if not len(size) == len(shard.box.offset) == len(stored.shape) or (
                    math.prod(size) * stored.dtype.itemsize != shard.stop - shard.start
                ):
                    raise CorruptError(f"{self.location} is damaged: a shard of {stored.name} has another size")
                if shard.packing:
                    self._check_packing(shard, shard.packing, stored)
                if overlap := shard.box.overlap(box):
                    found.append((rank, shard, overlap))
        is_one_shard = len(found) == 1 and found[0][2] == box
        if not is_one_shard and not boxes.tile([overlap for _, _, overlap in found], box):
            raise CorruptError(f"{self.location} is damaged: its shards do not add up to {stored.name}")
        return found

    def _check_packing(self, shard: Shard, packing: index.Packing, stored: Stored) -> None:
        if packing.codec is not None and packing.codec not in codecs.CODECS:
            raise UnsupportedError(
                f"{self.location} has {stored.name} in the codec {packing.codec!r}. Upgrade tensorkeep."
            )
        is_misplaced = shard.start % stored.dtype.itemsize or (packing.codec and not stored.shape)
        if is_misplaced or packing.dtype != dtypes.NAMES[stored.dtype]:
            raise CorruptError(f"{self.location} is damaged: a packed shard of {stored.name} does not fit it")

    def check(self, stored: Stored) -> None:
        whole = boxes.whole(stored.shape)
        ranks = self._writers(stored, whole)
        if self.ranks > 1:
            self.metadata.fetch_ahead(stored.name, ranks)
        for rank, shard, _ in self._locate(stored, whole, ranks):
            self.metadata.check_file(self.metadata.file_name(rank, shard))

    def _damage(self, name: str, shard: Shard) -> CorruptError:
        return CorruptError(f"{self.metadata.where(name)} is damaged: {shard.name} has the wrong checksum")

    def plan(self, reads: Sequence[Read]) -> list[spans.Span]:
        # By file, and then by the shard's place in it.
        wanted: dict[str, dict[int, tuple[Shard, list[tuple[Read, Box]]]]] = defaultdict(dict)
        writers = [self._writers(read.stored, read.box) for read in reads]
        if self.ranks > 1:
            self.metadata.fetch((read.stored.name, ranks) for read, ranks in zip(reads, writers, strict=True))
        for read, ranks in zip(reads, writers, strict=True):
            for rank, shard, overlap in self._locate(read.stored, read.box, ranks):
                shards = wanted[self.metadata.file_name(rank, shard)]
                shards.setdefault(shard.start, (shard, []))[1].append((read, overlap))
        return [
            span
            for file, shards in wanted.items()
            for span in spans.join(file, itertools.starmap(spans.shard_read, shards.values()), self._span)
        ]

    def read(self, reads: Sequence[Read]) -> None:
        def on_damage(name: str, shard: Shard) -> None:
            raise self._damage(name, shard)

        # A store may find out only now that a file is gone.
        with self.metadata.requiring("a data file"):
            spans.read(self.plan(reads), self.metadata.open, on_damage, self.store.threads)

    def verify(self, progress: Callable[[int], None]) -> list[str]:
        """Check every byte. Returns a line for each piece of damage."""
        problems: dict[str, None] = {}

        @contextmanager
        def noting() -> Iterator[None]:
            try:
                yield
            except CorruptError as error:
                problems[str(error)] = None

        def note(name: str, shard: Shard) -> None:
            problems[str(self._damage(name, shard))] = None

        for rank in range(self.ranks):
            with noting():
                by_file = defaultdict(list)
                for shard in self.metadata.index(rank).shards:
                    whole = spans.ShardRead(shard, shard.start, shard.stop)
                    by_file[self.metadata.file_name(rank, shard)].append(whole)
                for name, wanted in by_file.items():
                    with noting():
                        self.metadata.check_file(name)
                        plan = spans.join(name, wanted, self._span)
                        spans.read(plan, self.metadata.open, note, self.store.threads, progress)
                self.tree(rank)
                self.generators(rank)
                self.given(rank)
                self.notes(rank)
        with noting():
            for _, leaf in () if problems else tree.leaves(self.tree()):
                for stored in tree.handles(leaf):
                    self._locate(stored, boxes.whole(stored.shape))
        return list(problems)
