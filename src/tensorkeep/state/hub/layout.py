"""A Transformers model's weights, between the layout of its files and that of its modules, by Transformers' tables."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from tensorkeep.compat import hub
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.state.hub.derived import Derived, Tracer


class Loaded(NamedTuple):
    values: Tree
    # The names that the model has no use for, and that `from_pretrained` passes over in silence.
    stale: list[str]


def from_files(model: nn.Module, live: Collection[str], stored: Tree, derived: Derived) -> Loaded:
    """`stored` under the names in `live`. What cannot be converted keeps its name, and so is reported as unwanted."""
    values: Tree = {}
    unused: dict[str, str] = {}
    for target, converter, names in hub.conversions(model, live, list(stored)):
        found = None
        if target in live and converter is None:
            found = {target: stored[next(iter(names))]}
        elif target in live:
            tracer = Tracer(derived)
            try:
                inputs = [(name, pattern, tracer.hollow(stored[name])) for name, pattern in names.items()]
                with tracer:
                    converted = hub.convert(model, converter, target, inputs)
                found = {name: tracer.stored(tensor) for name, tensor in converted.items()}
            except Exception:
                # Such as experts of which some are missing.
                unused |= {name: name for name in names}
        if found is None or not values.keys().isdisjoint(found):
            unused = dict.fromkeys(names, target) | unused
        else:
            values |= found
    stale = hub.stale(model, {*unused, *unused.values()})
    passed = [name for name, target in unused.items() if name in stale or target in stale]
    # A name that is taken must still be told of.
    left = sorted(unused.keys() - set(passed))
    values |= {f"{name} (twice)" if name in values else name: stored[name] for name in left}
    return Loaded(values, passed)


def constants(model: nn.Module, live: dict[str, Any], found: Collection[str], derived: Derived) -> Tree:
    """What the model's files may lack since its code computes that, such as Marian's table of positions."""
    filled, values = {id(live[name]) for name in found if name in live}, {}
    lacking = {name for name, value in live.items() if id(value) not in filled}
    for name in hub.optional(model, {name for name in lacking if not getattr(live[name], "requires_grad", True)}):
        owner, _, last = name.rpartition(".")
        for tensor in hub.initial_values(model, model.get_submodule(owner), [last]).values():
            values[name] = derived.add(tensor, tensor.clone)
    return values


def to_files(model: nn.Module, stored: dict[str, Stored], derived: Derived) -> dict[str, Stored]:
    """As `save_pretrained` would lay them out."""
    tracer = Tracer(derived)
    hollow = {name: tracer.hollow(item) for name, item in stored.items()}
    with tracer:
        converted = hub.revert(model, hollow)
    return {name: tracer.stored(tensor) for name, tensor in converted.items()}
