"""One schedule: who does what, and whether what was acknowledged is still there afterwards."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torture.harness.rows import Outcome, Trial
from torture.writers import actors
from torture.writers.scheduler import Event, Hang, Scheduler
from torture.writers.sites import Site

_WRITERS = ("writer-a", "writer-b")
_ARCHIVED = 900


@dataclass
class Save:
    """Its mark is in its weights. Times are positions in the log."""

    node: str
    step: int
    tag: str | None = None
    began: float = math.inf
    ended: float = math.inf
    is_acknowledged: bool = False


class Scenario:
    def __init__(self, chance: random.Random, site: Site, scheduler: Scheduler, seen: Counter[str]) -> None:
        self._chance, self._site, self._scheduler, self._seen = chance, site, scheduler, seen
        self._name, self._keep = next(site.names), chance.choice([1, 1, 1, 2])
        # Another root has one checkpoint that is older than any here.
        self._saves = {_ARCHIVED: Save("archive", _ARCHIVED, began=-1, ended=-1)}
        self._log: list[Event] = []
        self._pids: dict[str, int] = {}

    def play(self, by_saves: bool) -> Trial:
        try:
            trial = next(self._findings(by_saves), Trial(Outcome.RIGHT))
        except Hang as error:
            trial = Trial(Outcome.HANG, str(error))
        self._site.clear()
        self._seen["operations"] += sum(event.kind == "does" for event in self._log)
        return trial if trial else Trial(trial.outcome, f"{trial.story}\n{self._story()}")

    def _run(self, tasks: dict[str, tuple[Any, ...]], kills: int = 0, by_saves: bool = False) -> list[Event]:
        self._site.start(self._scheduler)
        self._pids = {name: node.process.pid for name, node in self._scheduler.nodes.items()}
        placed = {node: (task, f"{self._site.tops[node]}/{self._name}", *rest) for node, (task, *rest) in tasks.items()}
        events = self._scheduler.run(placed, self._chance, kills=kills, by_saves=by_saves)
        called: dict[str, Save] = {}
        for time, event in enumerate(events, len(self._log)):
            # Until its node has had a turn, a save cannot have seen or changed anything.
            if event.node in called:
                called.pop(event.node).began = time - 0.5
            if event.kind == "saving":
                called[event.node] = self._saves[event.value]
            elif event.kind in ("acknowledged", "ended", "killed"):
                for save in self._saves.values():
                    if save.node == event.node and save.began < time < save.ended:
                        save.ended, save.is_acknowledged = time, event.kind == "acknowledged"
        self._log += events
        return events

    def _writer(self, node: str, steps: list[int], may_tag: bool = False) -> tuple[Any, ...]:
        saves = []
        for step in steps:
            mark, tag = len(self._saves), "tagged" if may_tag and self._chance.random() < 0.1 else None
            self._saves[mark] = Save(node, step, tag)
            saves.append((mark, step, tag))
        return actors.writer, self._keep, saves

    def _cast(self) -> dict[str, tuple[Any, ...]]:
        """Steps overlap, as after a requeue, and some are saved again."""
        chance, tasks = self._chance, {}
        for node in _WRITERS[: chance.choice([1, 2, 2, 2])]:
            steps = [chance.randint(1, 5) for _ in range(chance.randint(1, 3))]
            tasks[node] = self._writer(node, steps if chance.random() < 0.5 else sorted(steps), may_tag=True)
        if len(tasks) == 1 or chance.random() < 0.5:
            tasks["pruner"] = actors.command, ["prune", "ROOT", "--keep", str(chance.choice([1, 1, 5]))]
        if (choice := chance.random()) < 0.15:
            tasks["copier"] = actors.command, ["copy", str(self._site.scratch / "archive"), "ROOT"]
        elif choice < 0.3:
            self._saves[mark := len(self._saves)] = Save("copier", 9000)
            tasks["copier"] = actors.saver, mark, 9000
        if chance.random() < 0.5:
            tasks["reader"] = actors.reader, 2
        return tasks

    def _findings(self, by_saves: bool) -> Iterator[Trial]:
        if not (archive := self._site.scratch / "archive").exists():
            self._site.start(self._scheduler)
            self._scheduler.run(
                {"copier": (actors.writer, str(archive), 1, [(_ARCHIVED, _ARCHIVED, None)])}, random.Random(0)
            )
        # An earlier job, which kept all of its checkpoints.
        _, _, earlier = self._writer("reader", [1, 2][: self._chance.randint(1, 2)])
        yield from self._failures(self._run({"reader": (actors.writer, None, earlier)}), Outcome.ERROR)
        tasks = self._cast()
        events = self._run(tasks, kills=self._chance.choice([0, 0, 1, 2]), by_saves=by_saves)
        # A loss is the worst finding, and so the first.
        others = [*self._judge_errors(events, tasks), *self._judge_takeovers()]
        yield from self._judge_root()
        if self._site.is_cached:
            # A node cannot go by what its mount hides from it.
            return
        # Nobody who was killed keeps a successor out.
        yield from self._failures(
            self._run({"reader": self._writer("reader", [self._chance.randint(1, 6)])}), Outcome.STUCK
        )
        yield from self._judge_root()
        yield from self._judge_restores()
        yield from others

    def _failures(self, events: list[Event], outcome: Outcome) -> Iterator[Trial]:
        yield from (Trial(outcome, f"{e.node}: {e.value[1]}") for e in events if e.kind == "ended" and e.value)

    def _is_as_new(self, mark: int, other: Save) -> bool:
        """A save that had ended before another began is older. Of two that overlap, either may count as the newer."""
        return self._saves[mark].ended > other.began

    def _judge_root(self) -> Iterator[Trial]:
        events = self._run({"judge" if self._site.is_cached else "reader": (actors.inspector,)})
        yield from self._failures(events, Outcome.ERROR)
        loading = [event.value for event in events if event.kind == "loads"]
        for mark, save in self._saves.items():
            heirs = [other for other in loading if self._is_as_new(other, save)]
            if save.tag:
                heirs = [other for other in heirs if self._saves[other].step == save.step]
            if save.is_acknowledged and not heirs:
                yield Trial(Outcome.LOST, f"save {mark} was acknowledged, and only {loading} load")

    def _judge_restores(self) -> Iterator[Trial]:
        began = {}
        for time, event in enumerate(self._log):
            if event.kind == "restoring":
                began[event.node] = time
            elif event.kind == "saving" and event.node in began and time > self._saves[1].ended:
                yield Trial(Outcome.ROLLED_BACK, f"{event.node} started afresh")
            elif event.kind == "restored":
                since = began.pop(event.node)
                for mark, save in self._saves.items():
                    if save.is_acknowledged and save.ended < since and not self._is_as_new(event.value, save):
                        yield Trial(Outcome.ROLLED_BACK, f"{event.node} restored {event.value} after {mark} was done")
            elif event.kind in ("ended", "killed", "saving"):
                began.pop(event.node, None)

    def _judge_errors(self, events: list[Event], tasks: dict[str, Any]) -> Iterator[Trial]:
        errors = {event.node: event.value for event in events if event.kind == "ended" and event.value}
        self._seen["kills"] += sum(event.kind == "killed" for event in events)
        self._seen["writers stopped"] += len(errors.keys() & _WRITERS)
        for node, (is_ours, text) in errors.items():
            if not is_ours or node == "reader":
                yield Trial(Outcome.ERROR, f"{node}: {text}")
            rivals = [other for other in tasks if other not in (node, "reader")]
            # Nodes that meet at a lock are in truth one machine, and Linux says so.
            hosts = {other: node if "is locked by" in text else other for other in rivals}
            names_one = any(re.search(rf"\b{self._pids[other]} on ({other}|{hosts[other]})", text) for other in rivals)
            if node in _WRITERS and not names_one:
                yield Trial(Outcome.UNCLEAR, f"{node} names no other's host and process: {text}")
        if errors.keys() >= {*_WRITERS} and not tasks.keys() & {"pruner", "copier"}:
            yield Trial(Outcome.STUCK, f"both writers have stopped: {errors}")

    def _judge_takeovers(self) -> Iterator[Trial]:
        """A writer that has been overtaken by a whole save of another's must not go on."""
        done = [save for save in self._saves.values() if save.is_acknowledged and save.node in _WRITERS]
        for first in done:
            for theirs in (save for save in done if save.node != first.node and save.began > first.ended):
                # A save that overlaps theirs may count as the newer, and then they are the one to stop.
                later = [save.began for save in done if save.node == first.node and save.ended > theirs.began]
                if later and min(later) > theirs.ended:
                    yield Trial(Outcome.UNNOTICED, "both writers go on")

    def _story(self) -> str:
        top = re.compile(rf"\S*{self._name}\b/?")
        lines = (f"    {e.node} {e.kind} {'' if e.value is None else top.sub('', str(e.value))}" for e in self._log)
        return "\n".join([f"    keep={self._keep}", *lines])
