"""Other tools' names for weights and optimizer state, in the form that ours have."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from tensorkeep.compat.modules import EXTRA_STATE, set_versions, versions
from tensorkeep.foreign.tensors import JoinedTensor, View
from tensorkeep.format import paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.placeholders import is_placeholder
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state.renaming import parameters, rename_parameters
from tensorkeep.state.wrappers import PARALLEL, plain_name


def is_state_dict(node: Any) -> bool:
    if not isinstance(node, dict) or not all(type(key) is str for key in node):
        return False
    if versions(node) is not None:
        return True
    rest = [item for key, item in node.items() if not key.endswith(EXTRA_STATE) and not is_placeholder(item)]
    return bool(rest) and all(isinstance(item, View | JoinedTensor | Stored | Composite) for item in rest)


def state_dicts(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tree]]:
    if keys and is_state_dict(node):
        yield keys, node
    elif not tree.is_optimizer(node):
        for key, item in tree.children(node) or ():
            yield from state_dicts(item, (*keys, key))


def _plain_names(names: list[str]) -> Callable[[str], str]:
    """Wrappers go unless that would join two names. `module.` goes as often as all names start with it."""
    if len(set(map(plain_name, names))) < len(set(names)):
        return lambda name: name
    prefix = ""
    while names and all(plain_name(name).startswith(prefix + PARALLEL) for name in names):
        prefix += PARALLEL
    return lambda name: f"{plain_name(name)}.".removeprefix(prefix)[:-1]


def _each(node: Any, change: Callable[[Any], Any], wanted: Callable[[Any], bool]) -> Any:
    if wanted(node):
        return change(node)
    items = tree.children(node)
    return node if items is None else tree.like(node, [(key, _each(item, change, wanted)) for key, item in items])


def each_optimizer(node: Any, change: Callable[[Tree], Tree]) -> Any:
    return _each(node, change, tree.is_optimizer)


def _unwrap(state: Tree) -> Tree:
    plain = _plain_names(list(state))
    result = tree.like(state, [(plain(name), item) for name, item in state.items()])
    if metadata := versions(state):
        # A wrapper comes before its module, and ends up with the same name.
        set_versions(result, OrderedDict((plain(str(name)), item) for name, item in metadata.items()))
    return result  # type: ignore[no-any-return]


def normalise(entries: Tree) -> Tree:
    """Without wrappers' prefixes, and with optimizers that know a parameter by its module's entry too."""
    modules = list(state_dicts(entries))

    def qualify(optimizer: Tree) -> Tree:
        members = parameters(optimizer)
        if not members or not all(type(name) is str for name in members):
            return optimizer
        # An average of the weights has the same names as the model.
        for keys, state in sorted(modules, key=lambda module: "ema" in paths.dotted(module[0]).lower()):
            plain = _plain_names(list(state))
            if {plain(name) for name in members} <= {plain(name) for name in state}:
                return rename_parameters(optimizer, {name: paths.dotted((*keys, plain(name))) for name in members})
        return optimizer

    named = each_optimizer(entries, qualify)
    return {key: _each(entry, _unwrap, is_state_dict) for key, entry in named.items()}
