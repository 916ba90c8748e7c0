"""A `cached_property` for values that are read from a store, or worked out on a thread of ours."""

import functools
from typing import Any, Self, TypeVar, overload

Value = TypeVar("Value")


class cached_property(functools.cached_property[Value]):
    """Takes no lock, as from Python 3.12 on.

    That of 3.11 has one for all instances, with which a stalled bucket would hold up a save to a disk, and a fork for
    ever.
    """

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self.func.__name__, self.func(instance))
