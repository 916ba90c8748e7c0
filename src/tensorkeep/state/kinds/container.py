"""Dicts and lists. The objects and tensors in them are restored in place, and other data is replaced.

One container may stand in two places, as after `best = last`. If the stored values differ, each place gets its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.format import paths, tree, typed
from tensorkeep.format.paths import Keys
from tensorkeep.format.typed import Typed
from tensorkeep.format.values import NESTING_LIMIT
from tensorkeep.state import containers, names
from tensorkeep.state.kinds import array
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import PlainKind, fresh, unboxed
from tensorkeep.state.selection import HOLE

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching


class ContainerKind(PlainKind):
    holds_items = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, (dict, *tree.SEQUENCES))

    def find(self, value: Any, keys: Keys, find_in: Callable[[Any, Keys], None]) -> bool:
        _find(value, keys, find_in, set())
        return False

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        holds = matching.visits.contents(live, matching)
        if not holds.objects and not holds.tensors:
            stored = matching.own_value(stored, keys)
            if isinstance(stored, dict) and names.has_names(live) and not matching.is_per_rank(keys):
                stored = matching.by_rank(live, stored, keys)
        if type(stored) is Typed and not holds.objects and self.gives_way(live, stored):
            return fresh(stored, keys, matching)
        return matching.visits.once(live, stored, keys, matching, lambda: self.fill(live, stored, keys, matching))

    def gives_way(self, live: Any, stored: Typed) -> bool:
        """Whether the stored class counts. A container that has items says that the program wants a container."""
        return not live or typed.is_registered(stored)

    def fill(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        holds = matching.visits.contents(live, matching)
        stored, keys = unboxed(stored, keys)
        if holds.objects:
            return _restore_items(live, stored, keys, matching)
        if isinstance(stored, dict) and names.has_names(live):
            return restore_by_key(live, stored, keys, matching.report.unexpected if holds.tensors else None, matching)
        if holds.tensors and _same_keys(live, stored) and not (_is_queue(live, stored) and not holds.parameters):
            return _restore_items(live, stored, keys, matching)
        if holds.arrays and not isinstance(live, deque) and _same_keys(live, stored) and array.all_fit(live, stored):
            return _restore_items(live, stored, keys, matching)
        value = matching.rebuild(live, stored, keys)
        return lambda: containers.overwrite(live, value())

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if type(stored) is Typed and self.gives_way(template, stored):
            return fresh(stored, keys, matching)
        stored, keys = unboxed(stored, keys)
        if isinstance(template, dict) and isinstance(stored, dict):
            return _rebuild_dict(template, stored, keys, matching)
        if isinstance(template, tree.SEQUENCES) and template and type(stored) in tree.SEQUENCES:
            return _rebuild_sequence(template, stored, keys, matching)
        return fresh(stored, keys, matching)


def _find(node: Any, keys: Keys, find_in: Callable[[Any, Keys], None], barren: set[int]) -> bool:
    """Returns whether `node` consists of built-ins alone. Such a one is gone through once, however often it occurs."""
    is_barren = True
    for key, item in containers.children(node):
        # The survey wants to see what may be the `state_dict()` of an optimizer or a scheduler.
        is_state = type(item) is dict and ("param_groups" in item or "last_epoch" in item)
        if is_state or type(item) not in (dict, list, tuple) or len(keys) > NESTING_LIMIT:
            find_in(item, (*keys, key))
            is_barren = False
        elif id(item) not in barren:
            is_barren &= _find(item, (*keys, key), find_in, barren)
    if is_barren:
        barren.add(id(node))
    return is_barren


def _restore_items(live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
    """A dict or list that holds objects or tensors, each restored in place."""
    if isinstance(live, dict):
        if isinstance(stored, dict):
            return restore_by_key(live, stored, keys, matching.report.skipped, matching)
        matching.refuse(keys, stored, "a dict")
        return lambda: live
    if isinstance(stored, dict) and all(str(key).isdigit() for key in stored):
        # `rename` makes dicts of the lists that it moves.
        by_position = {int(key): item for key, item in stored.items()}
        stored = [by_position.get(at, HOLE) for at in range(max(len(live), len(by_position)))]
    if type(stored) not in tree.SEQUENCES or len(stored) != len(live):
        matching.refuse(keys, stored, f"a {type(live).__name__} of {len(live)}")
        return lambda: live
    present = {at: item for at, item in enumerate(stored) if item is not HOLE}
    items = restore_by_key(dict(enumerate(live)), present, keys, None, matching)
    return lambda: containers.overwrite(live, containers.sequence(live, list(items().values())))


def restore_by_key(
    live: dict[Any, Any], stored: dict[Any, Any], keys: Keys, extra: list[str] | None, matching: Matching
) -> Finish:
    """Match by key. Stored keys that `live` lacks are listed in `extra`, or without that are added."""
    finishes, wanted = {}, set()
    for key, item in live.items():
        name = containers.stored_key(key)
        wanted.add(name)
        if name in stored or matching.kind_of(item).is_optional:
            finishes[key] = matching.restore(item, stored.get(name, HOLE), (*keys, name))
        else:
            matching.absent((*keys, name))
    for name, item in stored.items():
        if name in wanted:
            continue
        if extra is None:
            finishes[name] = fresh(item, (*keys, name), matching)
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


def _rebuild_dict(template: dict[Any, Any], stored: dict[Any, Any], keys: Keys, matching: Matching) -> Finish:
    typed, selection = containers.typed_keys(template), matching.selection
    if not typed:
        matching.report.inexact |= matching.classes.lost_keys(keys)
    finishes = {}
    for name, item in stored.items():
        key = typed.get(name, name)
        finishes[key] = matching.rebuild(template.get(key), item, (*keys, name))
    for key in () if selection.is_everything else template:
        if key not in finishes and selection.excludes(paths.join((*keys, key))):
            finishes[key] = matching.rebuild(template[key], HOLE, keys)
    matching.report.matched += not stored
    return lambda: tree.like(stored, [(key, done()) for key, done in finishes.items()])


def _rebuild_sequence(template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
    is_record = hasattr(template, "_fields")
    if is_record and len(template) != len(stored):
        matching.refuse(keys, stored, f"a {type(template).__name__} of {len(template)}")
    if not is_record and tree.children(template) is None and all(item is not HOLE for item in stored):
        return fresh(stored, keys, matching)
    if len(stored) > len(template) and matching.visits.contents(template[-1], matching).objects:
        matching.refuse(keys, stored, f"a {type(template).__name__} of {len(template)}, with an object for each item")
        return lambda: template
    # A list that has grown is taken to go on as it ends.
    models = [*template, *[template[-1]] * (len(stored) - len(template))]
    items = [matching.rebuild(models[at], item, (*keys, at)) for at, item in enumerate(stored)]
    matching.report.matched += not stored
    return lambda: containers.sequence(template if is_record else stored, [done() for done in items])


def _is_queue(live: Any, stored: Any) -> bool:
    """The tensors in a deque come and go, so those that are there now need not be able to hold the stored ones."""
    if not isinstance(live, deque):
        return False
    held = {keys: leaf for keys, leaf in tree.leaves(live) if isinstance(leaf, torch.Tensor)}
    is_repeated = len(set(map(id, held.values()))) < len(held)
    return is_repeated or any(
        getattr(containers.at(stored, keys), "shape", t.shape) != t.shape for keys, t in held.items()
    )


def _same_keys(live: Any, stored: Any) -> bool:
    if isinstance(live, dict):
        return isinstance(stored, dict) and set(map(containers.stored_key, live)) == set(stored)
    return type(stored) in tree.SEQUENCES and len(stored) == len(live)
