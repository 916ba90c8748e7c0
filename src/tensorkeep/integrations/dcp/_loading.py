"""A load by DCP's rules: each value of the state dict gets the stored one of its name, and all else is left."""

import copy
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from tensorkeep.engine.read.source import Source
from tensorkeep.errors import MismatchError
from tensorkeep.foreign.source import Foreign
from tensorkeep.format import merge, paths, tree
from tensorkeep.format.notes import Notes
from tensorkeep.format.placeholders import placeholders
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.integrations.dcp import _names
from tensorkeep.ranks.group import Ranks
from tensorkeep.runtime import log
from tensorkeep.state import classes, sharded
from tensorkeep.state.matching import describe

_MOST_LINES = 40


class Load:
    """One rank's load into a dict without `Stateful` entries. The restore pipeline sees `live` and the `view`."""

    def __init__(self, state: Tree, ranks: Ranks, *, flatten: bool, partial: bool) -> None:
        self._ranks, self._partial = ranks, partial
        self._slots = _names.slots(state, flatten=flatten)
        self.live = {name: _template(slot.value) for name, slot in self._slots.items()}
        self._location = ""
        # The stored names that this rank has no value for, and those for which it has had to pick one rank's.
        self._spare: list[str] = []
        self._differing: list[str] = []

    def view(self, source: Source) -> Source:
        """`source` with just this rank's names. Raises if they do not fit."""
        stored = _AllRanks(source, self._ranks)
        found: Tree = {}
        problems, is_missing = [], False
        self._location, self._differing = source.location, []
        for name, slot in self._slots.items():
            if not (versions := stored.versions(name)):
                is_missing = True
                problems += [f"{name}: not stored"] * (not self._partial)
            elif problem := _problem(slot.value, versions[0]):
                problems.append(f"{name}: {problem}")
            else:
                found[name] = versions[0]
                self._differing += [name] * (len(versions) > 1)
        if problems:
            count = f"{len(problems)} problem{'s' * (len(problems) > 1)}"
            lines = problems[:_MOST_LINES] + [f"and {len(problems) - _MOST_LINES} more"] * (len(problems) > _MOST_LINES)
            advice = "Take these out of the state dict to leave them as they are."
            if is_missing and not self._partial:
                advice += " With planner=DefaultLoadPlanner(allow_partial_load=True), what is not stored is left."
            raise MismatchError("\n  ".join([f"{source.location} does not fit ({count}):", *lines]) + f"\n{advice}")
        self.live.clear()
        self.live.update({name: _template(self._slots[name].value) for name in found})
        self._spare = [name for name in _names.leaves(stored.merged) if not _is_within(name, found)]
        return _View(source, found, self._ranks.rank if source.ranks == self._ranks.size else 0)

    def finish(self) -> None:
        """Put the loaded values into the state dict."""
        for name, value in self.live.items():
            slot = self._slots[name]
            slot.container[slot.key] = value

    def warn(self, whole: Collection[str]) -> None:
        """Say what DCP would not. All ranks call this. `whole` names the dicts that should have got all of theirs."""
        if self._differing:
            log.warn(
                f"These differed between the ranks that saved {self._location}, and this rank has got the first one's: "
                f"{log.some(self._differing)}. Give each rank's value a name of its own, or make shards tk.Sharded."
            )

        def decide(messages: list[tuple[list[str], list[str]]]) -> list[str]:
            everywhere = set(messages[0][0]).intersection(*(spare for spare, _ in messages[1:]))
            wanted = {name for _, names in messages for name in names}
            return [name for name in messages[0][0] if name in everywhere and _is_within(name, wanted)]

        with self._ranks.exchange("restore") as exchange:
            left = exchange.ask((self._spare, [] if self._partial else list(whole)), decide)
        if left:
            log.warn(
                f"{self._location} has more of these objects' state than their state dicts ask for, and it is not "
                f"loaded: {log.some(left)}. A new optimizer asks for no moments unless its state dict comes from "
                "get_state_dict. If this is meant, pass planner=DefaultLoadPlanner(allow_partial_load=True)."
            )


def optimizers(state: Tree, prefix: str = "") -> Iterator[str]:
    """The names of the dicts that hold an optimizer's moments."""
    if tree.is_optimizer(state):
        yield f"{prefix}state"
        return
    for key, item in state.items():
        if isinstance(item, dict):
            yield from optimizers(item, f"{prefix}{key}.")


def _template(value: Any) -> Any:
    """Tensors are filled in place, and other values are replaced: a list may belong to someone else too."""
    if isinstance(value, dict):
        return None
    return copy.copy(value) if isinstance(value, list | set | deque | bytearray | np.ndarray) else value


def _is_within(name: str, names: Collection[str]) -> bool:
    while name not in names:
        name, dot, _ = name.rpartition(".")
        if not dot:
            return False
    return True


def _problem(live: Any, stored: Any) -> str | None:
    if unread := [text for _, leaf in tree.leaves(stored) for text in placeholders(leaf)]:
        return f"is a pickled object, and no class is imported for a file: {unread[0]}"
    if sharded.is_sharded(live):
        live = sharded.of(live)
    elif not isinstance(live, torch.Tensor) or torch.nn.parameter.is_lazy(live):
        return None
    if not tree.handles(stored) or (type(stored) is Stored and stored.shape != tuple(live.shape)):
        return f"stored {describe(stored)}, wanted {list(live.shape)}"
    if type(stored) is Stored and _family(stored.dtype) != _family(live.dtype):
        return f"stored {stored.dtype}, wanted {live.dtype}"
    return None


def _family(dtype: torch.dtype) -> object:
    """A load converts within one."""
    return float if dtype.is_floating_point else complex if dtype.is_complex else dtype


class _AllRanks:
    """The values of all ranks that saved, by name. Another rank's index is read only where the ranks differed."""

    def __init__(self, source: Source, ranks: Ranks) -> None:
        self._count = source.ranks
        self._of = cache(lambda rank: _names.stored(source.tree(rank)))
        self.merged = _names.stored(source.as_written() if isinstance(source, Foreign) else source.tree())
        self._own = self._of(ranks.rank) if source.ranks == ranks.size > 1 else {}
        self._differing = {".".join(paths.split(path)) for path in source.per_rank}

    def versions(self, name: str) -> list[Any]:
        """This rank's own value. If it stored none, the different ones that other ranks stored."""
        if name in self._own:
            return [self._own[name]]
        is_per_rank = any(handle.rank is not None for handle in tree.handles(self.merged.get(name)))
        if self._count == 1 or not (is_per_rank or _is_within(name, self._differing)):
            return [self.merged[name]] if name in self.merged else []
        distinct: dict[object, Any] = {}
        for values in map(self._of, range(self._count)):
            if name in values:
                value = values[name]
                distinct.setdefault(value if type(value) is Stored else merge.encode(value), value)
            if len(distinct) > 1:
                break
        return list(distinct.values())


class _View:
    """A source with other values than its own."""

    ranks = 1
    per_rank: Sequence[str] = ()

    def __init__(self, source: Source, values: Tree, rank: int) -> None:
        self._source, self._values, self._rank, self.location = source, values, rank, source.location

    def tree(self, rank: int | None = None) -> Tree:
        return self._values

    def given(self, rank: int) -> Tree:
        return classes.moved(self._source.given(self._rank), self._move)

    def _move(self, path: str) -> str:
        parts = paths.split(path)
        cuts = ((".".join(parts[:depth]), *parts[depth:]) for depth in range(1, len(parts) + 1))
        return next((paths.join(keys) for keys in cuts if keys[0] in self._values), path)

    def notes(self, rank: int) -> Notes:
        return {}

    def generators(self, rank: int) -> dict[str, Any] | None:
        return None

    def check(self, stored: Stored) -> None:
        self._source.check(stored)

    def read(self, reads: Sequence[Read]) -> None:
        self._source.read(reads)
