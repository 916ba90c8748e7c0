"""The save pipeline: leaves, plan, stage, then in the background hash, write, agree and commit."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from tensorkeep.devices.arena import BLOCK, Arena
from tensorkeep.engine.write import agree, layout, lossy
from tensorkeep.engine.write.job import Earlier, Job, Staged
from tensorkeep.engine.write.layout_cache import LayoutCache
from tensorkeep.engine.write.stats import Stats
from tensorkeep.engine.write.transfer import Transfer
from tensorkeep.errors import RankError
from tensorkeep.format.index import Index
from tensorkeep.format.manifest import Label, Manifest
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.runtime import collector, log
from tensorkeep.runtime.threads import cores
from tensorkeep.state.capture import Overlap, Snapshot, capture
from tensorkeep.state.leaf_cache import LeafCache
from tensorkeep.storage.store import Readable, writable

# The leader's word on a save: its place, folder and draft, the checkpoint before it, and `codecs`.
_Opening = tuple[str, str | None, Manifest, Earlier, dict[str, str]]
_STREAMING_LIMIT = 12 * BLOCK
_WORTH_A_MENTION = 0.001


@dataclass(frozen=True)
class SaveOptions:
    overlap: Overlap = "optimizer"
    rng: bool = False
    staging_limit: int | float | None = None
    compress: bool = False
    reuse: bool = True
    codecs: Mapping[str, str] | None = None
    # Gives optimizers that are not in the state, though their moments may be.
    unnamed: Callable[[], list[Any]] = list

    def __post_init__(self) -> None:
        if self.overlap not in ("none", "optimizer", "all"):
            raise ValueError(f'overlap is "none", "optimizer" or "all", not {self.overlap!r}')
        limit = self.staging_limit
        if limit is not None and (type(limit) not in (int, float) or not 0 < limit < 2**63):
            raise ValueError(f"staging_limit is a positive number of bytes, such as 2 * 2**30, not {limit!r}")
        for name in ("compress", "reuse"):
            if getattr(self, name) not in (True, False):
                raise ValueError(f"{name} is True or False, not {getattr(self, name)!r}")
        if self.codecs is not None:
            lossy.check(self.codecs)
            object.__setattr__(self, "codecs", dict(self.codecs))

    def streaming(self) -> "SaveOptions":
        """For a save that blocks anyway: it needs no snapshot, only enough memory to keep the store busy."""
        limit = min(self.staging_limit or _STREAMING_LIMIT, _STREAMING_LIMIT)
        return replace(self, overlap="none", staging_limit=limit)


class Saver:
    """The staging memory of one save at a time, and what that save can leave to the next: its leaves, plan and layout.

    The training thread calls `stage`, and the save's own thread what that returns.
    """

    def __init__(self, options: SaveOptions, arena: Arena | None = None) -> None:
        self.options = options
        self.arena = arena or Arena(options.staging_limit)
        # What the last save took from training, in seconds.
        self.cost: float | None = None
        self._leaves = LeafCache()
        self._agreement = agree.Agreement()
        self._layouts = LayoutCache(self.arena.block, options.compress, options.reuse)
        # The places that all ranks are known to see.
        self._shared: set[str] = set()
        self._has_ended = threading.Event()
        self._has_ended.set()

    @property
    def is_busy(self) -> bool:
        return not self._has_ended.is_set()

    def stage(
        self, job: Job, state: Mapping[Any, Any] | Snapshot, label: Label
    ) -> Callable[[], tuple[Readable, Manifest]]:
        """Take the snapshot. Returns the rest of the save, which ends `job` and gives the committed checkpoint."""
        self._has_ended = job.has_ended
        with collector.paused():
            unnamed = self.options.unnamed()
            if not isinstance(state, Snapshot):
                state = capture(state, self.options.overlap, self.options.rng, self._leaves, unnamed)
            staged = self._plan(job, state, label)
            if unnamed:
                # The caller has not chosen an `overlap`, and may not know of it.
                staged.transfer.take_samples()
            # It holds temporaries, which a device needs back as soon as they are copied.
            del state
            job.take_snapshot(staged)
        return partial(self._finish, job, staged, time.perf_counter() - job.started)

    def _plan(self, job: Job, snapshot: Snapshot, label: Label) -> Staged:
        exchange, place, layouts = job.exchange, job.place, self._layouts

        def begin(notes: list[Any]) -> _Opening:
            _check_same(notes, exchange)
            return place.spelling, *job.begin(label), dict(self.options.codecs or {})

        (spelling, folder, draft, earlier, wanted), catalog = self._agreement.plan(
            exchange, snapshot.leaves, [label.step, label.tag], begin, _Opening
        )
        root = place.of_leader(spelling)
        store = writable(root.child(folder) if folder else root)
        codecs = layouts.codecs(wanted, catalog, snapshot.values)
        parts, tensors, own = layout.share(snapshot.leaves, catalog, exchange.rank, codecs)
        layouts.arrange(parts, earlier and (root.child(earlier[0]) if earlier[0] else root, earlier[1]), exchange.rank)
        names = layouts.layout.names(draft.attempt, exchange.rank)
        drafted = job.drafted(store)
        transfer = Transfer(layouts.layout, tensors, self.arena, drafted, names, layouts.reuse, layouts.frozen)
        index = Index([], [], snapshot.values, own, snapshot.generators, given=snapshot.given, notes=snapshot.notes)
        if exchange.rank == 0:
            index = msgspec.structs.replace(index, catalog=catalog, codecs=codecs, lost=list(snapshot.lost))
        fenced = snapshot.fenced if any(part.deferred for part in parts) else []
        shared, settle = self._shared, self._agreement.settle
        return Staged(
            spelling,
            store,
            draft,
            index,
            layouts,
            transfer,
            fenced,
            shared,
            snapshot.version,
            settle,
            check=snapshot.check,
        )

    def _finish(self, job: Job, staged: Staged, blocked: float) -> tuple[Readable, Manifest]:
        location, transfer = staged.store.location, staged.transfer
        try:
            committed = job.write(staged)
            durable = time.perf_counter() - job.started
        except BaseException as error:
            log.logger.error("Saving %s failed: %s", location, error)
            with suppress(Warning):
                job.end(error)
            raise
        # The checkpoint stands, so not even a filter that turns warnings into errors may fail the save.
        with suppress(Warning):
            job.end(None)
        stalled, written = transfer.waited + transfer.stalled, committed.written or 0
        job.stats = Stats(blocked=blocked, stalled=stalled, durable=durable, size=committed.size, written=written)
        self.cost = blocked + stalled + (transfer.threads.cpu_time + time.thread_time()) / cores()
        with suppress(Warning):
            log.logger.info(
                "Saved %s: %s, blocked %.1f ms%s, durable after %.2f s",
                *(location, log.size_text(committed.size), blocked * 1e3),
                *(f", stalled {stalled * 1e3:.1f} ms" if stalled >= _WORTH_A_MENTION else "", durable),
            )
            if committed.nan:
                log.warn(
                    f"{location} has NaN in its parameters. The newest checkpoint without NaN is kept, and is the "
                    "one that restore() takes."
                )
        return staged.store, committed


def _check_same(notes: list[Any], exchange: Exchange) -> None:
    odd = [rank for rank, note in enumerate(notes) if note != notes[0]]
    if odd:
        calls = [
            f"rank {exchange.members[rank]} step {notes[rank][0]}" + f" tag {notes[rank][1]!r}" * bool(notes[rank][1])
            for rank in (0, *odd)
        ]
        raise RankError(f"Every rank must save the same step and tag, but they passed: {log.some(calls)}.")
