"""`rename`: a stored tree with its values at other paths."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from tensorkeep.compat import modules
from tensorkeep.errors import MismatchError
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree

Rename = Mapping[str, str] | Callable[[str], str] | None


class _Hole:
    """Holds the position of a list's item that is not wanted."""


HOLE = _Hole()


class _Move(NamedTuple):
    to: Keys
    node: Any
    # For a module's tensor: the stored versions of the modules above it, by their new names.
    versions: dict[str, Any]


class Renaming:
    """The `rename` of one read, and what it has moved, for the thread that reads."""

    def __init__(self, rename: Rename) -> None:
        is_prefixes = isinstance(rename, Mapping) and all(isinstance(p, str) for pair in rename.items() for p in pair)
        if not (rename is None or is_prefixes or callable(rename)):
            raise TypeError(f'rename is a dict such as {{"model/old.": "model/new."}} or a function, not {rename!r}')
        self._rename = rename
        self._lengths = sorted(set(map(len, rename)), reverse=True) if isinstance(rename, Mapping) else []
        # The stored path of each leaf that has another now.
        self.origins: dict[str, str] = {}

    def path(self, path: str) -> str:
        if isinstance(self._rename, Mapping):
            starts = (path[:length] for length in self._lengths)
            old = next((old for old in starts if old in self._rename and _is_prefix(old, path)), None)
            return path if old is None else self._rename[old] + path[len(old) :]
        new = self._rename(path) if self._rename else path
        if not isinstance(new, str):
            raise TypeError(f"rename gave {new!r} for {path}. It must return a path, changed or not.")
        return new

    def apply(self, stored: Tree) -> Tree:
        """The tree with every leaf at its new path, and optimizer state under its parameter's new name."""
        if not self._rename:
            return stored
        moves: list[_Move] = []
        kept = self._take(stored, (), "", self._names(stored) if has_optimizer(stored) else {}, moves)
        result: Tree = {} if kept is HOLE else kept
        for move in moves:
            result = _put(result, move, 0)
        return result

    def _names(self, stored: Tree) -> dict[str, str]:
        """By any name that an optimizer may have for a tensor: the one that it is to have."""
        tensors = [keys for keys, leaf in tree.leaves(stored) if tree.handles(leaf)]
        places = {keys: self._keys(keys, paths.join(keys), {}) for keys in tensors}
        new = paths.names(places.values())
        # What is stored under a name that two had cannot be given to one of them.
        counts = Counter(map(paths.dotted, tensors))
        return {old: new[to] for keys, to in places.items() for old in paths.spellings(keys) if counts[old] < 2}

    def _take(self, node: Any, keys: Keys, below: str, names: Mapping[Any, str], moves: list[_Move]) -> Any:
        """What stays of `node`, whose path and a slash are `below`. The rest is added to `moves`."""
        if keys and tree.is_optimizer(node):
            # It moves as a whole. Its paths hold the parameters' names, which must not be renamed twice.
            node = rename_parameters(node, names)
            to = self._keys((*keys, "param_groups"), f"{below}param_groups", self.origins)[:-1]
        elif not keys or _is_branch(node):
            return self._take_items(node, keys, below, names, moves)
        else:
            to = self._keys(keys, below[:-1], self.origins)
        if to == keys:
            return node
        moves.append(_Move(to, node, {}))
        return HOLE

    def _take_items(self, node: Any, keys: Keys, below: str, names: Mapping[Any, str], moves: list[_Move]) -> Any:
        before, rest, whole = len(moves), [], []
        for key, item in tree.children(node) or ():
            first = len(moves)
            rest.append((key, self._take(item, (*keys, key), f"{below}{paths.escape(key)}/", names, moves)))
            if rest[-1][1] is HOLE and len(moves) == first + 1 and (move := moves[first]).to:
                move.versions.update(_versions(node, str(key), str(move.to[-1])))
                if str(move.to[-1]) == str(key):
                    whole.append((key, move))
        if len(whole) == len(rest) and len({move.to[:-1] for _, move in whole}) == 1:
            # A container whose items all go to one place goes there itself, and so keeps its type.
            moves[before:] = [_Move(whole[0][1].to[:-1], tree.like(node, [(k, m.node) for k, m in whole]), {})]
        if all(item is HOLE for _, item in rest):
            return HOLE
        return tree.like(node, [(key, item) for key, item in rest if item is not HOLE or not isinstance(node, dict)])

    def _keys(self, keys: Keys, path: str, origins: dict[str, str]) -> Keys:
        if (new := self.path(path)) == path:
            return keys
        origins[new] = path
        # A path has only text, so keys that stay get their types back.
        typed = {str(key): key for key in keys}
        return tuple(typed.get(part, part) for part in paths.split(new))


def _is_branch(node: Any) -> bool:
    if type(node) in tree.SEQUENCES:
        return any(tree.handles(leaf) for _, leaf in tree.leaves(node))
    return isinstance(node, dict) and bool(node)


def _is_prefix(prefix: str, path: str) -> bool:
    """`model/fc1` is a prefix of `model/fc1.weight`, and not of `model/fc10.weight`."""
    rest = path.removeprefix(prefix)
    return path.startswith(prefix) and not (prefix[-1:].isalnum() and rest[:1] not in ("", ".", "/"))


def has_optimizer(node: Any) -> bool:
    return tree.is_optimizer(node) or any(has_optimizer(item) for _, item in tree.children(node) or ())


def parameters(optimizer: Tree) -> list[Any]:
    """The names, or the positions, that a stored optimizer knows its parameters by."""
    return [name for group in optimizer["param_groups"] for name in group["params"]]


def rename_parameters(optimizer: Tree, names: Mapping[Any, Any]) -> Tree:
    state = {names.get(name, name): moments for name, moments in optimizer["state"].items()}
    groups = [g | {"params": [names.get(name, name) for name in g["params"]]} for g in optimizer["param_groups"]]
    return optimizer | {"state": state, "param_groups": groups}


def _versions(module: Any, old: str, new: str) -> dict[str, Any]:
    """The `_metadata` of the modules that hold the key `old`, up to the first one that is named otherwise."""
    metadata, found = modules.versions(module), {}
    while isinstance(metadata, dict) and old and new:
        (old, _, old_name), (new, _, new_name) = old.rpartition("."), new.rpartition(".")
        if old_name != new_name:
            break
        if old in metadata:
            found[new] = metadata[old]
    return found


def _put(node: Any, move: _Move, depth: int) -> Any:
    """`node`, which lies `depth` keys along the way of `move`, with the moved value in it."""
    if depth == len(move.to):
        if node is HOLE or (isinstance(node, Stored) and node == move.node):
            return move.node
        if isinstance(node, dict) and isinstance(move.node, dict):
            for key, item in move.node.items():
                node = _put(node, _Move((*move.to, key), item, _versions(move.node, str(key), str(key))), depth)
            return node
    elif node is HOLE or isinstance(node, dict):
        node, key = {} if node is HOLE else node, move.to[depth]
        if move.versions and depth == len(move.to) - 1:
            node = _with_versions(node, move.versions)
        node[key] = _put(node.get(key, HOLE), move, depth + 1)
        return node
    elif isinstance(node, list) and (at := _position(move.to[depth])) < len(node):
        node[at] = _put(node[at], move, depth + 1)
        return node
    place = paths.join(move.to[:depth])
    raise MismatchError(f"rename puts two stored values at {place}. Give one of them another name.")


def _position(key: Hashable) -> int:
    return int(str(key)) if str(key).isdecimal() else 2**63


def _with_versions(node: Tree, versions: dict[str, Any]) -> Tree:
    module = node if isinstance(node, OrderedDict) else OrderedDict(node)
    known = modules.versions(module, {})
    if any(known.get(name) != version for name, version in versions.items()):
        # Not in place: the tree that this came from shares it.
        modules.set_versions(module, OrderedDict(known) | versions)
    return module
