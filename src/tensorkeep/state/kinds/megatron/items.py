"""A `sharded_state_dict()`. Its items are stored by Megatron's keys beside its other values, and filled in place.

Layers are stacked, and only the main replica of each tensor is stored. This form, the module and Megatron's own
checkpoints restore from each other. An object that returns this form also gets the plain values in `load_state_dict`,
as Megatron's `load` returns them, since an optimizer's items may be copies.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.state import containers, megatron
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.kinds.plain import fresh
from tensorkeep.state.megatron import FACTORY, LOCAL, OBJECT, TENSOR, ShardedStateDict
from tensorkeep.state.selection import HOLE
from tensorkeep.state.wrappers import is_a

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey


class ItemKind(Kind):
    """It only makes the entry that it is in a `ShardedStateDict`."""

    def matches(self, value: Any) -> bool:
        return megatron.is_item(value)

    def survey(self, entry: Any, keys: Keys, survey: Survey) -> None:
        holder = survey.state[keys[0]]
        if megatron.is_item(holder) or tree.children(holder) is not None:
            survey.substitutes.setdefault(id(holder), ShardedStateDict(holder))

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        raise _refusal(keys)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        raise _refusal(keys)


def _refusal(keys: Keys) -> UnsupportedError:
    return UnsupportedError(
        f"{paths.join(keys)} is from a sharded_state_dict(), which may lie only in dicts and lists."
    )


class ShardedStateDictKind(Kind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, ShardedStateDict)

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        pieces = megatron.items([megatron.build(item) for item in megatron.items(value.value)])
        tensors = [piece for piece in pieces if is_a(piece, TENSOR)]
        if empty := next((piece for piece in tensors if piece.data is None), None):
            raise UnsupportedError(f"{paths.join((*keys, empty.key))} has no data.")
        # A replica's own object is no further away than the main one's, and at least as right.
        objects = {p.unique_key: p.data for p in sorted((p for p in pieces if is_a(p, OBJECT)), key=megatron.is_main)}
        return _common(value.value) | objects | megatron.stacked(tensors, only_main=True)

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        done = restore(live.value, stored, keys, matching)
        return lambda: done() or live

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        """`load_state_dict` gets plain values, as from Megatron's own `load`."""
        every = containers.at(matching.stored, keys)
        done = restore(template.value, stored if every is HOLE else every, keys, matching)
        return lambda: done() or plain(template.value)


def plain(node: Any) -> Any:
    return tree.transform(node, lambda x: x.unwrap() if is_a(x, LOCAL) else x.data if megatron.is_item(x) else x)


def _common(node: Any) -> Tree:
    """What is no item. A list that has items becomes a dict by position."""
    found = ((key, _common(x) or HOLE if megatron.items(x) else x) for key, x in tree.children(node) or ())
    return {key: item for key, item in found if item is not HOLE}


def has_keys(node: Any, stored: Tree) -> bool:
    """Whether `stored` has the items by Megatron's keys, and not by the names that a module is stored under."""
    named = [(key, item) for key, item in tree.children(node) or () if is_a(item, TENSOR, OBJECT)]
    by_key = sum(getattr(item, "unique_key", item.key) in stored for _, item in named)
    return by_key >= sum(megatron.global_name(str(key), item) in stored for key, item in named)


def restore(node: Any, stored: Any, keys: Keys, matching: Matching) -> Callable[[], None]:
    if not isinstance(stored, dict):
        matching.refuse(keys, stored, "a sharded_state_dict()")
        return lambda: None
    late: list[Callable[[], Any]] = []
    is_by_key = has_keys(node, stored)
    wanted = (_by_key if is_by_key else _by_name)(node, late)
    for name, live in wanted.items():
        place, found = (*keys, name), stored.get(name, HOLE)
        if found is HOLE and isinstance(live, list):
            found = containers.at(matching.union(), place)
        if found is HOLE:
            matching.absent(place)
        elif isinstance(live, list):
            late[:0] = [partial(_set, item, matching.rebuild(item.data, found, place)) for item in live]
        else:
            matching.restore(live, found, place)
    own = _common(node)
    common = {name: item for name, item in stored.items() if name not in wanted or name in own}
    for name in [name for name in common if name not in own]:
        if tree.handles(common[name]) or not is_by_key or megatron.OBJECT_KEY.fullmatch(str(name)):
            listed = matching.report.unexpected if tree.handles(common.pop(name)) else matching.report.skipped
            listed.append(paths.join((*keys, name)))
    late += _restore_common(node, common, keys, matching)

    def finish() -> None:
        for done in late:
            done()

    return finish


def _by_key(node: Any, late: list[Callable[[], Any]]) -> Tree:
    """For each key, its global tensor or the list of its objects. `late` gets the merges of factories."""
    pieces = []
    for item in megatron.items(node):
        if is_a(item, TENSOR):
            item.init_data("cpu")
        pieces += (own := megatron.items(built := megatron.build(item)))
        if is_a(item, FACTORY) and not megatron.are_views(own, item.data):
            late.append(partial(_merge, item, built))
    wanted: Tree = megatron.stacked([piece for piece in pieces if is_a(piece, TENSOR)], only_main=False)
    for piece in (piece for piece in pieces if is_a(piece, OBJECT)):
        wanted.setdefault(piece.unique_key, []).append(piece)
    return wanted


def _by_name(node: Any, late: list[Callable[[], Any]]) -> Tree:
    """The same for what a module has stored."""
    return {
        megatron.global_name(key, item): [item] if is_a(item, OBJECT) else megatron.unstacked(item) or item.data
        for key, item in node.items()
        if is_a(item, TENSOR, FACTORY, OBJECT)
    }


def _set(item: Any, value: Finish) -> None:
    item.data = value()


def _merge(factory: Any, built: Any) -> None:
    with torch.no_grad():
        factory.data.copy_(factory.merge_fn(plain(built)))


def _restore_common(node: Any, stored: Any, keys: Keys, matching: Matching) -> list[Callable[[], Any]]:
    """All that is stored, as from Megatron's own `load`: a new optimizer has no key for its count of steps."""
    late: list[Callable[[], Any]] = []
    found = {key: item for key, item in tree.children(stored) or () if item is not HOLE}
    for key in (key for key in _common(node) if key not in found):
        matching.absent((*keys, key))
    for key, item in found.items():
        live, place = containers.at(node, (key,)), (*keys, key)
        if live is HOLE and isinstance(node, dict):
            late.append(partial(_put, node, key, fresh(item, place, matching)))
        elif live is HOLE or megatron.is_item(live):
            matching.report.skipped.append(paths.join(place))
        elif megatron.items(live):
            late += _restore_common(live, item, place, matching)
        else:
            late.append(partial(_put, node, key, matching.restore(live, item, place)))
    return late


def _put(node: Any, key: Any, value: Finish) -> None:
    if (new := value()) is not containers.at(node, (key,)):
        node[key] = new
