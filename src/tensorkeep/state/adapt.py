"""What only the live objects can tell about another tool's checkpoint: its ties, its children, its keys' types."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.placeholders import placeholders
from tensorkeep.format.tree import Tree
from tensorkeep.state import containers
from tensorkeep.state.renaming import parameters, rename_parameters
from tensorkeep.state.selection import HOLE
from tensorkeep.state.survey import Survey
from tensorkeep.state.wrappers import PARALLEL, plain_name


def adapt(survey: Survey, stored: Tree) -> Tree:
    """`stored` as we would have saved it from these objects."""
    stored = _for_implied(
        survey, _for_tensors(survey, gather_model(survey, _without_placeholders(stored), is_foreign=True))
    )
    moved: dict[Hashable, str] = {}
    for keys, view in survey.modules():
        stored = tree.changed(stored, keys, partial(_module, view.values, keys, moved))
    for keys, entry in survey.entries:
        if isinstance(entry, Optimizer):
            stored = tree.changed(stored, keys, partial(_optimizer, survey, entry, moved))
        elif isinstance(entry, LRScheduler):
            stored = tree.changed(stored, keys, partial(_retyped, entry.state_dict()))
    for keys, entry in survey.objects():
        if containers.at(stored, keys) is not HOLE:
            stored = tree.changed(stored, keys, partial(_object, survey.state_of(entry)))
    return stored


def gather_model(survey: Survey, stored: Tree, is_foreign: bool = False) -> Tree:
    """torchtitan stores its model's tensors beside the other entries, and holds them in the entry `model`."""
    if "model" in stored or not any(
        keys == ("model",) for keys, _ in (survey.entries if is_foreign else survey.objects())
    ):
        return stored
    loose = {key: item for key, item in stored.items() if key not in survey.names and tree.handles(item)}
    if not any("." in str(key) for key in loose):
        return stored
    return {key: item for key, item in stored.items() if key not in loose} | {"model": loose}


def _object(live: Any, stored: Any) -> Any:
    """An object's state with the object's own keys: wrappers' prefixes, numbers, and the empty dicts that DCP drops."""
    if not isinstance(live, dict) or not isinstance(stored, dict) or tree.is_optimizer(live):
        return stored
    if all(type(key) is str for key in live) and any(isinstance(item, torch.Tensor) for item in live.values()):
        stored = _module(live, (), {}, stored)
    stored = _retyped(live, stored)
    empty = [(key, Tree()) for key, item in live.items() if type(item) is dict and not item and key not in stored]
    return tree.like(stored, [*((key, _object(live.get(key), item)) for key, item in stored.items()), *empty])


def _for_tensors(survey: Survey, stored: Tree) -> Tree:
    """A dict of tensors alone passes for a bare state dict, until a state has its keys as entries."""
    inner = stored.get("model")
    if len(stored) > 1 or not isinstance(inner, dict) or "model" in survey.names or survey.names.isdisjoint(inner):
        return stored
    return dict(inner)


def _for_implied(survey: Survey, stored: Tree) -> Tree:
    """An object may bring others along, such as its optimizer, under entries that the state does not name."""
    wanted = {theirs: ours for theirs, ours in survey.foreign_names.items() if ours not in stored}
    taken = {keys[0] for keys, _ in survey.entries}
    return {key if key in taken else wanted.get(key, key): entry for key, entry in stored.items()}


def _without_placeholders(node: Any) -> Any:
    """What was not unpickled counts as not stored, so that no live object is replaced by a line of text."""
    if (items := tree.children(node)) is None:
        return node
    return tree.like(
        node, [(k, _without_placeholders(i)) for k, i in items if not (isinstance(node, dict) and placeholders(i))]
    )


def _bare(name: str) -> str:
    """`name` without anything that may be a wrapper's."""
    *above, last = plain_name(name).split(".")
    return ".".join([*(part for part in above if f"{part}." != PARALLEL), last])


def _pair(stored: Iterable[str], live: Iterable[str]) -> dict[str, str]:
    """The names on each side that are alone in being the same but for wrappers."""
    theirs, ours = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for side, found in ((stored, theirs), (live, ours)):
        for name in side:
            found[_bare(name)].append(name)
    return {found[0]: ours[bare][0] for bare, found in theirs.items() if len(found) == len(ours[bare]) == 1}


def _module(live: Tree, keys: Keys, moved: dict[Hashable, str], state: Tree) -> Tree:
    if not all(type(name) is str for name in state):
        return state
    # The model may really have the child `module` that was taken for a wrapper.
    prefix = max((PARALLEL * n for n in range(4)), key=lambda p: sum(p + name in live for name in state))
    new = {name: prefix + name for name in state if prefix + name in live}
    new |= _pair(state.keys() - new.keys(), live.keys() - new.values())
    taken = set(new.values())
    if any(name in taken for name in state.keys() - new.keys()):
        return state
    moved |= {paths.dotted((*keys, old)): paths.dotted((*keys, name)) for old, name in new.items()}
    result: Tree = tree.like(state, [(new.get(name, name), item) for name, item in state.items()])
    twins = {id(live[name]): item for name, item in result.items() if isinstance(live.get(name), torch.Tensor)}
    result.update({name: twins[id(value)] for name, value in live.items() if name not in result and id(value) in twins})
    return result


def _optimizer(survey: Survey, optimizer: Optimizer, moved: dict[Hashable, str], state: Tree) -> Tree:
    if not tree.is_optimizer(state):
        return state
    state = rename_parameters(state, moved)
    parts = [named for group in survey.groups(optimizer) for _, found in group for named in found if named.keys]
    known = set(parameters(state))
    # An optimizer that was saved apart from its module has names without an entry before them.
    left = Counter(str(named.keys[-1]) for named in parts if named.keys)
    waiting = {str(s.keys[-1]): s.name for s in parts if s.keys and s.name not in known and left[str(s.keys[-1])] == 1}
    unknown = [name for name in known - {named.name for named in parts} if type(name) is str]
    return rename_parameters(state, {old: waiting[key] for old, key in _pair(unknown, waiting).items()})


def _retyped(live: Any, stored: Any) -> Any:
    """DCP turns every key into text, such as the steps in a scheduler's `milestones`."""
    if isinstance(live, list) and isinstance(stored, list) and len(live) == len(stored):
        return [_retyped(mine, item) for mine, item in zip(live, stored, strict=True)]
    if not isinstance(live, dict) or not isinstance(stored, dict):
        return stored
    if live and all(type(key) is int for key in live) and all(str(key).isdecimal() for key in stored):
        return tree.like(live, [(int(key), item) for key, item in stored.items()])
    return tree.like(stored, [(key, _retyped(live.get(key), item)) for key, item in stored.items()])
