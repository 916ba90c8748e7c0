"""Matching a stored tree to a live state, by the kind of each live value."""

import argparse
from collections import Counter, defaultdict, deque
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.data import Resumable
from tensorkeep.errors import MismatchError
from tensorkeep.format import paths, tree, values
from tensorkeep.format.composite import GENERATORS
from tensorkeep.format.paths import Keys
from tensorkeep.state import containers, wrappers
from tensorkeep.state.fit.engines import fit_engines
from tensorkeep.state.fit.groups import fit_scheduler
from tensorkeep.state.fit.matching import Finish, Matching
from tensorkeep.state.fit.module import fit_module
from tensorkeep.state.fit.optimizer import fit_optimizer, has_usual_form
from tensorkeep.state.fit.rebuild import Rebuild
from tensorkeep.state.selection import HOLE
from tensorkeep.state.sharded import Sharded
from tensorkeep.state.wrappers import PerRank


class Fit:
    """Restores what the user holds, in place."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._report = matching.report
        # Modules come first, since their tensors may get memory only then. The rest keep their order.
        self._first: list[Finish] = []
        self._optimizers: dict[Keys, Finish] = {}

    def state(self, state: dict[Any, Any]) -> Finish:
        matching = self._matching
        # Optimizers are matched first: a scheduler's lists depend on how their groups line up.
        for keys, entry in matching.survey.entries:
            if (stored := _at(matching.stored, keys)) is not HOLE and has_usual_form(entry, stored):
                self._optimizers[keys] = fit_optimizer(entry, stored, keys, matching)
        named = {key: item for key, item in matching.stored.items() if key not in matching.survey.implied}
        rest = self._named(state, named, (), self._report.skipped)
        engines = fit_engines(matching, self.entry)

        def finish() -> None:
            with torch.no_grad():
                for done in self._first:
                    done()
            rest()
            for done in engines:
                done()

        return finish

    def entry(self, live: Any, stored: Any, keys: Keys) -> Finish:
        if isinstance(live, torch.Tensor | Sharded):
            return self._early(live, self._matching.tensor(live, stored, keys))
        if isinstance(live, PerRank):
            inner = self.entry(live.obj, stored, keys)
            return lambda: live if (value := inner()) is live.obj else PerRank(value)
        if wrappers.is_stateful(live):
            return self._stateful(live, stored, keys)
        if containers.holds(live, _is_object):
            return self._container(live, stored, keys)
        if not (has_tensors := containers.holds(live, _is_tensor)):
            stored = self._own(stored, keys)
        if isinstance(live, dict) and isinstance(stored, dict) and _has_names(live):
            return self._named(live, stored, keys, self._report.unexpected if has_tensors else None)
        if (fields := values.fields(live)) is not None and isinstance(stored, dict):
            extra = None if isinstance(live, argparse.Namespace) else self._report.unexpected
            filled = self._named(fields, stored, keys, extra)
            return lambda: containers.set_fields(live, filled())
        if has_tensors and _same_keys(live, stored) and not _is_queue(live, stored):
            return self._container(live, stored, keys)
        value = self._rebuild(live, stored, keys)
        return lambda: containers.overwrite(live, value())

    def _rebuild(self, template: Any, stored: Any, keys: Keys) -> Finish:
        return Rebuild(self._matching, self.entry).value(template, stored, keys)

    def _early(self, live: Any, finish: Finish) -> Finish:
        self._first.append(finish)
        return lambda: live

    def _own(self, stored: Any, keys: Keys) -> Any:
        """A value is this rank's own, never a mix of all ranks'."""
        own = _at(self._matching.own, keys)
        return stored if own is HOLE else own

    def _stateful(self, live: Any, stored: Any, keys: Keys) -> Finish:
        matching = self._matching
        if optimizer := matching.survey.unwrapped.get(id(live)):
            inner = self._stateful(optimizer, stored, keys)
            return lambda: inner() and live
        if isinstance(live, nn.Module):
            return self._early(live, fit_module(live, stored, keys, matching, self._rebuild))
        if has_usual_form(live, stored):
            return torch.no_grad()(self._optimizers.get(keys) or fit_optimizer(live, stored, keys, matching))
        stored = self._own(stored, keys)
        if isinstance(live, Resumable):
            self._review(live, stored, keys)
            value = matching.fresh(stored)
        else:
            template = live.state_dict()
            if isinstance(scheduler := wrappers.bare(live), LRScheduler):
                stored = fit_scheduler(scheduler, template, stored, keys, matching)
            value = self._rebuild(template, stored, keys)

        def finish() -> Any:
            live.load_state_dict(value())
            return live

        return finish

    def _review(self, loader: Resumable[Any], stored: Any, keys: Keys) -> None:
        self._matching.loaders.append(paths.join(keys))
        try:
            if why := loader.review(stored):
                self._report.inexact[paths.join(keys)] = why
        except MismatchError as error:
            self._report.problems[paths.join(keys)] = str(error)

    def _container(self, live: Any, stored: Any, keys: Keys) -> Finish:
        """A dict, list or record that holds objects or tensors, each restored in place."""
        fields = values.fields(live)
        if isinstance(live, dict) or fields is not None:
            if not isinstance(stored, dict):
                self._matching.refuse(keys, stored, "a dict")
                return lambda: live
            filled = self._named(live if fields is None else fields, stored, keys, self._report.skipped)
            return filled if fields is None else lambda: containers.set_fields(live, filled())
        if isinstance(stored, dict) and all(str(key).isdigit() for key in stored):
            # `rename` makes dicts of the lists that it moves.
            by_position = {int(key): item for key, item in stored.items()}
            stored = [by_position.get(at, HOLE) for at in range(max(len(live), len(by_position)))]
        if type(stored) not in tree.SEQUENCES or len(stored) != len(live):
            self._matching.refuse(keys, stored, f"a {type(live).__name__} of {len(live)}")
            return lambda: live
        present = {at: item for at, item in enumerate(stored) if item is not HOLE}
        items = self._named(dict(enumerate(live)), present, keys, None)
        return lambda: containers.overwrite(live, containers.sequence(live, list(items().values())))

    def _named(self, live: dict[Any, Any], stored: dict[Any, Any], keys: Keys, extra: list[str] | None) -> Finish:
        """Match by key. Stored keys that `live` lacks are listed in `extra`, or without that are added."""
        finishes, wanted = {}, set()
        for key, item in live.items():
            name = containers.stored_key(key)
            wanted.add(name)
            if name in stored:
                finishes[key] = self.entry(item, stored[name], (*keys, name))
            else:
                self._matching.absent((*keys, name))
        for name, item in stored.items():
            if name in wanted:
                continue
            if extra is None:
                finishes[name] = self._matching.fresh(item)
            else:
                extra.append(paths.join((*keys, name)))

        def finish() -> dict[Any, Any]:
            for key, done in finishes.items():
                live[key] = done()
            # In a dict of data the order is part of the value, as in a cache that drops its oldest key.
            for key in stored if extra is None and live.keys() == stored.keys() else ():
                live[key] = live.pop(key)
            return live

        return finish


def _at(node: Any, keys: Keys) -> Any:
    for key in map(containers.stored_key, keys):
        if isinstance(node, dict):
            node = node.get(key, HOLE)
        else:
            node = node[key] if type(node) in tree.SEQUENCES and key in range(len(node)) else HOLE
    return node


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, Sharded, *GENERATORS))


def _is_object(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and (isinstance(value, PerRank) or wrappers.is_stateful(value))


def _has_names(live: dict[Any, Any]) -> bool:
    """A dict with text keys is a record, whose keys must be stored. Any other is data, and is replaced."""
    return not isinstance(live, Counter | defaultdict) and bool(live) and all(type(k) is str for k in live)


def _is_queue(live: Any, stored: Any) -> bool:
    """The tensors in a deque come and go, so those that are there now need not be able to hold the stored ones."""
    if not isinstance(live, deque) or containers.holds(live, lambda item: isinstance(item, nn.Parameter)):
        return False
    held = {keys: leaf for keys, leaf in tree.leaves(live) if isinstance(leaf, torch.Tensor)}
    is_repeated = len(set(map(id, held.values()))) < len(held)
    return is_repeated or any(getattr(_at(stored, keys), "shape", t.shape) != t.shape for keys, t in held.items())


def _same_keys(live: Any, stored: Any) -> bool:
    if isinstance(live, dict):
        return isinstance(stored, dict) and set(map(containers.stored_key, live)) == set(stored)
    return type(stored) in tree.SEQUENCES and len(stored) == len(live)
