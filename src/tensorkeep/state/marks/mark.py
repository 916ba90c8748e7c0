"""A mark, and the making of one after each step."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import xxhash

from tensorkeep.data.generator_search import WatchedGenerators
from tensorkeep.devices import generators
from tensorkeep.devices.device import Device, Marker, wait_for
from tensorkeep.format.paths import Keys
from tensorkeep.state import megatron, stale
from tensorkeep.state.capture import Capture, Snapshot
from tensorkeep.state.leaf_cache import LeafCache
from tensorkeep.state.leaves import Role
from tensorkeep.state.marks import holding
from tensorkeep.state.marks.holding import Held, Holding
from tensorkeep.state.marks.steady import Steady
from tensorkeep.state.survey import Survey

_Holdings = list[tuple[Holding, Held]]

STEPPED = "an optimizer step has begun since maybe_save()"
# At so many first steps, and then at one in as many, the fence looks for what changes between steps.
_CLOSE_LOOKS = 16


class Mark:
    """The state at one call of `maybe_save`, for as long as the tensors that it refers to stay as they are.

    The training thread makes it and calls `note_step`. The other methods are for a thread on streams of its own, since
    training's may be stuck. They raise if the device has failed.
    """

    def __init__(
        self, snapshot: Snapshot, holdings: _Holdings, on: list[Device], rng: Any, holds: "Holds | None"
    ) -> None:
        self.devices, self.holds = on, holds
        self._snapshot, self._holdings = snapshot, holdings
        self._generators = rng
        self._settled = [device.mark_training() for device in on]
        # Where the next step begins on each device, once the host has come there, and what had changed by then.
        self._next_step: list[Marker] | None = None
        self._changed: list[str] = []

    @property
    def is_settled(self) -> bool:
        """Whether the devices have done all that came before it."""
        return all(has_passed() for has_passed in self._settled)

    @property
    def is_before_step(self) -> bool:
        """Whether the host has not begun the next step."""
        return self._next_step is None

    @property
    def is_overtaken(self) -> bool:
        """The host does not wait for a device, so it may be steps ahead of one that is stuck in a collective."""
        if self._next_step is None:
            return False
        is_queued = self._next_step and all(holding.is_on_streams for holding, _ in self._holdings)
        return not is_queued or any(has_passed() for has_passed in self._next_step)

    def note_step(self, *, looks_closely: bool) -> list[str]:
        """The next step is about to begin. Returns leaves that have changed before it: all, if it `looks_closely`."""
        # Should this be cut short, the mark counts as overtaken.
        self._next_step = []
        with suppress(RuntimeError):
            if looks_closely:
                self._changed = self._find_changes(may_wait=False, by_version=True)
            elif self.devices:
                self._changed = [name for found, held in self._holdings for name in found.written(held)]
            self._next_step = [device.mark_training() for device in self.devices]
        return self._changed

    def objection(self) -> str | None:
        """Why the tensors are not those of the mark. If there is no reason now, there has been none so far."""
        if not self.is_settled:
            return "the device has not finished the step"
        changed = self._changed or self._find_changes(may_wait=True, by_version=self.is_before_step)
        return STEPPED if self.is_overtaken else holding.describe(changed) if changed else None

    def _find_changes(self, *, may_wait: bool, by_version: bool) -> list[str]:
        changed = []
        for found, held in self._holdings:
            changed += found.moved() or found.altered(held, may_wait=may_wait)
            changed += found.written(held) if by_version else ()
        return changed

    def snapshot(self) -> Snapshot:
        """What it reads is right only if there is no `objection` afterwards."""
        leaves = [leaf for found, held in self._holdings for leaf in found.leaves_of(held)]
        return self._snapshot.complete(leaves, self._generators)


class _Walk(Capture):
    """A capture that takes the steady entries as they were found."""

    def __init__(self, survey: Survey, cache: LeafCache, steady: Steady) -> None:
        super().__init__(survey, "none", cache)
        first, self._stored = steady.walk, steady.stored
        self.leaves, self.version = first.leaves.following(), first.version
        self.given, self.notes = dict(first.given), dict(first.notes)

    def visit(self, value: Any, keys: Keys) -> Any:
        stored = self._stored.get((id(value), keys))
        return stored() if stored else super().visit(value, keys)


class Marking:
    """What the marks of one run have in common. Only the training thread uses it."""

    def __init__(self, rng: bool) -> None:
        self._rng, self._cache = WatchedGenerators(generators.global_generators()) if rng else None, LeafCache()
        self._steady: tuple[Steady, Holding] | None = None
        # The leaves that have been seen to change between steps, and that are copied from then on.
        self._restless: set[str] = set()
        self._steps = 0
        self._latest: list[Holding] = []
        self._names: list[Any] = []
        self._holds: Holds | None = None

    def mark(self, state: Mapping[Any, Any], *, has_peers: bool) -> Mark:
        self._cache.begin()
        survey = Survey(state := megatron.as_entries(state))
        if not (self._steady and self._steady[0].holds(survey)):
            self._steady = None
            stale.warn(survey)
            leaves = (steady := Steady(survey)).walk.leaves
            self._steady = steady, Holding(leaves.sources(), leaves.buffers, self._restless, holding.COPY_LIMIT)
        steady, kept = self._steady
        walk = _Walk(survey, self._cache, steady)
        try:
            snapshot = walk.snapshot(state, steady.encoder)
        finally:
            others = walk.leaves.cut(len(kept.leaves))
        rest = Holding(others, walk.leaves.buffers, self._restless, kept.room)
        on = list(dict.fromkeys(kept.devices + rest.devices))
        self._latest, holdings = [kept, rest], [(kept, kept.take()), (rest, rest.take())]
        if has_peers and (names := [*state, kept.names, rest.names]) != self._names:
            self._names, self._holds = names, Holds(list(state), holdings, on)
        rng = self._rng and self._rng.read() | generators.of_devices(on)
        return Mark(snapshot, holdings, on, rng, self._holds)

    def note_step(self, mark: Mark) -> None:
        """The step after the latest mark begins. What has changed since is copied from now on, if it all fits."""
        self._steps += 1
        changed = {*mark.note_step(looks_closely=self._steps <= _CLOSE_LOOKS or self._steps % _CLOSE_LOOKS == 0)}
        if changed and self._latest and sum(found.size_of(changed) for found in self._latest) <= self._latest[-1].room:
            self._restless |= changed
            self._steady = None

    def forget(self) -> None:
        """Let go of all tensors."""
        self._steady, self._latest, self._names, self._holds = None, [], [], None


class Holds:
    """What a rank holds, as of the first mark with these leaves. Any thread may ask."""

    def __init__(self, entries: list[Any], holdings: _Holdings, on: list[Device]) -> None:
        self._entries, self._holdings = entries, holdings
        self._settled = [device.mark_training() for device in on]
        self._lock, self._digest = threading.Lock(), b""

    def digest(self) -> bytes:
        """Equal on ranks that can stand in for each other, and empty if no other can. It waits for the devices."""
        with self._lock:
            leaves = [leaf for found, _ in self._holdings for leaf in found.leaves]
            if self._holdings and not any(leaf.role is Role.PER_RANK for leaf in leaves):
                wait_for(self._settled)
                names = sorted(map(repr, self._entries)), sorted(leaf.name for leaf in leaves)
                samples = [sample for found, held in self._holdings for sample in found.common(held)]
                self._digest = xxhash.xxh3_128_digest(b"".join([ascii(names).encode(), *samples]))
            self._holdings = []
            return self._digest
