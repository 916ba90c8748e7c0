"""The objects of a state, and the names that its parameters go by."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorkeep import devices
from tensorkeep.compat import sharding
from tensorkeep.compat.sharding import Window
from tensorkeep.devices.device import Device
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.format.values import NESTING_LIMIT
from tensorkeep.state import megatron, sharded, wrappers
from tensorkeep.state.kinds import kind_of
from tensorkeep.state.kinds.module import ModuleKind
from tensorkeep.state.kinds.stateful import StatefulKind
from tensorkeep.state.leaves import is_dense, tie_key
from tensorkeep.state.modules import ModuleView
from tensorkeep.state.sharded import GlobalTensor, Sharded

_Found = list[tuple[Keys, Any]]


class NamedParameter(NamedTuple):
    """A parameter as a stored optimizer knows it. A flat parameter consists of several."""

    # The parameter's name in `paths.names`, or its position if it belongs to no module of the state.
    name: Hashable
    keys: Keys | None = None
    owner: nn.Module | None = None
    window: Window | None = None
    # The whole, if it is a plain tensor that is this rank's box of one.
    whole: GlobalTensor | None = None


def check_state(state: object) -> None:
    if not isinstance(state, dict):
        raise UnsupportedError(
            f'The state must be a dict of entries, such as {{"model": model}}, not a {type(state).__name__}.'
        )


def entries(state: Mapping[Any, Any], state_dicts: _Found | None = None) -> _Found:
    """The objects in the state and its containers, each with its place.

    Dicts that look like the `state_dict()` of an optimizer or a scheduler are added to `state_dicts`.
    """
    found: _Found = []
    for key, value in state.items():
        _find(found, [] if state_dicts is None else state_dicts, value, (key,))
    return found


def _find(found: _Found, state_dicts: _Found, value: Any, keys: Keys) -> None:
    if len(keys) > NESTING_LIMIT + 1:
        raise UnsupportedError(
            f"{paths.join(keys[:5])}/... is nested more than {NESTING_LIMIT} deep, or contains itself."
        )
    if type(value) is dict and ("param_groups" in value or "last_epoch" in value):
        state_dicts.append((keys, value))
    if kind_of(value).find(value, keys, partial(_find, found, state_dicts)):
        found.append((keys, value))


def _memory(value: Any) -> Hashable:
    """Equal for a parameter and its `data`, even if that is empty or on the meta device."""
    if type(value) not in sharding.PLAIN or not is_dense(value) or value.is_nested:
        return id(value)
    return tie_key(value) if value.data_ptr() else (value.untyped_storage(), value.shape, value.storage_offset())


def optimizers(state: Mapping[Any, Any]) -> list[Optimizer]:
    """Those whose steps can be watched."""
    return [optimizer for keys, entry in entries(state) for optimizer in kind_of(entry).optimizers(entry, keys)]


def footprint(state: Mapping[Any, Any], ranks: int) -> tuple[int, list[Device]]:
    """About how many bytes this rank will write of its modules and optimizers, and the devices that they are on."""
    sizes: dict[torch.Tensor, int] = {}
    for keys, entry in entries(state):
        for tensor, size in kind_of(entry).sizes(entry, keys, ranks):
            # An entry gives no bytes for a tensor that it has counted along with another.
            sizes[tensor] = min(size, sizes.get(tensor, size))
    return sum(sizes.values()), devices.holding(sizes)


class Survey:
    """What the entries of a state must know of each other. One save or restore makes it, on the calling thread."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        check_state(state)
        self.state, self.names = state, set(state)
        self.state_dicts: _Found = []
        self.entries = entries(state, self.state_dicts)
        # Entries that the state does not name, but that come with one that it does.
        self.implied: dict[str, Any] = {}
        # By their names in another tool's checkpoint: the names of implied entries.
        self.foreign_names: dict[str, str] = {}
        # By an entry's id: the object that is saved and restored in its stead.
        self.substitutes: dict[int, Any] = {}
        # The tensors in each parameter group of optimizers that step master copies.
        self.masters: dict[Optimizer, list[list[torch.Tensor]]] = {}
        # The places of the modules that are in a `Trainable`.
        self.trainable: set[Keys] = set()
        # By the place of a PEFT model that is restored from PEFT's files: its names that those never have.
        self.bases: dict[Keys, set[str]] = {}
        self.views: dict[int, ModuleView] = {}
        # By the `tie_key` of a plain tensor that is a box of a larger one: its place, and that one.
        self._placed: dict[Hashable, tuple[Keys, GlobalTensor]] = {}
        self._states: dict[int, tuple[Any, Any]] = {}
        for keys, entry in list(self.entries):
            kind_of(entry).survey(entry, keys, self)
        for _, view in self.modules() if self._placed else ():
            for value in view.values.values():
                if found := self._placed.get(_memory(value)):
                    self.substitutes[id(value)] = found[1]

    def within(self, value: Any) -> list[Any]:
        """The entries that a value of the state is or holds."""
        return [entry for _, entry in entries({"": value})]

    def place(self, value: Any, keys: Keys) -> None:
        """Note a `Sharded`, or a global tensor that has one local one."""
        if isinstance(value, Sharded | GlobalTensor) and (whole := sharded.of(value)).local is not None:
            first = self._placed.setdefault(_memory(whole.local), (keys, whole))[1]
            is_same = first.shape == whole.shape and dict(first.shards).keys() == dict(whole.shards).keys()
            if isinstance(value, Sharded) and is_same:
                self.substitutes[id(value)] = first

    def substitute(self, is_wrapper: Callable[[Any], bool], inner: Any) -> None:
        """Have `inner` saved and restored wherever the state has a wrapper of it."""
        self.substitutes |= {id(entry): inner for _, entry in self.entries if is_wrapper(entry) and entry is not inner}
        self.entries = [(keys, self.substitutes.get(id(entry), entry)) for keys, entry in self.entries]

    def view(self, module: Any) -> ModuleView:
        if id(module) not in self.views:
            self.views[id(module)] = cast(ModuleKind, kind_of(module)).view(module)
        return self.views[id(module)]

    def state_of(self, entry: Any) -> Any:
        """An object's `state_dict()`. It is asked once, since that may take all ranks or much time."""
        if id(entry) not in self._states:
            self._states[id(entry)] = megatron.marked(entry.state_dict()), entry
        return self._states[id(entry)][0]

    def objects(self) -> _Found:
        """The entries of which nothing is known but their `state_dict()`."""
        return [(keys, entry) for keys, entry in self.entries if type(kind_of(entry)) is StatefulKind]

    def modules(self) -> list[tuple[Keys, ModuleView]]:
        return [(keys, self.view(entry)) for keys, entry in self.entries if isinstance(kind_of(entry), ModuleKind)]

    @cached_property
    def _named(self) -> dict[int, list[NamedParameter]]:
        """By the id of a tensor that an optimizer may step. The first module that has it gives the name."""
        by_id: dict[int, list[NamedParameter]] = {}
        for keys, view in self.modules():
            found: dict[int, list[NamedParameter]] = {}
            prefix = paths.dotted(keys)
            for name, parameter, owner, window in view.declared():
                found.setdefault(id(parameter), []).append(
                    NamedParameter(f"{prefix}.{name}", (*keys, name), owner, window)
                )
            by_id |= {key: parts for key, parts in found.items() if key not in by_id}
        self._name_boxes(by_id)
        every = [named for parts in by_id.values() for named in parts]
        if len({named.name for named in every}) == len(every):
            return by_id
        names = paths.names(named.keys or () for named in every)
        return {key: [named._replace(name=names[named.keys or ()]) for named in parts] for key, parts in by_id.items()}

    def _name_boxes(self, by_id: dict[int, list[NamedParameter]]) -> None:
        """Add what is known of the stepped tensors that are boxes of larger ones."""
        stepped = [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        for keys, view in self.modules():
            if not sharding.PLAIN.issuperset(map(type, view.values.values())):
                for key, value in view.values.items():
                    self.place(value, (*keys, key))
        for keys, entry in self.objects() if any(id(p) not in by_id for p in stepped) else ():
            for place, value in tree.leaves(self.state_of(entry), keys):
                self.place(value, place)
        for parameter in stepped if self._placed else ():
            if found := self._placed.get(_memory(parameter)):
                named = by_id.get(id(parameter)) or [NamedParameter(paths.dotted(found[0]), found[0])]
                by_id[id(parameter)] = [named[0]._replace(whole=found[1])]

    @cached_property
    def optimizers(self) -> set[Optimizer]:
        return {entry for _, entry in self.entries if isinstance(entry, Optimizer)}

    @cached_property
    def schedulers(self) -> dict[int, LRScheduler]:
        """By the id of their optimizer."""
        found = [entry for _, entry in self.entries if isinstance(wrappers.bare(entry), LRScheduler)]
        return {id(wrappers.bare(getattr(s, "optimizer", None))): s for s in map(wrappers.bare, found)}

    @cached_property
    def _claimed(self) -> set[int]:
        return {id(p) for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}

    @cached_property
    def shapes(self) -> set[torch.Size]:
        """Those of the modules' weights."""
        values = (value for _, view in self.modules() for value in view.values.values() if not is_lazy(value))
        return {torch.Size(value.shape) for value in values if isinstance(value, nn.Parameter | Sharded | GlobalTensor)}

    @cached_property
    def unclaimed(self) -> dict[Hashable, tuple[torch.Tensor, NamedParameter]]:
        """By name, the whole parameters that no optimizer of the state has."""
        return {
            named.name: (declared.parameter, named)
            for _, view in self.modules()
            for declared in view.declared()
            if not self.is_stepped(declared.parameter) and not declared.window
            for named in self._named[id(declared.parameter)]
        }

    def is_stepped(self, value: Any) -> bool:
        """Whether an optimizer of the state has this parameter."""
        return id(value) in self._claimed

    def has(self, parameter: torch.Tensor) -> bool:
        """Whether it belongs to a module of the state."""
        return id(parameter) in self._named

    def groups(self, optimizer: Optimizer) -> list[list[tuple[torch.Tensor, list[NamedParameter]]]]:
        """For each parameter group, its tensors, each with the parameters that it consists of."""
        groups, position = [], 0
        for parameters in self.masters.get(optimizer) or [group["params"] for group in optimizer.param_groups]:
            members = enumerate(parameters, position)
            groups.append([(p, self._named.get(id(p)) or [NamedParameter(at)]) for at, p in members])
            position += len(parameters)
        return groups

    @cached_property
    def frozen(self) -> set[Hashable]:
        """The names of the parameters that take no gradient."""
        return {
            name
            for keys, view in self.modules()
            for declared in view.declared()
            if not declared.parameter.requires_grad
            for name in paths.spellings((*keys, declared.name))
        }
