"""Gives prepared loaders a position. Each gets a subclass of its own class, and stays the same object.

The function `accelerate.skip_first_batches` builds a new loader of Accelerate's class and calls no method of the old
one, and a script has usually imported it before this module. So only the class's `__iter__` can meet that loader. It is
wrapped while a loader with a position exists, and runs Accelerate's code alone for all other loaders.
"""

from collections.abc import Iterator, Mapping
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from tensorkeep.compat.accelerate import extend_loader
from tensorkeep.integrations.accelerate import _order
from tensorkeep.integrations.accelerate._passes import Iterate
from tensorkeep.integrations.accelerate._position import BackwardCount, Position

# Beside the loaders, so that a pickled or copied one is a plain loader of Accelerate's.
_positions: WeakKeyDictionary[Any, Position] = WeakKeyDictionary()
# Loaders that were given a state of torchdata's. It is good for the one pass that torchdata then runs.
_on_torchdata_state: WeakSet[Any] = WeakSet()
# By class: its own `__iter__`, and the wrapper that stands in for it.
_wrapped: dict[Any, tuple[Iterate, Iterate]] = {}


def add_position(loader: Any, backwards: BackwardCount) -> None:
    if isinstance(loader, DataLoaderShard | DataLoaderDispatcher) and loader not in _positions:
        _positions[loader] = Position(loader, backwards)
        extend_loader(loader, _WithPosition, lambda loader: not _in_force(loader))
        if isinstance(loader, DataLoaderDispatcher):
            # A new object, to serve as its marker.
            loader.slice_fn = partial(loader.slice_fn)
        _wrap_iter(DataLoaderDispatcher if isinstance(loader, DataLoaderDispatcher) else DataLoaderShard)
        finalize(loader, _unwrap_if_unused)


def position_of(loader: Any) -> Position | None:
    return _positions.get(loader)


def _in_force(loader: Any) -> Position | None:
    return None if loader in _on_torchdata_state else position_of(loader)


class _WithPosition:
    """The methods in which a prepared loader differs from Accelerate's."""

    def __iter__(self: Any) -> Iterator[Any]:
        position = _in_force(self)
        return position.loop(self, None, _plain_pass) if position else _plain_pass(self)

    def state_dict(self: Any) -> Any:
        return (_in_force(self) or _inherited(self)).state_dict()

    def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
        if "cut" in state_dict and (position := position_of(self)):
            _on_torchdata_state.discard(self)
            position.load_state_dict(state_dict)
        else:
            _inherited(self).load_state_dict(state_dict)
            self.dl_state_dict = state_dict
            _on_torchdata_state.add(self)


def _inherited(loader: Any) -> Any:
    return super(_WithPosition, loader)


def _plain_pass(loader: Any) -> Iterator[Any]:
    uses_up_state = loader in _on_torchdata_state
    yield from _inherited(loader).__iter__()
    if uses_up_state:
        _on_torchdata_state.discard(loader)


def _marker(loader: Any) -> object:
    """An object that a loader shares with what `skip_first_batches` makes of it, and with no other."""
    return loader.slice_fn if isinstance(loader, DataLoaderDispatcher) else loader.rng_types


def _wrap_iter(kind: Any) -> None:
    own: Iterate = kind.__iter__

    @wraps(own)
    def iterate(view: Any) -> Iterator[Any]:
        if view not in _positions and (marker := _marker(view)) is not None:
            for loader, position in list(_positions.items()):
                if _marker(loader) is marker and _in_force(loader):
                    return position.loop(view, _order.skipped_by(view), own)
        return own(view)

    if kind not in _wrapped:
        _wrapped[kind], kind.__iter__ = (own, iterate), iterate


def _unwrap_if_unused() -> None:
    for kind, (own, wrapper) in list(_wrapped.items()):
        # Another library may have wrapped the wrapper since.
        if kind.__iter__ is wrapper and not list(_positions):
            kind.__iter__ = own
            del _wrapped[kind]
