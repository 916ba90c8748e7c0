"""The restore pipeline for one source: match, agree, read and verify, agree, hand over to the objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from tensorkeep import devices
from tensorkeep.devices import generators, memory
from tensorkeep.devices.device import Device
from tensorkeep.engine.read.native import NativeSource
from tensorkeep.engine.read.sharing import share_indexes
from tensorkeep.engine.read.source import Source
from tensorkeep.engine.read.survivors import Survivors
from tensorkeep.errors import CorruptError, MismatchError
from tensorkeep.format import paths
from tensorkeep.format.boxes import Shape
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Read
from tensorkeep.ranks.exchange import Exchange
from tensorkeep.runtime import collector, log
from tensorkeep.state import allocate, fence, overlap, sharded, streams
from tensorkeep.state.allocate import Allocator, MapLocation
from tensorkeep.state.hub.derived import Tensors
from tensorkeep.state.matching import Tie
from tensorkeep.state.report import Report
from tensorkeep.state.resizing import Resizing
from tensorkeep.state.restore_plan import RestorePlan
from tensorkeep.state.selection import Patterns, Rename, Selection

# Stands for the global generators in reports.
GENERATORS = "rng"

_Spare = dict[str, list[str]]
_Sizes = dict[str, dict[int, Shape]]


@dataclass(frozen=True)
class RestoreOptions:
    """The arguments of a restore, checked when it is made."""

    strict: bool = True
    only: Patterns = None
    skip: Patterns = None
    rename: Rename = None
    map_location: MapLocation = None
    rng: bool = False
    resize: Patterns = None
    # For a caller that matches names by rules of its own.
    view: Callable[[Source], Source] | None = None

    def __post_init__(self) -> None:
        for name in ("only", "skip", "resize"):
            # They are gone through once for each checkpoint that is tried.
            if isinstance(patterns := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(patterns))
        self.selection()
        Resizing(self.resize)
        allocate.device_of(self.map_location)

    def selection(self) -> Selection:
        return Selection(self.only, self.skip, self.rename)


class Restore:
    """One restore, on the calling thread. Each `run` tries one checkpoint.

    Damage on any rank is a `CorruptError` on all, after which the exchange can go on.
    """

    def __init__(self, state: dict[Any, Any], options: RestoreOptions, exchange: Exchange) -> None:
        self._state, self._options, self._exchange = state, options, exchange
        # Whether any attempt has begun to write to the live tensors, and how much the last one read.
        self.has_written = False
        self.size = 0
        self._devices: list[Device] = []
        # Why the attempts so far have failed.
        self.damage: list[str] = []
        # What the attempts so far may have written, by place.
        self._written: dict[Keys, Shape] = {}
        # What the ranks have told each other of their uneven shards.
        self._sizes: _Sizes = {}

    def run(self, open_source: Callable[[], Source], is_foreign: bool) -> Report:
        """`is_foreign` says that the names are another tool's, as they still are after an import."""
        with collector.paused():
            report, states = self._restore(open_source, is_foreign)
        if states is not None:
            generators.apply(states, accelerator=True, holding=self._devices)
        self._exchange.ask(None, lambda _: None)
        return report

    def _restore(self, open_source: Callable[[], Source], is_foreign: bool) -> tuple[Report, dict[str, Any] | None]:
        """Also returns the generators' states. All else is freed on return, before the collector can go through it."""
        options, exchange = self._options, self._exchange
        selection, device = options.selection(), allocate.device_of(options.map_location)
        with self._together():
            share_indexes(source := open_source(), exchange)
        with self._together():
            source = options.view(source) if options.view else source
            if lost := source.lost if isinstance(source, NativeSource) else []:
                source = Survivors(source, lost)
            plan = RestorePlan(
                self._state,
                source,
                selection,
                device,
                rank=exchange.rank,
                ranks=exchange.size,
                is_foreign=is_foreign,
                strict=options.strict,
                resize=options.resize,
                sizes=self._sizes,
                is_lost=exchange.rank in lost,
            )
            report = plan.report
            for tie in plan.ties:
                if not _holds(tie, plan.tensors):
                    report.problems[tie.paths[1]] = f"is tied to {tie.paths[0]}, but is stored with other values"
            for place, other in overlap.conflicts(plan.regions, plan.tensors.read):
                why = f"shares memory with {paths.join(other)}" if other != place else "has elements that share memory"
                report.problems[paths.join(place)] = f"{why}, but is stored with other values there"
            states = self._generators(source, selection, report, is_foreign) if options.rng else None
            if isinstance(source, Survivors):
                source.tell(report, GENERATORS if states else "ranks", plan.positions)
        if sizes := self._agree(plan):
            self._sizes |= sizes
            del plan
            return self._restore(open_source, is_foreign)
        if left := [paths.join(keys) for keys in plan.left_over(self._written)]:
            raise MismatchError(
                f"{source.location} has nothing to replace the damaged one's bytes in {log.some(left)}."
            )
        plan.check(source.location)
        self._written |= plan.shapes
        with self._together():
            self.size = sum(read.into.nbytes for read in plan.reads)
            self._devices = devices.holding(read.into for read in plan.reads)
            self._fill(plan.tensors, plan.reads, plan.written)
        plan.finish(source.location)
        return report, states

    @contextmanager
    def _together(self) -> Iterator[None]:
        damage = None
        try:
            yield
        except CorruptError as error:
            damage = str(error).encode(errors="replace").decode()
        exchange = self._exchange

        def decide(found: list[str | None]) -> str | None:
            first = next((rank for rank, text in enumerate(found) if text), None)
            if first is None or exchange.size == 1:
                return found[0]
            return f"{found[first]} (found by rank {exchange.members[first]})"

        if verdict := exchange.ask(damage, decide):
            self.damage.append(verdict)
            raise CorruptError(verdict)

    def _generators(
        self, source: Source, selection: Selection, report: Report, is_foreign: bool
    ) -> dict[str, Any] | None:
        if selection.excludes(GENERATORS):
            report.skipped += [GENERATORS] * (GENERATORS not in report.skipped)
            return None
        if is_foreign:
            report.inexact[GENERATORS] = "another tool's checkpoint does not bring the generators"
            return None
        rank = self._exchange.rank
        states = source.generators(rank if rank < source.ranks else 0)
        if states is None:
            if isinstance(source, NativeSource) and source.is_standalone:
                # A checkpoint that was patched by hand must not keep its run from resuming.
                report.inexact[GENERATORS] = "tk.save has written this checkpoint, and stores no generators"
            elif self._options.strict:
                report.problems[GENERATORS] = "the generators are not stored; pass rng=False to do without them"
            else:
                report.missing.append(GENERATORS)
            return None
        report.matched += not self._state or bool(selection.only)
        if source.ranks != self._exchange.size:
            report.inexact[GENERATORS] = f"saved on {source.ranks} ranks, restored on {self._exchange.size}"
        return states if rank < source.ranks else streams.derive(states, rank)

    def _agree(self, plan: RestorePlan) -> _Sizes:
        """What another rank wants, as a pipeline stage does, is not unexpected.

        Returns the sizes of uneven shards. If there are any, the state must be matched again with them.
        """

        def decide(reports: list[tuple[list[str], int, _Spare, Any]]) -> tuple[list[str], int, _Spare, _Sizes]:
            unwanted = set(reports[0][0]).intersection(*(other[0] for other in reports[1:]))
            spare: _Spare = {}
            for path, keys in (item for own in reports for item in own[2].items()):
                spare[path] = list(filter(set(keys).__contains__, spare.get(path, keys)))
            sizes = sharded.sizes_by_path([own[3] for own in reports], self._exchange.members)
            return [path for path in reports[0][0] if path in unwanted], sum(own[1] for own in reports), spare, sizes

        report = plan.report
        message = report.unexpected + report.skipped, report.matched, plan.spare, plan.uneven
        unwanted, report.matched, spare, sizes = self._exchange.ask(message, decide)
        everywhere = set(unwanted)
        report.unexpected = [path for path in report.unexpected if path in everywhere]
        if any(spare.values()) and not sizes:
            with self._together():
                plan.settle(spare)
        return sizes

    def _fill(self, source: Tensors, reads: list[Read], live: list[torch.Tensor]) -> None:
        # No rank writes before all have found that the checkpoint fits them.
        self._exchange.ask(None, lambda _: None)
        fence.wait_for_all()
        devices.synchronize(read.into for read in reads)
        self.has_written |= bool(live)
        torch.autograd.graph.increment_version(live)
        source.read(reads)


def _holds(tie: Tie, source: Tensors) -> bool:
    if tie.stored[0].shape != tie.stored[1].shape:
        return False
    for box in tie.boxes:
        prints = set()
        for stored in tie.stored:
            tensor = torch.empty(box.size, dtype=tie.stored[0].dtype, device="cpu")
            source.read([Read(stored, box, tensor)])
            prints.add(memory.fingerprint(tensor))
        if len(prints) > 1:
            return False
    return True


def load(source: Source, node: Any, device: torch.device) -> Any:
    """The value of `node`, which is a part of the source's tree."""
    with collector.paused():
        allocator = Allocator(source.check)
        value = allocator.value(node, device)
        # New tensors may lie in memory that queued work has yet to finish with.
        devices.synchronize(read.into for read in allocator.reads)
        source.read(allocator.reads)
        return value()
