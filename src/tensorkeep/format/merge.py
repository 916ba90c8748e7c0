"""The trees of several ranks as one, and the places where a rank's own differs from that."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tensorkeep.compat import modules
from tensorkeep.format import paths, tree, values
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree


def merge(first: Tree, second: Tree) -> Tree:
    """All that either tree has. Where both have a value, `first` counts."""
    merged: Tree = tree.like(first, first.items())
    for key, item in second.items():
        if key not in merged:
            merged[key] = item
        elif _are_parts(merged[key], item):
            merged[key] = merge(merged[key], item)
    if tree.is_optimizer(first) and tree.is_optimizer(second):
        merged["param_groups"] = _merge_groups(first["param_groups"], second["param_groups"])
    if (ours := modules.versions(first)) is not None and (theirs := modules.versions(second)) is not None:
        modules.set_versions(merged, theirs | ours)
    return merged


def union(merged: Tree, differing: Sequence[str], trees: Callable[[], Iterator[Tree]]) -> Tree:
    """`merged`, with the keys of all ranks' `trees` in its dicts of plain values, and in its lists of parts.

    A save leaves those apart, or one rank's index would hold what all the others have. Only the `differing` paths can
    gain keys, so the trees are mostly not needed.
    """
    found = [(place, node) for place in map(paths.split, differing) for node in tree.find(merged, place)]
    places = [place for place, node in found if _is_record(node) or _has_parts(node)]
    if not (places := places + [place[:-1] for place, node in found if node is None]):
        return merged
    joined: Tree = _copy(merged)
    for own in trees():
        for place in places:
            for ours, theirs in zip(tree.find(joined, place), tree.find(own, place), strict=False):
                _add_keys(ours, theirs)
    return joined


def with_keys(ours: Any, theirs: Any) -> Any:
    """A copy of `ours`, with the keys that only `theirs` has."""
    _add_keys(joined := _copy(ours), theirs)
    return joined


def _copy(node: Any) -> Any:
    return tree.transform(node, lambda leaf: leaf)


def _is_record(node: Any) -> bool:
    return isinstance(node, dict) and not isinstance(node, Counter | defaultdict)


def _has_parts(node: Any) -> bool:
    """Whether it is a list such as that of a rank's pipeline stages."""
    return type(node) in (list, tuple) and any(isinstance(item, dict) and _is_part(item) for item in node)


def _add_keys(ours: Any, theirs: Any) -> None:
    for pair in zip(ours, theirs, strict=False) if _has_parts(ours) and _has_parts(theirs) else ():
        _add_keys(*pair)
    if tree.is_optimizer(ours) and tree.is_optimizer(theirs):
        ours["param_groups"] = _merge_groups(ours["param_groups"], theirs["param_groups"])
    for key, item in theirs.items() if _is_record(ours) and _is_record(theirs) else ():
        if key not in ours or (ours[key] is None and isinstance(item, dict) and _is_part(item)):
            ours[key] = _copy(item)
        else:
            _add_keys(ours[key], item)


def _are_parts(first: Any, second: Any) -> bool:
    """Dicts with tensors are parts of a whole. A dict of plain values is one value, and is never mixed."""
    return isinstance(first, dict) and isinstance(second, dict) and (_is_part(first) or _is_part(second))


def _is_part(node: Any) -> bool:
    if not isinstance(node, dict):
        return bool(tree.handles(node))
    return tree.is_optimizer(node) or any(map(_is_part, node.values()))


def _merge_groups(first: list[Tree], second: list[Tree]) -> list[Tree]:
    """Pipeline stages each have some parameters of a group: join groups with the same settings."""
    groups = [dict(group) for group in first]
    known = {name for group in first for name in group["params"]}
    for position, group in enumerate(second):
        new = [name for name in group["params"] if name not in known]
        if not new:
            continue
        candidates = groups[position : position + 1] + groups
        if twin := next((other for other in candidates if _settings(other) == _settings(group)), None):
            twin["params"] = twin["params"] + new
            twin.pop("param_names", None)
        else:
            groups.append(group | {"params": new})
    return groups


def _settings(group: Tree) -> bytes:
    return encode({key: value for key, value in group.items() if key not in ("params", "param_names")})


def encode(node: Any) -> bytes:
    def refer(item: Any, _: Keys) -> Any:
        return values.Ref(item.name, item.requires_grad, item.strides) if isinstance(item, Stored) else item

    return values.encode(node, refer)


def outline(node: Tree) -> list[Any]:
    """What `merge` could take from this tree: one with the same outline adds nothing to it."""
    found: list[Any] = [[group["params"] for group in node["param_groups"]]] if tree.is_optimizer(node) else []
    for key, item in node.items():
        found.append((key, outline(item) if isinstance(item, dict) and _is_part(item) else None))
    return found


def differences(own: Tree, merged: Tree, keys: Keys = ()) -> Iterator[str]:
    """The paths at which `merged` has another value than `own`."""
    for key, item in own.items():
        if key not in merged or isinstance(item, Stored):
            continue
        if key == "param_groups" and tree.is_optimizer(own):
            same = set(map(_settings, item)) <= set(map(_settings, merged[key]))
        elif isinstance(item, dict) and isinstance(merged[key], dict):
            same = item.keys() == merged[key].keys() or _are_parts(item, merged[key])
            if same:
                yield from differences(item, merged[key], (*keys, key))
        else:
            same = encode(item) == encode(merged[key])
        if not same:
            yield paths.join((*keys, key))
