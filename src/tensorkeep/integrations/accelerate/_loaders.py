"""Gives prepared loaders a position, and leaves them Accelerate's own objects.

`accelerate.skip_first_batches` builds a new loader of Accelerate's class, and a script has usually imported it
before this module. So the class is the one place where that loader can be met. Loaders that belong to no
`Accelerator` of ours run Accelerate's code alone.
"""

from collections.abc import Iterator, Mapping
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from tensorkeep.integrations.accelerate import _order
from tensorkeep.integrations.accelerate._position import Backwards, Position

_positions: WeakKeyDictionary[Any, Position] = WeakKeyDictionary()
# Loaders that were given a state of torchdata's. It is good for the one pass that torchdata then runs.
_on_their_own: WeakSet[Any] = WeakSet()


def follow(loader: Any, backwards: Backwards) -> None:
    if isinstance(loader, DataLoaderShard | DataLoaderDispatcher) and loader not in _positions:
        _reroute(DataLoaderShard)
        _reroute(DataLoaderDispatcher)
        if isinstance(loader, DataLoaderDispatcher):
            # A new object, to serve as its heirloom.
            loader.slice_fn = partial(loader.slice_fn)
        _positions[loader] = Position(loader, backwards)


def position_of(loader: Any) -> Position | None:
    return _positions.get(loader)


def _heirloom(loader: Any) -> object:
    """An object that a loader shares with what `skip_first_batches` makes of it, and with no other."""
    return loader.slice_fn if isinstance(loader, DataLoaderDispatcher) else loader.rng_types


@cache
def _reroute(kind: Any) -> None:
    """Once for each class, and not before a loader is followed: an import alone changes nothing."""
    own_iter, own_state, own_load = kind.__iter__, kind.state_dict, kind.load_state_dict
    own_update = kind._update_state_dict

    def followed(loader: Any) -> Position | None:
        return None if loader in _on_their_own else position_of(loader)

    @wraps(own_iter)
    def __iter__(self: Any) -> Iterator[Any]:
        if position := followed(self):
            return position.loop(self, None, own_iter)
        if self in _on_their_own:
            return once(self)
        heirloom = _heirloom(self)
        for loader, position in list(_positions.items()):
            if heirloom is not None and _heirloom(loader) is heirloom and followed(loader):
                return position.loop(self, _order.skipped_by(self), own_iter)
        batches: Iterator[Any] = own_iter(self)
        return batches

    def once(loader: Any) -> Iterator[Any]:
        yield from own_iter(loader)
        _on_their_own.discard(loader)

    def state_dict(self: Any) -> Any:
        return position.state_dict() if (position := followed(self)) else own_state(self)

    def load_state_dict(self: Any, state_dict: Mapping[str, Any]) -> None:
        position = position_of(self)
        if position and "cut" in state_dict:
            _on_their_own.discard(self)
            position.load_state_dict(state_dict)
            return
        own_load(self, state_dict)
        if position:
            self.dl_state_dict = state_dict
            _on_their_own.add(self)

    def _update_state_dict(self: Any) -> None:
        if not followed(self):
            own_update(self)

    for method in (__iter__, state_dict, load_state_dict, _update_state_dict):
        setattr(kind, method.__name__, method)
