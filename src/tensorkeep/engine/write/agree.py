"""The exchanges of a save: who writes what, before it, and all ranks' values as one tree, after it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import msgspec
import torch

from tensorkeep.engine.write import outline
from tensorkeep.engine.write.outline import Outline, digest
from tensorkeep.engine.write.plan import Planner
from tensorkeep.format import merge, values
from tensorkeep.format.boxes import Shape
from tensorkeep.format.index import Catalog, Index
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.state import sharded
from tensorkeep.state.leaves import Leaf

Reply = TypeVar("Reply")

# By digest: the rank that is to send it.
Senders = dict[bytes, int]
# By name and rank: the sizes of uneven shards, from which their offsets follow.
_Sizes = dict[str, dict[int, Shape]]


class Pool:
    """Brings every rank's parts to the leader, each distinct part once, and none that it had last time.

    A rank that has once been asked for a part sends it unasked whenever it changes, which saves the second round.
    """

    def __init__(self) -> None:
        self._known: dict[bytes, bytes] = {}
        self._digests: list[list[bytes]] = []
        # This rank's: a bit for each part that it has been asked for, and its keys of last time.
        self._asked = 0
        self._keys: list[bytes] = []

    def choose(self, digests: list[list[bytes]]) -> Senders:
        self._digests = digests
        first = {key: rank for rank in reversed(range(len(digests))) for key in digests[rank]}
        self._known = {key: part for key, part in self._known.items() if key in first}
        return {key: rank for key, rank in first.items() if key not in self._known}

    def collect(self, sent: list[dict[bytes, bytes]]) -> list[list[bytes]]:
        for parts in sent:
            self._known |= parts
        return [[self._known[key] for key in keys] for keys in self._digests]

    def ask(
        self,
        exchange: Exchange,
        parts: Sequence[tuple[bytes, bytes]],
        note: Any,
        decide: Callable[[list[Any], list[list[bytes]]], Reply],
        kind: Any,
    ) -> Reply:
        """Like `Exchange.ask`, for a small `note` and up to eight large `parts`, each under a key that stands for it.

        Of several parts with one key, the lowest rank's counts.
        """
        notes: list[Any] = []

        def choose(messages: list[tuple[Any, list[bytes], dict[bytes, bytes]]]) -> tuple[bytes, Reply | None]:
            notes.extend(note for note, _, _ in messages)
            wanted = bytearray(len(messages))
            for key, rank in self.choose([keys for _, keys, _ in messages]).items():
                if key in (sent := messages[rank][2]):
                    self._known[key] = sent[key]
                else:
                    wanted[rank] |= 1 << self._digests[rank].index(key)
            return (bytes(wanted), None) if any(wanted) else (b"", decide(notes, self.collect([])))

        def chosen(bits: int) -> dict[bytes, bytes]:
            return {key: part for at, (key, part) in enumerate(parts) if bits >> at & 1}

        unasked = (
            {k: p for k, p in chosen(self._asked).items() if k not in self._keys} if exchange.rank else dict(parts)
        )
        self._keys = [key for key, _ in parts]
        wanted, reply = exchange.ask((note, self._keys, unasked), choose, (Any, tuple[bytes, kind | None]))
        if not wanted:
            return cast(Reply, reply)
        self._asked |= wanted[exchange.rank]
        return exchange.ask(chosen(wanted[exchange.rank]), lambda sent: decide(notes, self.collect(sent)), (Any, kind))


class Agreement:
    """One rank's side of the planning, over the saves of a run.

    The training thread calls `plan`, and then the save's thread calls `settle`. Never both at once.
    """

    def __init__(self) -> None:
        self._pool, self._late_pool, self._planner = Pool(), Pool(), Planner(())
        self._catalog: Catalog | None = None
        self._version = 0
        # Gives this rank's whole outline, if the last plan was made before some rank had all of its own.
        self._complete: Callable[[], Outline] | None = None

    def plan(
        self, exchange: Exchange, leaves: list[Leaf], note: Any, begin: Callable[[list[Any]], Reply], kind: Any
    ) -> tuple[Reply, Catalog]:
        """The plan, and what the leader's `begin` makes of all ranks' notes once the plan stands."""

        def decide(notes: list[Any], parts: list[list[bytes]]) -> tuple[Any, _Sizes]:
            if sizes := sharded.sizes_by_path([uneven for *_, uneven in notes], exchange.members):
                return None, sizes
            self._planner.members = exchange.members
            catalog = self._planner.plan([Outline(*own) for own in parts])
            self._version += catalog is not self._catalog
            self._catalog = catalog
            is_known = all(version == self._version for version, *_ in notes)
            is_late = any(is_late for _, is_late, *_ in notes)
            return (begin([own[2] for own in notes]), self._version, None if is_known else catalog, is_late), {}

        first, complete = outline.begin(leaves, exchange.members, exchange.rank)
        uneven = {leaf.name: leaf.shards[0][0].size for leaf in leaves if leaf.split and leaf.split.is_uneven}
        message = self._version, bool(complete), note, uneven
        reply_kind = tuple[tuple[kind, int, Catalog | None, bool] | None, _Sizes]
        planned, sizes = self._pool.ask(exchange, _keyed(first), message, decide, reply_kind)
        if sizes:
            for leaf in leaves:
                if leaf.split and leaf.name in sizes:
                    leaf.shards = sharded.place_uneven(leaf.split, leaf.shape, leaf.shards, sizes[leaf.name], leaf.name)
                    leaf.split = None
            return self.plan(exchange, leaves, note, begin, kind)
        reply, self._version, catalog, is_late = planned
        self._complete = (complete or (lambda: first)) if is_late else None
        self._catalog = catalog or self._catalog
        assert self._catalog is not None
        return reply, self._catalog

    def settle(self, exchange: Exchange, index: Index, attempt: str) -> tuple[Index, list[str]]:
        """Merge the ranks' values, and compare what has come from the devices since the plan.

        Returns the index, in which tensors are no longer per rank if they are equal on all, and the paths at which
        this rank's values differ from the merged ones. Raises if replicas differ.
        """
        complete, self._complete = self._complete, None
        if exchange.size == 1:
            return index, []

        def decide(_: list[Any], parts: list[list[bytes]]) -> tuple[bytes, set[str]]:
            equal = self._planner.settle([Outline(*own[1:]) for own in parts]) if complete else set()
            return _merge([own[0] for own in parts]), equal

        own, replace = _decode(index.values), msgspec.structs.replace
        # Values with one outline add nothing to each other, but those of the last save are of no use.
        parts = [(digest(attempt.encode() + merge.encode(merge.outline(own))), index.values)]
        parts += _keyed(complete()) if complete else []
        merged, equal = self._late_pool.ask(exchange, parts, None, decide, tuple[bytes, set[str]])
        if equal:
            if catalog := index.catalog:
                tensors = [replace(t, per_rank=False) if t.name in equal else t for t in catalog.tensors]
                catalog = replace(catalog, tensors=tensors)
            index = replace(index, catalog=catalog, own=[tensor for tensor in index.own if tensor.name not in equal])
        if merged == index.values:
            return index, []
        return index if exchange.rank else replace(index, merged=merged), list(merge.differences(own, _decode(merged)))


def _keyed(parts: Outline) -> list[tuple[bytes, bytes]]:
    return [(digest(part), part) for part in parts]


def _merge(encoded: list[bytes]) -> bytes:
    first, *others = dict.fromkeys(encoded)
    merged = _decode(first) if others else {}
    for other in others:
        merged = merge.merge(merged, _decode(other))
    return merge.encode(merged) if others else first


def _decode(encoded: bytes) -> Tree:
    # Only the names of tensors matter here.
    decoded: Tree = values.decode(encoded, lambda name: Stored(name, torch.uint8, ()), "a rank's message")
    return decoded
