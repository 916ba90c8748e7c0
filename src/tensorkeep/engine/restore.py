"""The restore pipeline for one source: match, agree, read and verify, agree, hand over to the objects."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from tensorkeep.engine import collector, cuda, memory
from tensorkeep.engine.meeting import Meeting
from tensorkeep.engine.source import Source
from tensorkeep.errors import CorruptError
from tensorkeep.format import merge, paths, tree
from tensorkeep.format.tree import Read, Tree
from tensorkeep.state import allocate, containers, fence, fsdp1, generators, streams
from tensorkeep.state.allocate import Allocator, MapLocation
from tensorkeep.state.fit.entries import Fit
from tensorkeep.state.fit.matching import DIFFERED, Finish, Matching, Tie
from tensorkeep.state.fit.report import Report
from tensorkeep.state.selection import Patterns, Rename, Selection
from tensorkeep.state.survey import Survey
from tensorkeep.state.wrappers import PerRank

# Stands for the global generators in reports.
GENERATORS = "rng"

# Brings another tool's names in line with the live objects.
Adapt = Callable[[Survey, Tree], Tree]


@dataclass(frozen=True)
class Wishes:
    strict: bool = True
    only: Patterns = None
    skip: Patterns = None
    rename: Rename = None
    map_location: MapLocation = None
    rng: bool = False

    def __post_init__(self) -> None:
        for name in ("only", "skip"):
            # They are gone through once for each checkpoint that is tried.
            if isinstance(patterns := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(patterns))
        self.selection()
        allocate.device_of(self.map_location)

    def selection(self) -> Selection:
        return Selection(self.only, self.skip, self.rename)


class Restore:
    """One attempt. Damage on any rank is a `CorruptError` on all, after which the meeting can go on."""

    def __init__(self, state: dict[Any, Any], wishes: Wishes, meeting: Meeting) -> None:
        self._state, self._wishes, self._meeting = state, wishes, meeting
        # Whether any attempt has begun to write to the live tensors, and how much the last one read.
        self.has_written = False
        self.size = 0

    def run(self, open_source: Callable[[], Source], adapt: Adapt | None = None) -> Report:
        with collector.paused():
            with self._together():
                source = open_source()
                matching, finish = self._match(source, adapt)
                states = self._generators(source, matching, is_foreign=adapt is not None)
            report = self._agree(matching.report)
            report.check(source.location, self._wishes.strict)
            with self._together():
                reads = matching.allocator.reads
                self.size = sum(read.into.nbytes for read in reads)
                self._fill(source, reads, matching.written)
            fsdp1.drop_gathered(entry for _, entry in matching.survey.entries)
            finish()
            # Freed now, or the collector would go through all of it first.
            vars(matching).clear()
            del source, matching, finish, reads
        if states is not None:
            generators.apply(states, accelerator=True)
        self._meeting.ask(None, lambda _: None)
        return report

    @contextmanager
    def _together(self) -> Iterator[None]:
        damage = None
        try:
            yield
        except CorruptError as error:
            damage = str(error).encode(errors="replace").decode()
        meeting = self._meeting

        def decide(found: list[str | None]) -> str | None:
            first = next((rank for rank, text in enumerate(found) if text), None)
            if first is None or meeting.size == 1:
                return found[0]
            return f"{found[first]} (found by rank {meeting.members[first]})"

        if verdict := meeting.ask(damage, decide):
            raise CorruptError(verdict)

    def _match(self, source: Source, adapt: Adapt | None) -> tuple[Matching, Finish]:
        selection, resized = self._wishes.selection(), source.ranks not in (1, self._meeting.size)
        stored, own = source.tree(), {}
        if source.ranks > 1 and not resized:
            own = source.tree(self._meeting.rank)
            stored = merge.merge(own, stored)
            own, _ = selection.apply(own)
        survey = Survey(self._state)
        stored, left_out = selection.apply(stored, partial(adapt, survey) if adapt else None)
        if source.ranks > 1:
            _unmix(self._state, stored, cache(lambda: selection.apply(source.tree(0))[0] if resized else own))
        device = allocate.device_of(self._wishes.map_location)
        matching = Matching(survey, selection, stored, own, Allocator(source.check), device, resized)
        report = matching.report
        report.skipped += left_out
        finish = Fit(matching).state(self._state)
        if self._wishes.rng and selection.excludes(GENERATORS):
            report.skipped.append(GENERATORS)
        report.skipped = list(dict.fromkeys(report.skipped))
        report.unused_patterns = selection.unused()
        for path in map(selection.renamed, source.per_rank if resized else ()):
            passed = (*report.skipped, *report.unexpected, *matching.loaders)
            if not any(paths.covers(above, path) for above in passed):
                report.inexact[path] = DIFFERED
        if lossy := {read.stored for read in matching.allocator.reads if read.stored.codec}:
            for keys, leaf in tree.leaves(stored):
                for part in lossy.intersection(tree.handles(leaf)):
                    report.inexact[paths.join(keys)] = f"went through the lossy codec {part.codec}"
        for tie in matching.ties:
            if not _holds(tie, source):
                report.problems[tie.paths[1]] = f"is tied to {tie.paths[0]}, but is stored with other values"
        return matching, finish

    def _generators(self, source: Source, matching: Matching, is_foreign: bool) -> dict[str, Any] | None:
        if not self._wishes.rng or matching.selection.excludes(GENERATORS):
            return None
        if is_foreign:
            matching.report.inexact[GENERATORS] = "another tool's checkpoint does not bring the generators"
            return None
        rank, report = self._meeting.rank, matching.report
        states = source.generators(rank if rank < source.ranks else 0)
        if states is None:
            if self._wishes.strict:
                report.problems[GENERATORS] = "the generators are not stored; pass rng=False to do without them"
            else:
                report.missing.append(GENERATORS)
            return None
        report.matched += not self._state or bool(matching.selection.only)
        if source.ranks != self._meeting.size:
            report.inexact[GENERATORS] = f"saved on {source.ranks} ranks, restored on {self._meeting.size}"
        return states if rank < source.ranks else streams.derive(states, rank)

    def _agree(self, report: Report) -> Report:
        """What another rank wants, as a pipeline stage does, is not unexpected."""

        def decide(reports: list[tuple[list[str], int]]) -> tuple[list[str], int]:
            unwanted = set(reports[0][0]).intersection(*(unexpected for unexpected, _ in reports[1:]))
            return [path for path in reports[0][0] if path in unwanted], sum(count for _, count in reports)

        unwanted, report.matched = self._meeting.ask((report.unexpected + report.skipped, report.matched), decide)
        everywhere = set(unwanted)
        report.unexpected = [path for path in report.unexpected if path in everywhere]
        return report

    def _fill(self, source: Source, reads: list[Read], live: list[torch.Tensor]) -> None:
        # No rank writes before all have found that the checkpoint fits them.
        self._meeting.ask(None, lambda _: None)
        fence.wait_for_all()
        cuda.settle(read.into for read in reads)
        self.has_written |= bool(live)
        torch.autograd.graph.increment_version(live)
        source.read(reads)
        cuda.settle(read.into for read in reads)


def _unmix(live: dict[Any, Any], stored: Tree, own: Callable[[], Any]) -> None:
    """Give each `PerRank` what one rank stored, without what only the others had."""

    def below(name: Any) -> Any:
        return node.get(name) if isinstance(node := own(), dict) else None

    for key, item in live.items():
        if isinstance(stored.get(name := containers.stored_key(key)), dict):
            if isinstance(item, PerRank) and (mine := below(name)) is not None:
                stored[name] = mine
            elif isinstance(item, dict):
                _unmix(item, stored[name], partial(below, name))


def _holds(tie: Tie, source: Source) -> bool:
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
        source.read(allocator.reads)
        cuda.settle(read.into for read in allocator.reads)
        return value()
